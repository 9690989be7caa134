#pragma once

#include <algorithm>
#include <cstddef>

namespace kvcache::internal {

// Like `vector.reserve(size)`, but it at least doubles the capacity, so growth stays amortised.
// Every allocator call reserves all its memory before its first change, so that std::bad_alloc
// leaves the state as it was.
template <class Vector>
void MakeCapacity(Vector& vector, size_t size) {
  if (size > vector.capacity()) vector.reserve(std::max(size, 2 * vector.capacity()));
}

}  // namespace kvcache::internal
