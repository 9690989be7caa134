#include "kvcache/capacity.h"

#include "absl/strings/str_format.h"
#include "cache/exact_rows.h"
#include "cache/pool_need.h"
#include "errors.h"
#include "kvcache/allocator/limits.h"

namespace kvcache {
namespace {

absl::Status CheckBudget(const Budget& budget) {
  const auto check = [](const char* name, int64_t value, int64_t least, int bits) {
    if (value >= least && value <= int64_t{1} << bits) return absl::OkStatus();
    return internal::Invalid(name, ": got ", value, ", needs ", least, " to 2^", bits);
  };
  KVCACHE_RETURN_IF_ERROR(check("memory", budget.memory, 1, 50));
  KVCACHE_RETURN_IF_ERROR(check("host_memory", budget.host_memory, 0, 50));
  KVCACHE_RETURN_IF_ERROR(check("sequences", budget.sequences, 1, 16));
  KVCACHE_RETURN_IF_ERROR(check("batch_tokens", budget.batch_tokens, 1, 26));
  KVCACHE_RETURN_IF_ERROR(check("checkpoint_tokens", budget.checkpoint_tokens, 1, 30));
  KVCACHE_RETURN_IF_ERROR(check("context_tokens", budget.context_tokens, 1, 26));
  return internal::CheckRange("drafts", budget.drafts, 0, PageAllocator::kMaxStateDrafts);
}

// A cache's groups, those of exact rows included, with what a page of each costs.
struct PricedPools {
  std::vector<PoolSpec> pools;
  std::vector<double> page_bytes;
  int64_t block_tokens = 1;
};

absl::StatusOr<PricedPools> PricedPoolsOf(std::span<const CacheGroup> groups) {
  std::vector<CacheGroup> bare(groups.begin(), groups.end());
  for (CacheGroup& group : bare) group.host_pages = group.keep_pages = group.keep_host_pages = 0;
  KVCACHE_ASSIGN_OR_RETURN(std::vector<CacheGroup> all, WithExactGroups(bare));
  PricedPools priced;
  for (CacheGroup& group : all) {
    group.num_pages = 1;
    group.keep_first = group.keep_recent = 0;  // Exact rows now have a group of their own.
    KVCACHE_ASSIGN_OR_RETURN(const int64_t bytes, Cache::BytesNeeded({&group, 1}));
    priced.page_bytes.push_back(static_cast<double>(bytes));
    group.num_pages = 2;  // The least that every kind of pool may have.
    priced.pools.push_back(group.pool());
  }
  KVCACHE_ASSIGN_OR_RETURN(priced.block_tokens, internal::CheckPools(priced.pools, {}));
  return priced;
}

// What the groups need in one tier. The host has no steps, but suspended sequences keep their
// windows and states there.
class TierNeeds {
 public:
  TierNeeds(const PricedPools& priced, const Budget& budget, Tier tier) : priced_(priced) {
    for (const PoolSpec& pool : priced.pools)
      needs_.push_back(
          internal::PoolNeed::Of(pool, priced.pools, priced.block_tokens, budget, tier));
  }

  int64_t Pages(size_t group, int64_t tokens) const { return needs_[group].Pages(tokens); }

  // The bytes of `pages_of(need)` pages in each group.
  template <class PagesOf>
  double Bytes(const PagesOf& pages_of) const {
    double bytes = 0;
    for (size_t group = 0; group < needs_.size(); ++group)
      bytes +=
          static_cast<double>(std::invoke(pages_of, needs_[group])) * priced_.page_bytes[group];
    return bytes;
  }

  // The most whole blocks that fit, in tokens.
  absl::StatusOr<int64_t> TokensIn(const char* name, int64_t memory) const {
    const auto bytes_of = [&](int64_t blocks) {
      return Bytes([&](const auto& need) { return need.Pages(blocks * priced_.block_tokens); });
    };
    int64_t blocks = 0;
    for (int64_t more = int64_t{1} << 32; more > 0; more /= 2) {
      if (bytes_of(blocks + more) <= static_cast<double>(memory)) blocks += more;
    }
    if (blocks > 0) return blocks * priced_.block_tokens;
    return internal::Invalid(
        name, ": got ", memory, " bytes, needs at least ", absl::StrFormat("%.0f", bytes_of(1)),
        Bytes(&internal::PoolNeed::running) > 0 ? ", or fewer sequences or batch tokens" : "");
  }

 private:
  const PricedPools& priced_;
  std::vector<internal::PoolNeed> needs_;
};

}  // namespace

absl::StatusOr<Capacity> Fit(std::span<const CacheGroup> groups, const Budget& budget) try {
  using internal::PoolNeed;
  KVCACHE_RETURN_IF_ERROR(CheckBudget(budget));
  KVCACHE_ASSIGN_OR_RETURN(const PricedPools priced, PricedPoolsOf(groups));
  const TierNeeds device(priced, budget, Tier::kDevice);
  const TierNeeds host(priced, budget, Tier::kHost);
  Capacity capacity{{groups.begin(), groups.end()}};
  KVCACHE_ASSIGN_OR_RETURN(capacity.tokens, device.TokensIn("memory", budget.memory));
  if (budget.host_memory > 0) {
    KVCACHE_ASSIGN_OR_RETURN(capacity.host_tokens,
                             host.TokensIn("host_memory", budget.host_memory));
  }

  const double checkpoint_bytes = device.Bytes(&PoolNeed::checkpoint_pages);
  capacity.fixed_bytes = static_cast<int64_t>(device.Bytes(&PoolNeed::running));
  capacity.live_bytes_per_token = device.Bytes([](const PoolNeed& need) {
    return need.tokens_per_page > 0 ? 1.0 / static_cast<double>(need.tokens_per_page) : 0.0;
  });
  capacity.checkpoint_bytes = static_cast<int64_t>(checkpoint_bytes);
  capacity.bytes_per_token =
      capacity.live_bytes_per_token + checkpoint_bytes / static_cast<double>(budget.context_tokens);
  capacity.conversations = capacity.tokens / budget.context_tokens;

  const auto share = [&](size_t index, int64_t& pages, int64_t& host_pages) {
    pages = device.Pages(index, capacity.tokens);
    host_pages = budget.host_memory > 0 ? host.Pages(index, capacity.host_tokens) : 0;
  };
  for (size_t index = 0, exact = groups.size(); index < groups.size(); ++index) {
    CacheGroup& group = capacity.groups[index];
    share(index, group.num_pages, group.host_pages);
    if (internal::KeepsExactRows(group)) share(exact++, group.keep_pages, group.keep_host_pages);
  }
  return capacity;
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

}  // namespace kvcache
