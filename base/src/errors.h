#pragma once

// Builds the library's statuses. A message names the argument, what it got and what it needs.

#include <cstdint>
#include <initializer_list>
#include <new>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "kvcache/quant/status_macros.h"

namespace kvcache::internal {

// Text that is safe on a terminal: control characters and invalid UTF-8 become escapes such as
// \x1b. Printable text in any script stays as it is, so escaping twice changes nothing more.
std::string Escaped(std::string_view text);

// kUnavailable. It allocates nothing. Each API function that allocates returns this from a handler
// of std::bad_alloc, having changed nothing.
absl::Status NoHostMemory();

// The same handler around a lambda.
template <class Call>
auto CatchNoMemory(const Call& call) -> decltype(call()) {
  try {
    return call();
  } catch (const std::bad_alloc&) {
    return NoHostMemory();
  }
}

// Such as "[64, 128]".
std::string Text(std::span<const int64_t> sizes);

// Spells one piece of a message. Older Abseil releases do not take std::string_view.
template <class T>
std::string Text(const T& piece) {
  if constexpr (std::is_convertible_v<T, std::string_view>) {
    return std::string(piece);
  } else if constexpr (requires { Describe(piece); }) {
    return Describe(piece);
  } else if constexpr (requires { Name(piece); }) {
    return std::string(Name(piece));
  } else {
    return absl::StrCat(piece);
  }
}

absl::Status EscapedError(absl::StatusCode code, std::initializer_list<std::string> pieces);

// Pieces may be users' text: the message is escaped. It never throws; with no memory for the
// message, the result is NoHostMemory.
template <class... Pieces>
[[gnu::cold, gnu::noinline]] absl::Status Error(absl::StatusCode code, const Pieces&... pieces) {
  return CatchNoMemory([&] { return EscapedError(code, {Text(pieces)...}); });
}

template <class... Pieces>
absl::Status Invalid(const Pieces&... pieces) {
  return Error(absl::StatusCode::kInvalidArgument, pieces...);
}

template <class... Pieces>
absl::Status OutOfRange(const Pieces&... pieces) {
  return Error(absl::StatusCode::kOutOfRange, pieces...);
}

// A failure with `pieces` before its message, and the same code.
template <class... Pieces>
absl::Status Prefixed(const absl::Status& failure, const Pieces&... pieces) {
  return Error(failure.code(), pieces..., failure.message());
}

inline absl::Status CheckRange(const char* name, int64_t value, int64_t least, int64_t most) {
  if (value >= least && value <= most) return absl::OkStatus();
  return Invalid(name, ": got ", value, ", needs ", least, " to ", most);
}

}  // namespace kvcache::internal
