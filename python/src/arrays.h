#pragma once

#include <dlpack/dlpack.h>
#include <nanobind/ndarray.h>

#include <optional>
#include <vector>

#include "arguments.h"
#include "kvcache/quant/memory.h"

namespace kvcache::python {

static_assert(DLPACK_MAJOR_VERSION == 1 && DLPACK_MINOR_VERSION >= 3, "For the exchange API");

// The number comes from the array library itself.
using StreamArg = Arg<uintptr_t, "stream">;
inline Stream StreamOf(StreamArg number) {
  return reinterpret_cast<Stream>(*number);  // NOLINT(performance-no-int-to-ptr)
}

// Views of the arrays of one call, valid while it lives. Nothing is ever copied or converted.
class Arrays {
 public:
  TensorView In(std::string_view name, nb::handle array) { return View(name, array, false); }
  TensorView Out(std::string_view name, nb::handle array) { return View(name, array, true); }

  std::optional<TensorView> Optional(std::string_view name, nb::handle array) {
    if (array.is_none()) return std::nullopt;
    return In(name, array);
  }

  // The current stream of the library that the first GPU array came from.
  Stream CurrentStream() const;

  // Until that stream has run all that it was given. With no GPU array there is nothing to wait
  // for.
  absl::Status AwaitCurrentStream() const {
    return on_gpu() ? Synchronize(Device::Cuda(leader_device_), CurrentStream()) : absl::OkStatus();
  }

  bool on_gpu() const { return leader_.is_valid(); }

 private:
  TensorView View(std::string_view name, nb::handle array, bool writes);
  TensorView ViewThroughCapsule(std::string_view name, nb::handle array, bool writes);

  std::vector<nb::object> capsules_;
  nb::object leader_;
  const DLPackExchangeAPI* leader_table_ = nullptr;
  int leader_device_ = 0;
};

// A DLPack `producer` that keeps `owner` alive, and the name of its `dtype`. The types that NumPy
// lacks go as integers of their size.
FieldDict Export(const TensorView& view, nb::handle owner);

}  // namespace kvcache::python
