// Keys are stored in records and sent to routers, so these bytes must never change.

#include "keys.h"

// The EVP interface allocates, and starts OpenSSL's global state. This one does neither.
#define OPENSSL_SUPPRESS_DEPRECATED
#include <openssl/sha.h>

#include <algorithm>
#include <bit>

#include "capacity.h"
#include "errors.h"
#include "kvcache/allocator/page_allocator.h"

namespace kvcache::internal {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr int64_t kMaxDigestBytes = 1024;

// Every field of varying size follows its count, so no two inputs run together.
class Hasher {
 public:
  explicit Hasher(char domain) {
    SHA256_Init(&context_);
    Add(domain);
  }

  template <class T>
  void Add(const T& value) {
    SHA256_Update(&context_, &value, sizeof(value));
  }

  template <class Range>
  void AddCounted(const Range& range) {
    Add(uint64_t{range.size()});
    SHA256_Update(&context_, range.data(), range.size() * sizeof(range[0]));
  }

  PrefixKey Finish() {
    PrefixKey key;
    SHA256_Final(key.bytes.data(), &context_);
    return key;
  }

 private:
  SHA256_CTX context_{};
};

}  // namespace

absl::Status CheckTokens(int64_t first, std::span<const Token> tokens,
                         std::span<const Media> media) {
  if (std::ssize(tokens) > PageAllocator::kMaxLength - first) {
    return Invalid("tokens: got ", tokens.size(), ", needs at most ",
                   PageAllocator::kMaxLength - first);
  }
  int64_t least = first;
  for (const Media& item : media) {
    KVCACHE_RETURN_IF_ERROR(
        CheckRange("media position", item.position, least, first + std::ssize(tokens) - 1));
    KVCACHE_RETURN_IF_ERROR(
        CheckRange("media digest's size", std::ssize(item.digest), 1, kMaxDigestBytes));
    least = item.position;
  }
  return absl::OkStatus();
}

absl::Status CheckPrompt(const Prompt& prompt) {
  KVCACHE_RETURN_IF_ERROR(CheckRange("max_hit", prompt.max_hit.value_or(0), 0, INT64_MAX));
  return CheckTokens(0, prompt.tokens, prompt.media);
}

PrefixKey NamespaceKey(const Prompt& prompt) {
  Hasher hasher('N');
  for (const std::string_view name : {prompt.model, prompt.adapter, prompt.salt}) {
    hasher.AddCounted(name);
  }
  return hasher.Finish();
}

PrefixKey BlockKey(const PrefixKey& parent, std::span<const Token> tokens,
                   std::span<const Media> media, int64_t index, int64_t block_tokens) {
  const int64_t start = index * block_tokens;
  Hasher hasher('B');
  hasher.Add(parent.bytes);
  hasher.AddCounted(tokens.subspan(start, block_tokens));
  for (auto item = std::ranges::lower_bound(media, start, {}, &Media::position);
       item != media.end() && item->position < start + block_tokens; ++item) {
    hasher.Add(item->position);
    hasher.AddCounted(item->digest);
  }
  return hasher.Finish();
}

KeyChain::KeyChain(const Prompt& prompt, int64_t block_tokens)
    : block_tokens_(block_tokens), root_(NamespaceKey(prompt)) {
  Append(prompt.tokens, prompt.media);
}

void KeyChain::Append(std::span<const Token> tokens, std::span<const Media> media) {
  const size_t blocks = (tokens_.size() + tokens.size()) / block_tokens_;
  std::vector<Media> copies(media.begin(), media.end());
  MakeCapacity(tokens_, tokens_.size() + tokens.size());
  MakeCapacity(media_, media_.size() + media.size());
  MakeCapacity(keys_, blocks);
  tokens_.insert(tokens_.end(), tokens.begin(), tokens.end());
  std::ranges::move(copies, std::back_inserter(media_));
  while (keys_.size() < blocks) {
    keys_.push_back(BlockKey(keys_.empty() ? root_ : keys_.back(), tokens_, media_,
                             std::ssize(keys_), block_tokens_));
  }
  NoteKeys();
}

void KeyChain::NoteKeys() {
  plain_until_ = std::min((std::ssize(keys_) + 1) * block_tokens_ - 1, PageAllocator::kMaxLength);
}

void KeyChain::Truncate(int64_t length) {
  if (length >= this->length()) return;
  tokens_.resize(length);
  keys_.resize(length / block_tokens_);
  NoteKeys();
  while (!media_.empty() && media_.back().position >= length) media_.pop_back();
}

}  // namespace kvcache::internal
