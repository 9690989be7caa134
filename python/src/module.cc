#include "bindings.h"
#include "call.h"
#include "kvcache/byte_size.h"
#include "kvcache/c_api.h"
#include "stores.h"

NB_MODULE(_core, module) {  // NOLINT
  using namespace kvcache::python;
  // PyTorch keeps registered operations, and so layouts, until after this module is gone.
  nb::set_leak_warnings(false);
  nb::module_::import_("atexit").attr("register")(nb::cpp_function(Lifetime::CloseAll));
  const auto publish = [](nb::handle exception, const char* doc) {
    exception.attr("__doc__") = doc;
    exception.attr("__module__") = "kvcache";  // For tracebacks and pickles.
  };
  publish(nb::exception<OutOfPagesError>(module, "OutOfPagesError", PyExc_RuntimeError),
          "A call needed more pages than were free, and changed nothing.\n\n"
          "A scheduler can release or suspend a sequence, and try again. The attribute\n"
          "`shortfall` is a tuple of how many pages each group lacked.");
  module.attr("OutOfPagesError").attr("shortfall") = nb::tuple();
  publish(nb::exception<FaultError>(module, "FaultError", PyExc_RuntimeError),
          "`FaultRecord.check` found that kernels met bad input.\n\n"
          "The message describes each kind of fault, and `FaultRecord.read` gives the counts.");
  Define(
      module, "parse_byte_size", +[](Text<"text"> text, Text<"name"> name) {
        return Check(kvcache::ParseByteSize(Cast<std::string_view>(*name, text.value), *name));
      });
  module.def("version", kvcache_version);
  module.def("cuda_device_count", kvcache::CudaDeviceCount,
             "The number of GPUs: 0 with no driver, or in a build without CUDA.");
  module.def("default_device", [] { return Name(kvcache::DefaultDevice()); });
  Define(
      module, "check_device", +[](Text<"device"> device) {
        Check(kvcache::CheckDevice(Check(kvcache::ParseDevice(*device))));
      });
  Define(
      module, "device_of",
      +[](Object<"memory"> array) { return Name(Arrays().In("memory", *array).device); });
  BindLayout(module);
  BindFaultRecord(module);
  BindPageAllocator(module);
  BindCache(module);
  BindEvents(module);
  BindCalibration(module);
  BindModel(module);
  BindOperations(module);
  BindAttention(module);
  BindIndexer(module);
  BindStores(module);
  BindRecords(module);
  BindStoreTier(module);
  BindOffload(module);
}
