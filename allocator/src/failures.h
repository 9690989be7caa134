#pragma once

#include <new>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

#define ALLOCATOR_TRY(...)                                                \
  do {                                                                    \
    if (absl::Status status = (__VA_ARGS__); !status.ok()) return status; \
  } while (false)

namespace kvcache::internal {

template <class... Pieces>
[[gnu::cold, gnu::noinline]] absl::Status Refusal(absl::StatusCode code, const Pieces&... pieces) {
  return {code, absl::StrCat(pieces...)};
}

template <class... Pieces>
absl::Status BadArgument(const Pieces&... pieces) {
  return Refusal(absl::StatusCode::kInvalidArgument, pieces...);
}

inline absl::Status CheckRange(const char* name, int64_t value, int64_t least, int64_t most) {
  if (value >= least && value <= most) return absl::OkStatus();
  return BadArgument(name, ": got ", value, ", needs ", least, " to ", most);
}

// Every call does all its allocating before its first change, so this leaves the state as it was.
template <class Call>
auto CatchNoMemory(const Call& call) -> decltype(call()) {
  try {
    return call();
  } catch (const std::bad_alloc&) {
    return absl::UnavailableError("out of host memory");
  }
}

// Like reserve, but growth stays amortised.
template <class Vector>
void MakeCapacity(Vector& vector, size_t size) {
  if (size > vector.capacity()) vector.reserve(std::max(size, 2 * vector.capacity()));
}

}  // namespace kvcache::internal
