#pragma once

// The terms that a prompt sets for the entries that it uses: their owner, priority and lifetime.

#include <algorithm>
#include <cstdint>

namespace kvcache::internal {

// The hashes of a prompt's salt and adapter, each 0 if there is none. A collision only makes
// DropPrefixes drop more than it must.
struct Owner {
  uint32_t salt = 0;
  uint32_t adapter = 0;

  friend bool operator==(const Owner&, const Owner&) = default;
};

// An entry's eviction priority and time limits. The limits are in milliseconds of idle time.
struct Keeping {
  static constexpr uint32_t kForever = UINT32_MAX;

  int32_t priority = 0;
  // When the priority drops to 0. It is kForever unless the priority is above 0.
  uint32_t priority_for = kForever;
  uint32_t lifetime = kForever;

  // Combines the terms of two users of an entry. Neither the priority nor the lifetime ever falls,
  // so a block is kept at least as well as the blocks that follow it, which are useless without it.
  void Merge(const Keeping& other) {
    if (other.priority > 0)
      priority_for = priority > 0 ? std::max(priority_for, other.priority_for) : other.priority_for;
    priority = std::max(priority, other.priority);
    lifetime = std::max(lifetime, other.lifetime);
  }

  friend bool operator==(const Keeping&, const Keeping&) = default;
};

struct Terms {
  Owner owner;
  Keeping keeping;
};

}  // namespace kvcache::internal
