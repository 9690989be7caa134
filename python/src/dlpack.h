#pragma once

// The parts of DLPack 1.3's binary interface that nanobind does not declare. Distributions package
// older headers, which lack the exchange table.

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

namespace kvcache::python::dlpack {

using Tensor = nanobind::dlpack::dltensor;

inline constexpr int32_t kCpu = 1;
inline constexpr int32_t kCuda = 2;
inline constexpr int32_t kPinned = 3;
inline constexpr int32_t kManaged = 13;

inline constexpr uint64_t kReadOnly = 1;
inline constexpr uint64_t kCopied = 2;

// In a capsule named "dltensor_versioned". One named "dltensor" starts with a bare Tensor.
struct VersionedTensor {
  uint32_t major;
  uint32_t minor;
  void* manager;
  void* deleter;
  uint64_t flags;
  Tensor tensor;
};

// A type's __dlpack_c_exchange_api__. Its functions return 0, or set a Python error.
struct ExchangeTable {
  uint32_t major;
  uint32_t minor;
  const ExchangeTable* older;
  void* allocate;
  void* to_managed;
  void* from_managed;
  int (*borrow)(void* object, Tensor* out);
  int (*current_stream)(int32_t device_type, int32_t device_id, void** stream);
};

}  // namespace kvcache::python::dlpack
