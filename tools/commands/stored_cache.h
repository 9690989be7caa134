#pragma once

#include "kvcache/kvcache.h"

namespace kvcache::tools {

// A cache whose prompts are fetched from a store before they start, and written through to it as
// they end. It waits for the store, as a server would not, so that hit rates do not depend on
// speed.
class StoredCache {
 public:
  static absl::StatusOr<StoredCache> Create(Cache& cache, std::shared_ptr<RecordStore> store);

  absl::StatusOr<SequenceId> AddSequence(const Prompt& prompt);
  absl::Status AppendTokens(SequenceId sequence, int64_t position, std::span<const Token> tokens) {
    return cache_->AppendTokens(sequence, position, tokens);
  }
  absl::Status Release(SequenceId sequence);

  // Each token of a hit is owed to one tier: the first that had it and all before it.
  Counters counters() const;
  int64_t store_hit_tokens() const { return store_hit_tokens_; }
  std::vector<Metric> Metrics() const { return tier_.Metrics(); }

 private:
  StoredCache(Cache& cache, StoreTier tier) : cache_(&cache), tier_(std::move(tier)) {}

  Cache* cache_;
  StoreTier tier_;
  int64_t host_hit_tokens_ = 0;
  int64_t store_hit_tokens_ = 0;
};

}  // namespace kvcache::tools
