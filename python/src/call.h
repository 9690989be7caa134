#pragma once

#include "arrays.h"
#include "gil.h"
#include "kvcache/kvcache.h"

namespace kvcache::python {

// Which keyword options a function takes, beyond those of the launch.
enum class Takes : uint8_t { kLaunch, kDecode, kEncode };

// The arguments of one operation. View the rows or the output first: their library picks the
// stream.
class Call : public Arrays {
 public:
  Planes PlanesOf(const nb::dict& planes, bool writes);
  // {"slots": array}, or the fields of one of the package's selections.
  Selection SelectionOf(const nb::dict& selection);
  // The fields of a kvcache.Quantized.
  Quantized QuantizedOf(const nb::dict& quantized, bool writes);
  Scale ScaleOf(std::string_view name, nb::handle scale);

  // Also sets the launch's part of the options.
  EncodeOptions OptionsOf(const nb::dict& options, Takes takes);
  DecodeOptions DecodeOptionsOf(const nb::dict& options);

  // Runs operation(launch). The CPU back end does the work there and then, so it lets go of the
  // GIL.
  template <class Operation>
  void Run(const Operation& operation) {
    launch_.stream = CurrentStream();
    if (on_gpu()) return Check(operation(launch_));
    absl::Status status;
    {
      const ReleasedGil released;
      status = operation(launch_);
    }
    Check(status);
  }

 private:
  bool SetEncodeOption(std::string_view name, nb::handle value, EncodeOptions& options);
  Rotation RotationOf(nb::handle rotation);

  Launch launch_;
  double norm_epsilon_ = RmsNorm{}.epsilon;
  std::optional<TensorView> positions_;
  std::optional<RopePairing> rope_pairing_;
};

inline const PageLayout& LayoutOf(nb::handle layout, const char* name = "layout") {
  return Native<PageLayout>(name, layout, "a kvcache.PageLayout");
}

PlaneKind PlaneKindOf(std::string_view name);

// Lets None through, so that the error names the argument. kvcache.torch_ops lists the parameters.
template <class Result, class... Parameters>
void DefineOperation(nb::module_& module, const char* name, Result (*function)(Parameters...)) {
  module.def(name, function, (static_cast<void>(sizeof(Parameters)), nb::arg().none())...);
}

void BindOperations(nb::module_& module);
void BindAttention(nb::module_& module);
void BindIndexer(nb::module_& module);

}  // namespace kvcache::python
