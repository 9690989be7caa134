#pragma once

// What a prompt asks for the entries that it uses.

#include <algorithm>
#include <cstdint>

namespace kvcache::internal {

// Hashes, which are 0 for no salt or adapter. A collision only makes DropPrefixes drop more.
struct Owner {
  uint32_t salt = 0;
  uint32_t adapter = 0;

  friend bool operator==(const Owner&, const Owner&) = default;
};

// How much an idle entry matters, and for how many milliseconds.
struct Keeping {
  static constexpr uint32_t kForever = UINT32_MAX;

  int32_t priority = 0;
  uint32_t priority_for = kForever;  // Always so unless the priority is above 0.
  uint32_t lifetime = kForever;

  // Each field only grows, so a block is kept at least as well as any that follows it.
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
