#pragma once

#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "kvcache/allocator/prefix.h"
#include "terms.h"

namespace kvcache::internal {

// Checks token ids and media that are to start at position `first` of a sequence.
absl::Status CheckTokens(int64_t first, std::span<const Token> tokens,
                         std::span<const Media> media);
absl::Status CheckPrompt(const Prompt& prompt);

// The parent key of a prompt's first block: a hash of its model, adapter and salt.
PrefixKey NamespaceKey(const Prompt& prompt);
// Hashes a salt or an adapter's name for an Owner. Only the empty name gives 0.
uint32_t OwnerHash(std::string_view name);

// The key of block number `index`. `tokens` and `media` are those of the whole sequence.
PrefixKey BlockKey(const PrefixKey& parent, std::span<const Token> tokens,
                   std::span<const Media> media, int64_t index, int64_t block_tokens);

// A sequence's known token ids and media, the key of each whole block of them, and its terms.
class KeyChain {
 public:
  KeyChain() = default;
  KeyChain(const Prompt& prompt, int64_t block_tokens, int64_t hit_blocks = 0);

  // Reserves memory, so that appending `more` tokens with no media cannot throw.
  void Reserve(size_t more);
  // Appends ids and media, and hashes each block that they complete. If it throws, nothing changes.
  void Append(std::span<const Token> tokens, std::span<const Media> media);
  // The fast path for a decode step's one token. It returns false, and changes nothing, if the
  // token would complete a block or need an allocation.
  [[gnu::flatten]] bool TryAppend(Token token) {
    if (!HasPlainRoom()) return false;
    tokens_.push_back(token);
    // Prefetch the place of the next step's token. Stores retire in order, so one that misses the
    // CPU's cache would stall the whole batch.
    __builtin_prefetch(std::to_address(tokens_.end()), 1);
    return true;
  }
  bool HasPlainRoom() const {
    return length() < plain_until_ && tokens_.size() != tokens_.capacity();
  }
  void Truncate(int64_t length);
  // For an accepted branch of drafts: replaces the ids from position `to` on with those at the
  // positions `from`, as far as they are known. `from` ascends, and is past `to`. It never
  // allocates.
  void Compact(int64_t to, std::span<const int32_t> from);

  int64_t length() const { return std::ssize(tokens_); }
  std::span<const PrefixKey> keys() const { return keys_; }
  std::span<const Token> TokensOf(int64_t block) const {
    return std::span(tokens_).subspan(block * block_tokens_, block_tokens_);
  }
  const Terms& terms() const { return terms_; }
  // The adapter's name, or null. Events share the string, since publishing must not allocate.
  const std::shared_ptr<const std::string>& adapter() const { return adapter_; }
  // The most blocks that a hit may cover: the prompt's limit, or 0 once Truncate has dropped an id.
  int64_t hit_blocks() const { return hit_blocks_; }

 private:
  void NoteKeys();

  std::vector<Token> tokens_;
  // TryAppend stops at this length, where the next token completes a block or exceeds kMaxLength.
  int64_t plain_until_ = 0;
  std::vector<PrefixKey> keys_;
  std::vector<Media> media_;
  int64_t block_tokens_ = 1;
  int64_t hit_blocks_ = 0;
  PrefixKey root_;
  Terms terms_;
  std::shared_ptr<const std::string> adapter_;
};

// The sequence that stores or uses an entry, and the index of the block at whose end the entry is.
struct EntryUser {
  const KeyChain& ids;
  int64_t block;
};

}  // namespace kvcache::internal
