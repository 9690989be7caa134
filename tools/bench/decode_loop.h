#pragma once

#include <algorithm>
#include <chrono>
#include <vector>

#include "kvcache/kvcache.h"

namespace kvcache::tools {

inline double Median(std::vector<double> samples) {
  std::ranges::sort(samples);
  return samples[samples.size() / 2];
}

// A scheduler's decode steps on a PageAllocator or a Cache: every sequence gets the id of one more
// token, and the step is reserved and committed. Every prompt is different, and they end all over
// their pages, so that each step takes, hashes and publishes its share of them.
template <class Pool>
class DecodeLoop {
 public:
  static constexpr int64_t kSequences = 256;

  explicit DecodeLoop(Pool pool) : pool_(std::move(pool)) {}

  // Leaves a prompt in the prefix cache.
  absl::Status AddCached(int64_t tokens) {
    KVCACHE_ASSIGN_OR_RETURN(const SequenceId sequence, Prefill(tokens));
    return pool_.Release(sequence);
  }

  absl::Status Start(int64_t context) {
    for (int64_t i = 0; i < kSequences; ++i) {
      lengths_.push_back(context + i);
      KVCACHE_ASSIGN_OR_RETURN(const SequenceId sequence, Prefill(lengths_.back()));
      batch_.push_back({sequence, 1});
    }
    return absl::OkStatus();
  }

  // The mean over a round of steps. `between` is not timed.
  template <class Between>
  absl::StatusOr<double> Microseconds(const Between& between) {
    constexpr int kSteps = 256;
    std::chrono::duration<double, std::micro> total{};
    for (int step = 0; step < kSteps; ++step) {
      const auto start = std::chrono::steady_clock::now();
      const Token token = step;
      for (int64_t i = 0; i < kSequences; ++i) {
        KVCACHE_RETURN_IF_ERROR(pool_.AppendTokens(batch_[i].sequence, lengths_[i]++, {&token, 1}));
      }
      KVCACHE_RETURN_IF_ERROR(Step(batch_));
      total += std::chrono::steady_clock::now() - start;
      KVCACHE_RETURN_IF_ERROR(between());
    }
    return total.count() / kSteps;
  }

  const Pool& pool() const { return pool_; }

 private:
  absl::Status Step(std::span<const Growth> batch) {
    KVCACHE_ASSIGN_OR_RETURN(const auto reserved, pool_.Reserve(batch));
    if constexpr (std::is_same_v<Pool, Cache>) {
      return pool_.Commit(reserved.step);
    } else {
      return pool_.Commit(reserved->id);
    }
  }

  absl::StatusOr<SequenceId> Prefill(int64_t tokens) {
    const std::vector<Token> prompt(tokens, prompts_++);
    KVCACHE_ASSIGN_OR_RETURN(const SequenceId sequence, pool_.AddSequence({prompt}));
    KVCACHE_RETURN_IF_ERROR(Step({{{sequence, tokens}}}));
    return sequence;
  }

  Pool pool_;
  Token prompts_ = 0;
  std::vector<Growth> batch_;
  std::vector<int64_t> lengths_;
};

}  // namespace kvcache::tools
