#pragma once

#include <utility>

#include "absl/status/status.h"

#define KVCACHE_RETURN_IF_ERROR(...)                                                              \
  do {                                                                                            \
    if (absl::Status kvcache_status = (__VA_ARGS__); !kvcache_status.ok()) return kvcache_status; \
  } while (false)

// `target` may be a declaration.
#define KVCACHE_ASSIGN_OR_RETURN(target, ...) \
  KVCACHE_ASSIGN_THROUGH(KVCACHE_JOIN(kvcache_result_, __LINE__), target, __VA_ARGS__)

// NOLINTBEGIN(bugprone-macro-parentheses)
#define KVCACHE_ASSIGN_THROUGH(result, target, ...) \
  auto result = (__VA_ARGS__);                      \
  if (!result.ok()) return result.status();         \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)

#define KVCACHE_JOIN(a, b) KVCACHE_JOIN_EXPANDED(a, b)
#define KVCACHE_JOIN_EXPANDED(a, b) a##b
