#pragma once

// The second, wider copy of a group's first and latest rows.

#include "kvcache/cache.h"

namespace kvcache::internal {

struct ExactRows {
  int group;  // The one that holds them.
  int64_t first;
  int64_t recent;
};

inline bool KeepsExactRows(const CacheGroup& group) {
  return group.keep_first != 0 || group.keep_recent != 0;
}

// For each of the groups that WithExactGroups gives for these.
std::vector<std::optional<ExactRows>> ExactRowsOf(std::span<const CacheGroup> given);

}  // namespace kvcache::internal
