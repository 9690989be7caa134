#pragma once

// Between the C API's structs and C++. A bad argument throws Failure, and Guard, which wraps every
// C function, turns that and any other exception into a status.

#include <algorithm>
#include <cstring>

#include "c_api/first_sizes.h"
#include "errors.h"
#include "kvcache/c_api.h"
#include "kvcache/kvcache.h"

namespace kvcache::c_api {

struct Failure : std::exception {
  explicit Failure(absl::Status status) : status(std::move(status)) {}
  absl::Status status;
};

inline void Check(const absl::Status& status) {
  if (!status.ok()) throw Failure(status);
}

template <class T>
T Check(absl::StatusOr<T> result) {
  Check(result.status());
  return *std::move(result);
}

// Records the exception in flight for kvcache_last_error.
kvcache_status ReportException() noexcept;

template <class Body>
kvcache_status Guard(const Body& body) noexcept {
  try {
    body();
    return KVCACHE_OK;
  } catch (...) {
    return ReportException();
  }
}

template <class T>
T& Required(const char* name, T* pointer) {
  if (pointer == nullptr) throw Failure(internal::Invalid(name, ": got a null pointer"));
  return *pointer;
}

struct StructSizes {
  size_t given;  // The caller's `size`.
  size_t first;  // In the release that brought the struct.
  size_t known;  // In this one.
};

// How much of a struct both the caller and this release know. It throws for a size that no release
// has.
size_t SharedBytes(const char* name, const void* given, const StructSizes& sizes, bool is_input);

template <class T>
size_t SharedBytes(const char* name, const T* given, bool is_input) {
  static_assert(kFirstSize<T> != 0 && kFirstSize<T> <= sizeof(T), "List it in first_sizes.h");
  size_t size = 0;  // Not through T, which may be larger than the caller's object.
  std::memcpy(&size, &Required(name, reinterpret_cast<const char*>(given)), sizeof size);
  return SharedBytes(name, given, {size, kFirstSize<T>, sizeof(T)}, is_input);
}

// Fields that the caller's header lacks are 0.
template <class T>
T Read(const char* name, const T* given) {
  T value{};
  const size_t bytes = SharedBytes(name, given, true);
  std::memcpy(&value, given, bytes);
  return value;
}

template <class T>
T ReadOrDefault(const char* name, const T* given) {
  return given != nullptr ? Read(name, given) : T{};
}

// Fields that the caller's header lacks are left out.
template <class T>
void Write(const char* name, T* out, T value) {
  const size_t bytes = SharedBytes<T>(name, out, false);
  std::memcpy(&value.size, out, sizeof value.size);
  std::memcpy(out, &value, bytes);
}

// For the library's own names, which are string literals.
inline const char* Terminated(std::string_view name) {
  return name.data();  // NOLINT(bugprone-suspicious-stringview-data-usage)
}

inline const char* TextOrEmpty(const char* text) { return text != nullptr ? text : ""; }

inline void SetUnlessZero(int64_t& field, int64_t given) {
  if (given != 0) field = given;
}

template <class T>
std::optional<T> UnlessZero(T given) {
  return given != 0 ? std::optional(given) : std::nullopt;
}

template <class T>
std::span<const T> ArrayOf(const char* name, const T* first, size_t count) {
  if (count > INT32_MAX)
    throw Failure(internal::Invalid(name, ": got ", count, ", needs under 2^31"));
  return count == 0 ? std::span<const T>() : std::span(&Required(name, first), count);
}

// Converts a short list with no allocation.
template <size_t kMost, class Given, class Convert>
auto ListFrom(const char* name, const Given* const* given, size_t count, const Convert& convert) {
  Check(internal::CheckRange(name, std::ssize(ArrayOf(name, given, count)), 1, kMost));
  std::array<decltype(convert(*given)), kMost> list;
  std::transform(given, given + count, list.begin(), convert);
  return list;
}

// These handles are the C++ objects themselves.
template <class Handle, class T>
void Adopt(const char* name, Handle** handle, T object) {
  Handle*& out = Required(name, handle);
  out = reinterpret_cast<Handle*>(new T(std::move(object)));
}
inline const PageLayout& From(const kvcache_page_layout* layout) {
  return Required("layout", reinterpret_cast<const PageLayout*>(layout));
}
inline const FaultRecord& From(const kvcache_fault_record* faults) {
  return Required("faults", reinterpret_cast<const FaultRecord*>(faults));
}

Device DeviceFrom(int32_t device);
DType DTypeFrom(int32_t dtype);
PlaneKind PlaneFrom(int32_t plane);
LogCallback LogFrom(void (*log)(void*, int32_t, const char*), void* context);
TensorView From(const char* name, const kvcache_tensor_view* tensor);
std::optional<TensorView> Optional(const char* name, const kvcache_tensor_view* tensor);
Launch From(const kvcache_launch* launch);
EncodeOptions From(const kvcache_encode_options* options);
DecodeOptions From(const kvcache_decode_options* options);
AttentionOptions From(const kvcache_attention_options* options);
Planes From(const kvcache_planes* planes);
Selection From(const kvcache_selection* selection);
Quantized From(const kvcache_quantized* quantized);
PagedRows PagedFrom(const char* name, const kvcache_paged_rows* rows);
Compressor From(const kvcache_compressor* compressor);

void Write(const char* name, kvcache_tensor_view* out, const TensorView& view);

}  // namespace kvcache::c_api
