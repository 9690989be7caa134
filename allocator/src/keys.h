#pragma once

#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "kvcache/allocator/prefix.h"
#include "terms.h"

namespace kvcache::internal {

// For tokens that start at position `first`.
absl::Status CheckTokens(int64_t first, std::span<const Token> tokens,
                         std::span<const Media> media);
absl::Status CheckPrompt(const Prompt& prompt);

PrefixKey NamespaceKey(const Prompt& prompt);
// Of a salt or an adapter, for an Owner.
uint32_t OwnerHash(std::string_view name);

// Of block `index` of `tokens`, which with `media` are the whole sequence's.
PrefixKey BlockKey(const PrefixKey& parent, std::span<const Token> tokens,
                   std::span<const Media> media, int64_t index, int64_t block_tokens);

// What is known of a sequence's tokens, and a key for each whole block of them.
class KeyChain {
 public:
  KeyChain() = default;
  KeyChain(const Prompt& prompt, int64_t block_tokens, int64_t hit_blocks = 0);

  // Makes room, so that appending that many tokens with no media cannot throw.
  void Reserve(size_t more);
  // If it throws, nothing has changed.
  void Append(std::span<const Token> tokens, std::span<const Media> media);
  // A decode step's usual case: false, and no change, if it would end a block or allocate.
  [[gnu::flatten]] bool TryAppend(Token token) {
    if (!HasPlainRoom()) return false;
    tokens_.push_back(token);
    // The next step's place. Stores retire in order, so one that misses holds up the whole batch.
    __builtin_prefetch(std::to_address(tokens_.end()), 1);
    return true;
  }
  bool HasPlainRoom() const {
    return length() < plain_until_ && tokens_.size() != tokens_.capacity();
  }
  void Truncate(int64_t length);
  // The ids from position `to` on become those at `from`, which rise and are past `to`, as far as
  // they are known. It does not allocate.
  void Compact(int64_t to, std::span<const int32_t> from);

  int64_t length() const { return std::ssize(tokens_); }
  std::span<const PrefixKey> keys() const { return keys_; }
  std::span<const Token> TokensOf(int64_t block) const {
    return std::span(tokens_).subspan(block * block_tokens_, block_tokens_);
  }
  const Terms& terms() const { return terms_; }
  // Null for none. Events share it, since publishing a block must not allocate.
  const std::shared_ptr<const std::string>& adapter() const { return adapter_; }
  // How many blocks a hit may have: the prompt's limit, or 0 once any id has been forgotten.
  int64_t hit_blocks() const { return hit_blocks_; }

 private:
  void NoteKeys();

  std::vector<Token> tokens_;
  int64_t plain_until_ = 0;  // The length at which the next token ends a block, or is too many.
  std::vector<PrefixKey> keys_;
  std::vector<Media> media_;
  int64_t block_tokens_ = 1;
  int64_t hit_blocks_ = 0;
  PrefixKey root_;
  Terms terms_;
  std::shared_ptr<const std::string> adapter_;
};

// The sequence for which an entry is stored or used, and the last of its blocks that the entry has.
struct EntryUser {
  const KeyChain& ids;
  int64_t block;
};

}  // namespace kvcache::internal
