#include "bindings.h"
#include "call.h"

namespace kvcache::python {

void BindFaultRecord(nb::module_& module) {
  nb::class_<FaultRecord> type(module, "Faults");
  Define(
      type, "__init__", +[](FaultRecord* self, Text<"device"> device) {
        new (self) FaultRecord(Check(FaultRecord::Create(Check(ParseDevice(*device)))));
      });
  Define(
      type, "read", +[](const FaultRecord& self, StreamArg stream) {
        const FaultCounts counts = Check(self.Read(StreamOf(stream)));
        return Fields(
            "bad_indices"_a = counts.bad_indices, "last_bad_index"_a = counts.last_bad_index,
            "non_finite_values"_a = counts.non_finite_values, "bad_scales"_a = counts.bad_scales,
            "duplicate_slots"_a = counts.duplicate_slots,
            "clipped_values"_a = counts.clipped_values);
      });
  Define(
      type, "check",
      +[](const FaultRecord& self, StreamArg stream) { Check(self.Check(StreamOf(stream))); });
  Define(
      type, "reset",
      +[](FaultRecord& self, StreamArg stream) { Check(self.Reset(StreamOf(stream))); });
}

}  // namespace kvcache::python
