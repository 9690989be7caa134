#include "c_api/convert.h"

using namespace kvcache;
using namespace kvcache::c_api;

kvcache_status kvcache_fault_record_create(int32_t device, kvcache_fault_record** faults) {
  return Guard([&] { Adopt("faults", faults, Check(FaultRecord::Create(DeviceFrom(device)))); });
}

void kvcache_fault_record_destroy(kvcache_fault_record* faults) {
  delete reinterpret_cast<FaultRecord*>(faults);
}

kvcache_status kvcache_fault_record_read(const kvcache_fault_record* faults, void* stream,
                                         kvcache_fault_counts* counts) {
  return Guard([&] {
    const FaultCounts read = Check(From(faults).Read(static_cast<Stream>(stream)));
    Write("counts", counts,
          {0, read.bad_indices, read.last_bad_index, read.non_finite_values, read.bad_scales,
           read.duplicate_slots, read.clipped_values});
  });
}

kvcache_status kvcache_fault_record_check(const kvcache_fault_record* faults, void* stream) {
  return Guard([&] { Check(From(faults).Check(static_cast<Stream>(stream))); });
}

kvcache_status kvcache_fault_record_reset(kvcache_fault_record* faults, void* stream) {
  return Guard([&] {
    Check(Required("faults", reinterpret_cast<FaultRecord*>(faults))
              .Reset(static_cast<Stream>(stream)));
  });
}
