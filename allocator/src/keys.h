#pragma once

#include <vector>

#include "absl/status/status.h"
#include "kvcache/allocator/prefix.h"

namespace kvcache::internal {

// For tokens that start at position `first`.
absl::Status CheckTokens(int64_t first, std::span<const Token> tokens,
                         std::span<const Media> media);
absl::Status CheckPrompt(const Prompt& prompt);

PrefixKey NamespaceKey(const Prompt& prompt);

// Of block `index` of `tokens`, which with `media` are the whole sequence's.
PrefixKey BlockKey(const PrefixKey& parent, std::span<const Token> tokens,
                   std::span<const Media> media, int64_t index, int64_t block_tokens);

// What is known of a sequence's tokens, and a key for each whole block of them.
class KeyChain {
 public:
  KeyChain() = default;
  KeyChain(const Prompt& prompt, int64_t block_tokens);

  // If it throws, nothing has changed.
  void Append(std::span<const Token> tokens, std::span<const Media> media);
  // A decode step's usual case: false, and no change, if it would end a block or allocate.
  // Flattened, or push_back may become a call, which adds a twentieth to a step.
  [[gnu::flatten]] bool TryAppend(Token token) {
    if (length() >= plain_until_ || tokens_.size() == tokens_.capacity()) return false;
    tokens_.push_back(token);
    return true;
  }
  void Truncate(int64_t length);

  int64_t length() const { return std::ssize(tokens_); }
  std::span<const PrefixKey> keys() const { return keys_; }

 private:
  void NoteKeys();

  std::vector<Token> tokens_;
  int64_t plain_until_ = 0;  // The length at which the next token ends a block, or is too many.
  std::vector<PrefixKey> keys_;
  std::vector<Media> media_;
  int64_t block_tokens_ = 1;
  PrefixKey root_;
};

}  // namespace kvcache::internal
