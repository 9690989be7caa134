#pragma once

/// @file
/// The prefix cache's types: prompts, hits, keys, entries and events.

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace kvcache {

/// A token's id in the model's vocabulary.
using Token = int32_t;

/// An image or other input that a prompt holds as placeholder tokens. Its digest goes into the
/// prefix keys, so equal placeholders for different content never share pages.
struct Media {
  /// The position in the sequence of the first placeholder token.
  int64_t position = 0;
  /// The caller's hash of the content: 1 to 1,024 bytes, all of which count.
  std::string digest;
};

/// A request as the prefix cache sees it. It is a view, whose data need only outlive the call.
///
/// Two prompts share pages only if `model`, `adapter` and `salt` are equal, and only as far as
/// `tokens` and `media` are.
///
/// `priority`, `priority_seconds` and `lifetime_seconds` apply to every entry that the sequence
/// hits or publishes. An entry gets the most that any of its sequences asked for. Seconds count
/// from the entry's last use, on the clock of `PageAllocator::SetTime`.
struct Prompt {
  /// The largest magnitude of `priority`.
  static constexpr int kMaxPriority = 7;
  /// The largest `priority_seconds` or `lifetime_seconds`: 30 days.
  static constexpr double kMaxSeconds = 30 * 86400;

  /// The prompt's token ids.
  std::span<const Token> tokens{};
  /// Any name for the model, to keep the prefixes of different models apart.
  std::string_view model{};
  /// The name of the LoRA adapter, or empty for none.
  std::string_view adapter{};
  /// A cache salt, to keep the prefixes of different tenants apart.
  std::string_view salt{};
  /// The prompt's images and other media, in order of position.
  std::span<const Media> media{};
  /// The most tokens that a hit may cover, 0 or more. The default leaves the last token out,
  /// because the server must compute it to get logits. A pin's default is the whole prompt.
  std::optional<int64_t> max_hit{};
  /// Set for a request that has run before and was preempted. Its tokens and its hit then go to
  /// counters of their own, and do not inflate the hit rate.
  bool preempted = false;

  /// The eviction priority, from `-kMaxPriority` to `kMaxPriority`. No entry is evicted while one
  /// of a lower priority is idle.
  int priority = 0;
  /// The idle time after which an entry's priority drops to 0. It must be above 0 and at most
  /// `kMaxSeconds`, and needs a `priority` above 0. By default a priority never ends.
  std::optional<double> priority_seconds{};
  /// The idle time after which an entry is removed, from either tier. It must be above 0 and at
  /// most `kMaxSeconds`. By default an entry stays until it is evicted.
  std::optional<double> lifetime_seconds{};
};

/// Selects the prefixes of the prompts that match every field that is set. At least one must be.
struct PrefixOwner {
  /// The `Prompt::salt` to match. An empty string matches the prompts that have none.
  std::optional<std::string_view> salt{};
  /// The `Prompt::adapter` to match. An empty string matches the prompts that have none.
  std::optional<std::string_view> adapter{};
};

/// How much of a prompt is cached.
struct Match {
  /// The hit: the length of the longest prefix that every group can serve.
  int64_t tokens = 0;
  /// How much shorter the hit would be without the host tier.
  int64_t host_tokens = 0;
  /// The length that cached blocks cover, whether or not a checkpoint is at its end. If it exceeds
  /// `tokens`, end a prefill chunk at this length, and the step leaves the missing checkpoint.
  int64_t shared_tokens = 0;
  /// How many tokens past `tokens` are also in the prompt of a live sequence that has yet to
  /// compute them. A request that waits can take them with `PageAllocator::CatchUp`.
  int64_t pending_tokens = 0;
};

/// Identifies a prefix of whole blocks: the SHA-256 of the previous block's key and of the last
/// block's tokens and media. The chain starts from a hash of the model, the adapter and the salt.
struct PrefixKey {
  std::array<uint8_t, 32> bytes{};  ///< The SHA-256 digest.

  /// Compares all bytes.
  friend bool operator==(const PrefixKey&, const PrefixKey&) = default;
};

/// The two things that the prefix cache holds. A hit needs all the blocks of a prefix, and the
/// checkpoint at its end, as far as the model has groups of each kind.
enum class EntryKind : uint8_t {
  /// The pages of `PageAllocator::block_tokens()` tokens, in every group that keeps all its rows.
  kBlock,
  /// The pages that the groups with a window or a recurrent state need in order to continue from
  /// the end of the block with the same key.
  kCheckpoint
};

/// Names one block or checkpoint, the unit that the prefix cache stores and evicts.
struct Entry {
  EntryKind kind = EntryKind::kBlock;  ///< Whether it is a block or a checkpoint.
  PrefixKey key;                       ///< The key of the prefix at whose end the entry lies.

  /// Compares the kind and the key.
  friend bool operator==(const Entry&, const Entry&) = default;
};

/// Where an entry's pages are. An entry is in at most one tier.
enum class Tier : uint8_t {
  kDevice,  ///< The pools that steps read and write.
  kHost     ///< The pools in host memory, for evicted entries and suspended sequences.
};

/// Reports that an entry entered or left a tier, for cache-aware routers. A move between tiers is
/// two events: a store in one tier and an eviction from the other.
struct PrefixEvent {
  /// The event's serial number, from 0. A gap means that a full queue dropped events.
  uint64_t number = 0;
  /// True if the entry was stored in `tier`, and false if it left.
  bool stored = false;
  /// The tier that the entry entered or left.
  Tier tier = Tier::kDevice;
  /// The block or checkpoint that was stored or evicted.
  Entry entry;
  /// The previous block's key. It is set only for a block that a sequence stored on the device, and
  /// not for a prefix's first block.
  std::optional<PrefixKey> parent{};

  /// True if both tiers were emptied. The event stands for all those evictions, and `entry` means
  /// nothing. It occurs only with `AllocatorOptions::detailed_events`.
  bool cleared = false;
  /// The token ids of a block that is stored on the device, with
  /// `AllocatorOptions::detailed_events`. An imported block has none at first, and is reported
  /// again, with its ids and adapter, when a sequence first uses it.
  std::vector<Token> tokens{};
  /// The block's `Prompt::adapter`, in the events that have `tokens`.
  std::string adapter{};
};

}  // namespace kvcache
