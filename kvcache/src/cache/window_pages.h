#pragma once

#include "kvcache/model.h"
#include "rounding.h"

namespace kvcache::internal {

// A window group's pages are `fixed`, and `per_token` for each token that the cache holds.
struct WindowPages {
  int64_t fixed;
  double per_token;

  static WindowPages Of(const Window& window, int64_t page_tokens, const Budget& budget,
                        int64_t block_tokens) {
    const int64_t first = CeilDiv(window.keep_first, page_tokens);
    // A sequence's rows may straddle a page, and its step may begin another.
    const int64_t held = first + CeilDiv(window.tokens + window.stride - 1, page_tokens) + 2;
    const int64_t written =
        window.tail_only
            ? std::min(budget.batch_tokens, budget.sequences * (block_tokens + window.tokens))
            : budget.batch_tokens;
    const int64_t checkpoint = first + CeilDiv(window.tokens, page_tokens);
    return {budget.sequences * held + CeilDiv(written, page_tokens),
            static_cast<double>(checkpoint) /
                static_cast<double>(std::max(budget.checkpoint_tokens, block_tokens))};
  }
};

}  // namespace kvcache::internal
