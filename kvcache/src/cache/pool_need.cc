#include "cache/pool_need.h"

#include "kvcache/allocator/checkpoint_rule.h"
#include "rounding.h"

namespace kvcache::internal {
namespace {

// A turn of a conversation uses the checkpoint that it hits, and leaves some at two ends: its
// prompt's and its reply's. They are evicted in order of use, so conversations that take turns hit
// only if a whole round of these fits.
constexpr int64_t kEnds = 2;

// The checkpoints of a turn that are not at an end.
int64_t LoneCheckpoints(const Budget& budget, int64_t block_tokens) {
  return 1 + budget.context_tokens / std::max(budget.checkpoint_tokens, block_tokens);
}

// For checkpoints that share no page.
int64_t SeparateCheckpoints(const Budget& budget, int64_t block_tokens) {
  return std::min(LoneCheckpoints(budget, block_tokens) + kEnds * kMainCheckpoints,
                  CeilDiv(budget.context_tokens, block_tokens));
}

PoolNeed StateNeed(const Recurrence& recurrence, int64_t block_tokens, const Budget& budget) {
  // Beside slot 0 and the drafts', a sequence has the slot that it reads and one to write. In
  // place, it has the second only in the step after a checkpoint.
  return {.running = 1 + budget.sequences * (budget.drafts + (recurrence.in_place ? 1 : 2)),
          .borrowed = recurrence.in_place ? budget.sequences : 0,
          .checkpoint_pages = SeparateCheckpoints(budget, block_tokens)};
}

PoolNeed WindowNeed(const Window& window, int64_t page_tokens, int64_t block_tokens,
                    int64_t end_checkpoints, const Budget& budget, Tier tier) {
  const int64_t first = CeilDiv(window.keep_first, page_tokens);
  // A sequence's rows may straddle a page, and its step may begin another.
  const int64_t held = first + CeilDiv(window.tokens + window.stride - 1, page_tokens) + 2;
  const int64_t tail = end_checkpoints * block_tokens + window.tokens;
  const int64_t written = window.tail_only ? std::min(budget.batch_tokens, budget.sequences * tail)
                                           : budget.batch_tokens;
  PoolNeed need{.running = budget.sequences * held + CeilDiv(written, page_tokens)};

  const int64_t context = CeilDiv(budget.context_tokens, page_tokens);
  const int64_t one = std::min(CeilDiv(window.tokens, page_tokens), context);
  if (tier == Tier::kHost) {
    need.checkpoint_pages = (first + one) * SeparateCheckpoints(budget, block_tokens);
    return need;
  }
  // On the device, neighbours share the pages that both cover.
  const int64_t end = one + (end_checkpoints - 1) * std::min(one, block_tokens / page_tokens);
  need.checkpoint_pages =
      std::min({first + LoneCheckpoints(budget, block_tokens) * one + kEnds * end, context,
                first + CeilDiv(budget.context_tokens, block_tokens) * one});
  return need;
}

}  // namespace

PoolNeed PoolNeed::Of(const PoolSpec& pool, std::span<const PoolSpec> all, int64_t block_tokens,
                      const Budget& budget, Tier tier) {
  PoolNeed need{.tokens_per_page = pool.ratio * pool.rows_per_page};
  if (pool.recurrence.has_value()) {
    need = StateNeed(*pool.recurrence, block_tokens, budget);
  } else if (pool.window.has_value()) {
    need = WindowNeed(*pool.window, pool.rows_per_page, block_tokens,
                      EndCheckpoints(all, block_tokens), budget, tier);
  }
  need.context_tokens = budget.context_tokens;
  return need;
}

int64_t PoolNeed::Pages(int64_t tokens) const {
  constexpr double kMoreThanFits = 0x1p60;
  const auto checkpoints = static_cast<int64_t>(
      std::min(static_cast<double>(tokens) * static_cast<double>(checkpoint_pages) /
                   static_cast<double>(context_tokens),
               kMoreThanFits));
  return running + (tokens_per_page > 0 ? tokens / tokens_per_page : 0) +
         std::max(checkpoints, borrowed);
}

}  // namespace kvcache::internal
