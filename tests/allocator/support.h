#pragma once

#include <numeric>
#include <vector>

#include "kvcache/allocator/page_allocator.h"
#include "support/checks.h"

namespace kvcache::test {

using Tokens = std::vector<Token>;
using Pages = std::vector<PageId>;

inline Tokens Counting(int64_t count, Token first = 0) {
  Tokens tokens(count);
  std::iota(tokens.begin(), tokens.end(), first);
  return tokens;
}

inline PageAllocator Make(const std::vector<PoolSpec>& groups,
                          const AllocatorOptions& options = {}) {
  return Must(PageAllocator::Create(groups, options));
}

inline StepId Open(PageAllocator& allocator, const std::vector<Growth>& batch) {
  return Must(allocator.Reserve(batch))->id;
}

inline void Grow(PageAllocator& allocator, SequenceId sequence, int64_t tokens) {
  Must(allocator.Commit(Open(allocator, {{sequence, tokens}})));
}

// Runs what did not hit.
inline SequenceId Prefill(PageAllocator& allocator, const Prompt& prompt) {
  const SequenceId sequence = Must(allocator.AddSequence(prompt));
  Grow(allocator, sequence, std::ssize(prompt.tokens) - Must(allocator.Length(sequence)));
  return sequence;
}

inline void Serve(PageAllocator& allocator, const Prompt& prompt) {
  Must(allocator.Release(Prefill(allocator, prompt)));
}

// As a scheduler would: in chunks that skip no checkpoint, and then a token at a time. Returns the
// hit.
inline int64_t Converse(PageAllocator& allocator, const Prompt& prompt, const Tokens& reply = {}) {
  const SequenceId sequence = Must(allocator.AddSequence(prompt));
  const int64_t hit = Must(allocator.Length(sequence));
  for (int64_t left = std::ssize(prompt.tokens) - hit; left > 0;) {
    const int64_t chunk = Must(allocator.NextChunk(sequence, std::min<int64_t>(left, 8192)));
    Grow(allocator, sequence, chunk);
    left -= chunk;
  }
  for (const Token& token : reply) {
    Must(allocator.AppendTokens(sequence, Must(allocator.Length(sequence)), {&token, 1}));
    Grow(allocator, sequence, 1);
  }
  Must(allocator.Release(sequence));
  return hit;
}

// With the last token too.
inline int64_t Hit(const PageAllocator& allocator, Prompt prompt) {
  prompt.max_hit = INT64_MAX;
  return Must(allocator.Lookup(prompt)).tokens;
}

inline Pages TableOf(const PageAllocator& allocator, SequenceId sequence, int group = 0) {
  const std::span<const PageId> pages = Must(allocator.PageTable(sequence, group));
  return {pages.begin(), pages.end()};
}

inline int64_t Gauge(const PageAllocator& allocator, std::string_view name, int group = -1) {
  for (const Metric& metric : allocator.Metrics()) {
    if (metric.name == name && metric.group == group) return metric.value;
  }
  FAIL("no metric " << name);
  return 0;
}

}  // namespace kvcache::test
