#pragma once

#include <cstdint>

namespace kvcache::internal::attention {

__device__ __forceinline__ uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// An mbarrier, by its address in shared memory.
struct Barrier {
  uint32_t address;

  __device__ __forceinline__ void Init(uint32_t arrivals) const {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }
  __device__ __forceinline__ void Arrive() const {
    asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(address)
                 : "memory");
  }
  // Until the phase of this parity has ended.
  __device__ __forceinline__ void Wait(uint32_t parity) const {
    asm volatile(
        "{ .reg .pred done;\n"
        "again:\n"
#if __CUDA_ARCH__ >= 900
        "mbarrier.try_wait.parity.shared.b64 done, [%0], %1;\n"
#else
        "mbarrier.test_wait.parity.shared.b64 done, [%0], %1;\n"
#endif
        "@!done bra again; }" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

}  // namespace kvcache::internal::attention
