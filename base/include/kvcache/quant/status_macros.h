#pragma once

/// @file
/// Macros that pass an error on to the caller, in a function that returns `absl::Status` or
/// `absl::StatusOr`.

#include <utility>

#include "absl/status/status.h"

/// Evaluates an `absl::Status` expression once, and returns the status from the enclosing function
/// unless it is OK.
#define KVCACHE_RETURN_IF_ERROR(...)                                                              \
  do {                                                                                            \
    if (absl::Status kvcache_status = (__VA_ARGS__); !kvcache_status.ok()) return kvcache_status; \
  } while (false)

/// Evaluates an `absl::StatusOr` expression once. Moves its value into `target`, or returns its
/// error from the enclosing function.
///
/// `target` may be a declaration, such as `const Batch batch`. The macro expands to several
/// statements, so it needs braces as the body of an `if` or a loop. Use at most one on a line.
#define KVCACHE_ASSIGN_OR_RETURN(target, ...) \
  KVCACHE_ASSIGN_THROUGH(KVCACHE_JOIN(kvcache_result_, __LINE__), target, __VA_ARGS__)

// NOLINTBEGIN(bugprone-macro-parentheses)
/// The body of `KVCACHE_ASSIGN_OR_RETURN`, with `result` as the name of its temporary. Not API.
#define KVCACHE_ASSIGN_THROUGH(result, target, ...) \
  auto result = (__VA_ARGS__);                      \
  if (!result.ok()) return result.status();         \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)

/// Expands any macros in `a` and `b`, and pastes the results into one token. Not API.
#define KVCACHE_JOIN(a, b) KVCACHE_JOIN_EXPANDED(a, b)
/// Pastes two tokens that `KVCACHE_JOIN` has already expanded. Not API.
#define KVCACHE_JOIN_EXPANDED(a, b) a##b
