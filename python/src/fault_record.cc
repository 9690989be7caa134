#include <nanobind/stl/string_view.h>

#include "bindings.h"
#include "call.h"

namespace kvcache::python {

void BindFaultRecord(nb::module_& module) {
  nb::class_<FaultRecord>(module, "Faults")
      .def("__init__",
           [](FaultRecord* self, std::string_view device) {
             new (self) FaultRecord(Check(FaultRecord::Create(Check(ParseDevice(device)))));
           })
      .def("read",
           [](const FaultRecord& self, uintptr_t stream) {
             const FaultCounts counts = Check(self.Read(StreamOf(stream)));
             return nb::make_tuple(counts.bad_indices, counts.last_bad_index,
                                   counts.non_finite_values, counts.bad_scales,
                                   counts.duplicate_slots);
           })
      .def("check",
           [](const FaultRecord& self, uintptr_t stream) { Check(self.Check(StreamOf(stream))); })
      .def("reset",
           [](FaultRecord& self, uintptr_t stream) { Check(self.Reset(StreamOf(stream))); });
}

}  // namespace kvcache::python
