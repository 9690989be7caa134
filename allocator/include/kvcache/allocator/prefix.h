#pragma once

// What the prefix cache is asked, and what it holds.

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace kvcache {

using Token = int32_t;

// An image or the like, whose placeholder tokens start at `position`. All of the digest counts.
struct Media {
  int64_t position = 0;
  std::string digest;
};

// A view of a request. Two share pages only as far as all of this but `max_hit` is equal.
struct Prompt {
  std::span<const Token> tokens{};
  std::string_view model{};
  std::string_view adapter{};
  std::string_view salt{};         // Keeps tenants apart.
  std::span<const Media> media{};  // In order of position.
  // The default leaves the last token out, because the server needs its logits.
  std::optional<int64_t> max_hit{};
};

struct Match {
  int64_t tokens = 0;       // What every group can serve.
  int64_t host_tokens = 0;  // How much of that would be lost without the host tier.
  // What the blocks alone could serve. If that is more than `tokens`, end a prefill chunk
  // there: it leaves the checkpoint that was missing.
  int64_t shared_tokens = 0;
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
};

}  // namespace kvcache
