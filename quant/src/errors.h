#pragma once

#include <span>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kvcache/quant/format.h"
#include "kvcache/quant/status_macros.h"
#include "kvcache/quant/tensor.h"

namespace kvcache::internal {

// Spells one piece of a message. Older Abseil releases do not take std::string_view.
template <class T>
auto Text(const T& piece) {
  if constexpr (std::is_same_v<T, std::string_view>) {
    return std::string(piece);
  } else if constexpr (std::is_same_v<T, TensorView>) {
    return Describe(piece);
  } else if constexpr (std::is_same_v<T, std::span<const int64_t>>) {
    return absl::StrCat("[", absl::StrJoin(piece, ", "), "]");
  } else if constexpr (requires { Name(piece); }) {
    return std::string(Name(piece));
  } else {
    return absl::StrCat(piece);
  }
}

template <class... Pieces>
[[gnu::cold, gnu::noinline]] absl::Status Error(absl::StatusCode code, const Pieces&... pieces) {
  std::string message;
  ((message += Text(pieces)), ...);
  return {code, message};
}

template <class... Pieces>
absl::Status Invalid(const Pieces&... pieces) {
  return Error(absl::StatusCode::kInvalidArgument, pieces...);
}

template <class... Pieces>
absl::Status OutOfRange(const Pieces&... pieces) {
  return Error(absl::StatusCode::kOutOfRange, pieces...);
}

}  // namespace kvcache::internal
