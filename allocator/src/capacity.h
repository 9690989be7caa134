#pragma once

#include <algorithm>
#include <cstddef>

namespace kvcache::internal {

// Like reserve, but growth stays amortised. Every call of the allocator does all its allocating
// before its first change, so that running out of memory leaves the state as it was.
template <class Vector>
void MakeCapacity(Vector& vector, size_t size) {
  if (size > vector.capacity()) vector.reserve(std::max(size, 2 * vector.capacity()));
}

}  // namespace kvcache::internal
