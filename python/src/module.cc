#include <nanobind/stl/string.h>

#include "call.h"
#include "kvcache/c_api.h"
#include "stores.h"

NB_MODULE(_core, module) {  // NOLINT
  using namespace kvcache::python;
  // PyTorch keeps registered operations, and so layouts, until after this module is gone.
  nb::set_leak_warnings(false);
  nb::exception<OutOfPagesError>(module, "OutOfPagesError", PyExc_RuntimeError).attr("__doc__") =
      "The batch needs more pages than are free. Nothing was reserved.";
  nb::exception<FaultError>(module, "FaultError", PyExc_RuntimeError).attr("__doc__") =
      "A fault record holds faults.";
  module.def("version", kvcache_version);
  module.def("cuda_device_count", kvcache::CudaDeviceCount,
             "The number of GPUs: 0 with no driver, or in a build without CUDA.");
  module.def("device_of",
             [](nb::handle array) { return Name(Arrays().In("memory", array).device); });
  BindObjects(module);
  BindOperations(module);
  nb::module_ stores = module.def_submodule("stores");
  BindStores(stores);
  BindStoreTier(stores);
}
