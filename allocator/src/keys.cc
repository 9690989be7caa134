// Keys are stored in records and sent to routers, so the bytes that are hashed must never change.

#include "keys.h"

// Use the deprecated SHA256_* functions: unlike EVP, they neither allocate nor initialise OpenSSL's
// global state.
#define OPENSSL_SUPPRESS_DEPRECATED
#include <openssl/sha.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "capacity.h"
#include "errors.h"
#include "kvcache/allocator/offload_index.h"
#include "kvcache/allocator/page_allocator.h"

namespace kvcache::internal {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr int64_t kMaxDigestBytes = 1024;

// SHA-256 with a one-byte domain tag. Each field of varying size is prefixed with its length, so
// different fields cannot concatenate to the same bytes.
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

absl::Status CheckSeconds(const char* name, std::optional<double> seconds) {
  if (!seconds.has_value() || (*seconds > 0 && *seconds <= Prompt::kMaxSeconds))
    return absl::OkStatus();
  return Invalid(name, ": got ", *seconds, ", needs more than 0, and at most 30 days");
}

Terms TermsOf(const Prompt& prompt) {
  const auto milliseconds = [](std::optional<double> seconds) {
    return seconds.has_value() ? static_cast<uint32_t>(std::max(std::llround(*seconds * 1000), 1LL))
                               : Keeping::kForever;
  };
  return {{OwnerHash(prompt.salt), OwnerHash(prompt.adapter)},
          {prompt.priority, milliseconds(prompt.priority_seconds),
           milliseconds(prompt.lifetime_seconds)}};
}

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
  KVCACHE_RETURN_IF_ERROR(
      CheckRange("priority", prompt.priority, -Prompt::kMaxPriority, Prompt::kMaxPriority));
  KVCACHE_RETURN_IF_ERROR(CheckSeconds("priority_seconds", prompt.priority_seconds));
  KVCACHE_RETURN_IF_ERROR(CheckSeconds("lifetime_seconds", prompt.lifetime_seconds));
  if (prompt.priority_seconds.has_value() && prompt.priority <= 0) {
    return Invalid("priority: got ", prompt.priority, ", needs 1 or more with priority_seconds");
  }
  return CheckTokens(0, prompt.tokens, prompt.media);
}

PrefixKey DigestOfBlockKey(std::string_view key) {
  Hasher hasher('E');
  hasher.AddCounted(key);
  return hasher.Finish();
}

PrefixKey NamespaceKey(const Prompt& prompt) {
  Hasher hasher('N');
  for (const std::string_view name : {prompt.model, prompt.adapter, prompt.salt}) {
    hasher.AddCounted(name);
  }
  return hasher.Finish();
}

uint32_t OwnerHash(std::string_view name) {
  if (name.empty()) return 0;
  Hasher hasher('O');
  hasher.AddCounted(name);
  return std::max(std::bit_cast<std::array<uint32_t, 8>>(hasher.Finish())[0], 1U);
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

KeyChain::KeyChain(const Prompt& prompt, int64_t block_tokens, int64_t hit_blocks)
    : block_tokens_(block_tokens),
      hit_blocks_(hit_blocks),
      root_(NamespaceKey(prompt)),
      terms_(TermsOf(prompt)) {
  if (!prompt.adapter.empty()) adapter_ = std::make_shared<const std::string>(prompt.adapter);
  Append(prompt.tokens, prompt.media);
}

void KeyChain::Reserve(size_t more) {
  MakeCapacity(tokens_, tokens_.size() + more);
  MakeCapacity(keys_, (tokens_.size() + more) / block_tokens_);
}

void KeyChain::Append(std::span<const Token> tokens, std::span<const Media> media) {
  const size_t blocks = (tokens_.size() + tokens.size()) / block_tokens_;
  std::vector<Media> copies(media.begin(), media.end());
  Reserve(tokens.size());
  MakeCapacity(media_, media_.size() + media.size());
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
  hit_blocks_ = 0;
  tokens_.resize(length);
  keys_.resize(length / block_tokens_);
  NoteKeys();
  while (!media_.empty() && media_.back().position >= length) media_.pop_back();
}

void KeyChain::Compact(int64_t to, std::span<const int32_t> from) {
  std::array<Token, PageAllocator::kMaxTreeTokens> kept{};
  size_t count = 0;
  // A Media digest also stands for the tokens after its position, so those ids cannot move. If
  // there is one at `to` or later, the branch's ids are dropped instead.
  if (media_.empty() || media_.back().position < to) {
    for (; count < from.size() && from[count] < length(); ++count)
      kept[count] = tokens_[from[count]];
  }
  Truncate(to);
  Append(std::span(kept).first(count), {});
}

}  // namespace kvcache::internal
