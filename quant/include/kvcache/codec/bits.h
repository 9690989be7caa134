#pragma once

#include <cstdint>
#include <cstring>

#include "kvcache/quant/macros.h"

namespace kvcache::codec {

// Loads and stores move these whole, so that four words become one 16-byte access.
template <int kCount>
struct alignas(kCount >= 4 ? 16 : 4 * kCount) Words {
  uint32_t word[kCount];
};

// On the GPU `address` must have T's alignment.
template <class T>
KVCACHE_HD T Load(const void* address) {
#if defined(__CUDA_ARCH__)
  return *static_cast<const T*>(address);
#else
  T value;
  std::memcpy(&value, address, sizeof(T));
  return value;
#endif
}

template <class T>
KVCACHE_HD void Store(void* address, const T& value) {
#if defined(__CUDA_ARCH__)
  *static_cast<T*>(address) = value;
#else
  std::memcpy(address, &value, sizeof(T));
#endif
}

KVCACHE_HD uint32_t BitsOf(float value) {
#if defined(__CUDA_ARCH__)
  return __float_as_uint(value);
#else
  return Load<uint32_t>(&value);
#endif
}

KVCACHE_HD float FloatOf(uint32_t bits) {
#if defined(__CUDA_ARCH__)
  return __uint_as_float(bits);
#else
  return Load<float>(&bits);
#endif
}

// Byte i of the result is byte `nibble i of selector` of `table`. Nibbles must be under 8.
KVCACHE_HD uint32_t LookUpBytes(uint64_t table, uint32_t selector) {
#if defined(__CUDA_ARCH__)
  return __byte_perm(static_cast<uint32_t>(table), static_cast<uint32_t>(table >> 32), selector);
#else
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) {
    const uint32_t index = (selector >> (4 * i)) & 7;
    result |= static_cast<uint32_t>((table >> (8 * index)) & 0xFF) << (8 * i);
  }
  return result;
#endif
}

// Divides numbers under 2^31 by a divisor known only at run time, with one multiplication.
class Divider {
 public:
  Divider() = default;
  explicit constexpr Divider(uint32_t divisor) : divisor_(divisor) {
    while ((uint64_t{1} << shift_) < divisor) ++shift_;
    magic_ = static_cast<uint32_t>((((uint64_t{1} << shift_) - divisor) << 32) / divisor) + 1;
  }

  struct Result {
    uint32_t quotient;
    uint32_t remainder;
  };

  KVCACHE_HD Result Divide(uint32_t number) const {
#if defined(__CUDA_ARCH__)
    const uint32_t high = __umulhi(number, magic_);
#else
    const auto high = static_cast<uint32_t>((uint64_t{number} * magic_) >> 32);
#endif
    const uint32_t quotient = (high + number) >> shift_;
    return {quotient, number - quotient * divisor_};
  }

  KVCACHE_HD uint32_t divisor() const { return divisor_; }

 private:
  uint32_t divisor_ = 1;
  uint32_t magic_ = 1;
  uint32_t shift_ = 0;
};

}  // namespace kvcache::codec
