#include "commands/stored_cache.h"

#include <iostream>

namespace kvcache::tools {

absl::StatusOr<StoredCache> StoredCache::Create(Cache& cache, std::shared_ptr<RecordStore> store) {
  // The name must change whenever the rows that Contents gives a hash id do.
  const RecordOrigin origin{"kvcache replay 1"};
  const StoreTierOptions options{.queue = {.timeout = std::chrono::minutes(1)},
                                 .log = [](LogLevel, std::string_view message) {
                                   std::cerr << "kvcache: warning: " << message << "\n";
                                 }};
  KVCACHE_ASSIGN_OR_RETURN(StoreTier tier,
                           StoreTier::Create(cache, std::move(store), origin, options));
  return StoredCache(cache, std::move(tier));
}

absl::StatusOr<SequenceId> StoredCache::AddSequence(const Prompt& prompt) {
  KVCACHE_ASSIGN_OR_RETURN(const Match before, cache_->allocator().Lookup(prompt));
  KVCACHE_ASSIGN_OR_RETURN(StoreFetch fetch, tier_.Fetch(prompt));
  fetch.Wait();
  KVCACHE_RETURN_IF_ERROR(tier_.Import(fetch).status());
  KVCACHE_ASSIGN_OR_RETURN(const SequenceId sequence, cache_->AddSequence(prompt));
  KVCACHE_ASSIGN_OR_RETURN(const int64_t hit, cache_->allocator().Length(sequence));
  const int64_t cached = std::min(hit, before.tokens);
  host_hit_tokens_ += cached - std::min(cached, before.tokens - before.host_tokens);
  store_hit_tokens_ += hit - cached;
  return sequence;
}

absl::Status StoredCache::Release(SequenceId sequence) {
  KVCACHE_RETURN_IF_ERROR(tier_.Save(sequence));
  KVCACHE_RETURN_IF_ERROR(tier_.Flush());
  return cache_->Release(sequence);
}

Counters StoredCache::counters() const {
  Counters counters = cache_->allocator().counters();
  counters.host_hit_tokens = host_hit_tokens_;
  return counters;
}

}  // namespace kvcache::tools
