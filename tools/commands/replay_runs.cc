#include "commands/replay_runs.h"

#include "absl/strings/str_cat.h"
#include "commands/contents.h"
#include "commands/stored_cache.h"

namespace kvcache::tools {
namespace {

// Where a trace has no tokens, each hash id is spelled in three, repeated. They depend on the id
// alone, because a store may hold another trace's prefixes.
class Prompts {
 public:
  // Valid until the next call. No logits are needed, so all of it may hit.
  Prompt Of(const Request& request) {
    if (!request.token_ids.empty()) {
      return {.tokens = std::span(request.token_ids).first(request.input_length),
              .max_hit = request.input_length};
    }
    const int64_t run = request.tokens_per_hash;
    tokens_.resize(request.input_length);
    for (int64_t start = 0; start < request.input_length; start += run) {
      const uint64_t bits = request.hash_ids[start / run] * 0x9E3779B97F4A7C15;
      const Token spelling[] = {static_cast<Token>(bits >> 33),
                                static_cast<Token>(bits >> 2 & INT32_MAX),
                                static_cast<Token>(bits & 3)};
      const int64_t count = std::min(run, request.input_length - start);
      for (int64_t i = 0; i < count; ++i) tokens_[start + i] = spelling[i % 3];
    }
    return {.tokens = tokens_, .max_hit = request.input_length};
  }

 private:
  std::vector<Token> tokens_;
};

// `step(request, sequence)` runs and commits what did not hit.
template <class Pool, class Step>
absl::Status RunAll(const std::vector<Request>& requests, Pool& pool, Progress& progress,
                    const Step& step) {
  Prompts prompts;
  for (const Request& request : requests) {
    KVCACHE_ASSIGN_OR_RETURN(const SequenceId sequence, pool.AddSequence(prompts.Of(request)));
    if (std::ssize(request.token_ids) > request.input_length) {
      KVCACHE_RETURN_IF_ERROR(
          pool.AppendTokens(sequence, request.input_length,
                            std::span(request.token_ids).subspan(request.input_length)));
    }
    KVCACHE_RETURN_IF_ERROR(step(request, sequence));
    KVCACHE_RETURN_IF_ERROR(pool.Release(sequence));
    progress.Advance(1);
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Outcome> RunMetadata(const std::vector<Request>& requests, const CacheConfig& config,
                                    Progress& progress) {
  KVCACHE_ASSIGN_OR_RETURN(PageAllocator allocator,
                           PageAllocator::Create({{config.groups[0].pool()}}, config.allocator));
  const auto step = [&](const Request& request, SequenceId sequence) -> absl::Status {
    KVCACHE_ASSIGN_OR_RETURN(const int64_t hit, allocator.Length(sequence));
    const int64_t whole = request.input_length - request.input_length % allocator.block_tokens();
    KVCACHE_ASSIGN_OR_RETURN(const StepPlan* plan, allocator.Reserve({{{sequence, whole - hit}}}));
    return allocator.Commit(plan->id);
  };
  KVCACHE_RETURN_IF_ERROR(RunAll(requests, allocator, progress, step));
  KVCACHE_RETURN_IF_ERROR(allocator.Audit());
  return Outcome{allocator.counters()};
}

absl::StatusOr<Outcome> RunBytes(const std::vector<Request>& requests, const CacheConfig& config,
                                 const std::shared_ptr<RecordStore>& store, Progress& progress) {
  KVCACHE_ASSIGN_OR_RETURN(Cache cache, Cache::Create(config));
  KVCACHE_ASSIGN_OR_RETURN(const Contents contents,
                           Contents::Create(config.groups[0].keys, config.max_sequence_tokens,
                                            requests[0].tokens_per_hash, config.device));
  int64_t checked_bytes = 0;
  const auto step = [&](const Request& request, SequenceId sequence) -> absl::Status {
    KVCACHE_ASSIGN_OR_RETURN(const int64_t hit, cache.allocator().Length(sequence));
    KVCACHE_ASSIGN_OR_RETURN(const Batch batch,
                             cache.Reserve({{sequence, request.tokens() - hit}}));
    KVCACHE_RETURN_IF_ERROR(contents.Store(cache, request, batch.slots()));
    KVCACHE_ASSIGN_OR_RETURN(const int64_t bytes, contents.Check(cache, request, batch));
    checked_bytes += bytes;
    return cache.Commit(batch.step);
  };
  Outcome outcome;
  if (store == nullptr) {
    KVCACHE_RETURN_IF_ERROR(RunAll(requests, cache, progress, step));
    outcome = {cache.allocator().counters(), checked_bytes};
  } else {
    KVCACHE_ASSIGN_OR_RETURN(StoredCache stored, StoredCache::Create(cache, store));
    KVCACHE_RETURN_IF_ERROR(RunAll(requests, stored, progress, step));
    outcome = {stored.counters(), checked_bytes, stored.store_hit_tokens(), stored.Metrics()};
  }
  KVCACHE_RETURN_IF_ERROR(cache.faults().Check());
  KVCACHE_RETURN_IF_ERROR(cache.allocator().Audit());
  return outcome;
}

absl::StatusOr<Outcome> RunModel(const std::vector<Request>& requests, const CacheConfig& config,
                                 int64_t batch_tokens, Progress& progress) {
  KVCACHE_ASSIGN_OR_RETURN(const std::vector<CacheGroup> groups, WithExactGroups(config.groups));
  std::vector<PoolSpec> pools(groups.size());
  std::ranges::transform(groups, pools.begin(), &CacheGroup::pool);
  KVCACHE_ASSIGN_OR_RETURN(PageAllocator allocator, PageAllocator::Create(pools, config.allocator));
  const int64_t block = allocator.block_tokens();
  const auto run = [&](const Request& request, SequenceId sequence) -> absl::Status {
    KVCACHE_ASSIGN_OR_RETURN(int64_t length, allocator.Length(sequence));
    while (length < request.tokens()) {
      // Decode steps pass every block's end, and nothing happens between two of those.
      const int64_t wanted = length < request.input_length
                                 ? request.input_length - length
                                 : std::min(block - length % block, request.tokens() - length);
      KVCACHE_ASSIGN_OR_RETURN(const int64_t chunk,
                               allocator.NextChunk(sequence, std::min(wanted, batch_tokens)));
      const absl::StatusOr<const StepPlan*> plan = allocator.Reserve({{{sequence, chunk}}});
      if (absl::IsResourceExhausted(plan.status())) {
        return absl::InvalidArgumentError(absl::StrCat("line ", request.line, ": the request has ",
                                                       request.tokens(),
                                                       " tokens, and --memory holds ", length));
      }
      KVCACHE_RETURN_IF_ERROR(plan.ok() ? allocator.Commit((*plan)->id) : plan.status());
      length += chunk;
    }
    return absl::OkStatus();
  };
  KVCACHE_RETURN_IF_ERROR(RunAll(requests, allocator, progress, run));
  KVCACHE_RETURN_IF_ERROR(allocator.Audit());
  return Outcome{allocator.counters()};
}

}  // namespace kvcache::tools
