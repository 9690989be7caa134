#pragma once

// What the prefix cache is asked, and what it holds.

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace kvcache {

using Token = int32_t;

// An image or the like, whose placeholder tokens start at `position`. All of the digest counts.
struct Media {
  int64_t position = 0;
  std::string digest;
};

// A view of a request. Two share pages only as far as their first five fields are equal.
struct Prompt {
  static constexpr int kMaxPriority = 7;
  static constexpr double kMaxSeconds = 30 * 86400;

  std::span<const Token> tokens{};
  std::string_view model{};
  std::string_view adapter{};
  std::string_view salt{};         // Keeps tenants apart.
  std::span<const Media> media{};  // In order of position.
  // The default leaves the last token out, because the server needs its logits.
  std::optional<int64_t> max_hit{};
  // The request has run before. Its tokens and its hit are counted apart from the hit rate.
  bool preempted = false;

  // These three are for every entry that the sequence hits or publishes. An entry has the most that
  // any of its sequences asked for, and its seconds count from its last use, by SetTime's clock.

  // Up to kMaxPriority either way. No entry is evicted while one of a lower priority is idle.
  int priority = 0;
  std::optional<double> priority_seconds{};  // After these a priority above 0 becomes 0.
  std::optional<double> lifetime_seconds{};  // After these the entry is forgotten, in both tiers.
};

// Whose prefixes are meant: those that match each field that is given.
struct PrefixOwner {
  std::optional<std::string_view> salt{};
  std::optional<std::string_view> adapter{};
};

struct Match {
  int64_t tokens = 0;       // What every group can serve.
  int64_t host_tokens = 0;  // How much of that would be lost without the host tier.
  // What the blocks alone could serve. If that is more than `tokens`, end a prefill chunk
  // there: it leaves the checkpoint that was missing.
  int64_t shared_tokens = 0;
  // How many more than `tokens` are in the prompt of a live sequence that has yet to compute them.
  int64_t pending_tokens = 0;
};

// SHA-256 of a block's parent key, tokens and media. The first parent is that of the namespace.
struct PrefixKey {
  std::array<uint8_t, 32> bytes{};

  friend bool operator==(const PrefixKey&, const PrefixKey&) = default;
};

// A block is block_tokens() tokens of every group that keeps all its rows. A checkpoint is what the
// groups with a window or a recurrent state need to go on from the end of the block with that key.
enum class EntryKind : uint8_t { kBlock, kCheckpoint };

struct Entry {
  EntryKind kind = EntryKind::kBlock;
  PrefixKey key;

  friend bool operator==(const Entry&, const Entry&) = default;
};

enum class Tier : uint8_t { kDevice, kHost };

// For cache-aware routers. A move between tiers is an eviction from one and a store in the other.
struct PrefixEvent {
  uint64_t number = 0;  // From 0. A gap means that events were dropped.
  bool stored = false;  // Else evicted.
  Tier tier = Tier::kDevice;
  Entry entry;
  std::optional<PrefixKey> parent{};  // Of a block that a sequence stored, unless it is the first.

  // The rest need AllocatorOptions::detailed_events.

  // Both tiers are now empty. It stands for all those evictions, and has no entry.
  bool cleared = false;
  // Of a block that is stored on the device. An imported one has neither at first, and is reported
  // again, with both, when a sequence first uses it.
  std::vector<Token> tokens{};
  std::string adapter{};
};

}  // namespace kvcache
