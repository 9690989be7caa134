// The CPU back end of the indexer.

#include "attention/indexer/cpu.h"

#include <Eigen/Core>
#include <numeric>
#include <vector>

#include "attention/checks.h"
#include "attention/cpu_rows.h"
#include "attention/workers.h"
#include "errors.h"
#include "rows/cpu.h"

namespace kvcache::internal::attention::indexer {
namespace {

// Each token's sequence. That of padding has no queries.
absl::StatusOr<std::vector<SequenceQueries>> SequencesOfTokens(const QueryJob& queries) {
  KVCACHE_RETURN_IF_ERROR(CheckOffsets(queries));
  std::vector<SequenceQueries> sequences(queries.tokens);
  for (uint32_t i = 0; i < queries.sequences; ++i) {
    const SequenceQueries sequence = queries.QueriesOf(i);
    std::fill(sequences.begin() + sequence.first, sequences.begin() + sequence.end, sequence);
  }
  return sequences;
}

// One thread's memory, and its work on a token.
class TokenScorer {
 public:
  explicit TokenScorer(const ScoresJob& job)
      : job_(job),
        heads_(job.entries.queries.heads, job.entries.source.keys.coding.dim),
        weights_(heads_.rows()),
        dots_(heads_.rows()),
        key_(heads_.cols()) {}

  void Run(const SequenceQueries& sequence, uint32_t token) {
    const auto& [queries, source] = job_.entries;
    const uint32_t seen = job_.entries.SeenBy(sequence, token);
    const auto dim = static_cast<size_t>(key_.size());
    for (uint32_t head = 0; head < queries.heads && seen != 0; ++head) {
      LoadRow(queries.rows, {0, token, head}, {&heads_(head, 0), dim});
      weights_[head] = job_.WeightOf(token, head);
    }
    for (uint32_t entry = 0; entry < seen; ++entry) {
      float score = -INFINITY;
      if (const Found found = source.table.Translate(sequence.index, entry); found.is_row) {
        DecodeStoredRows(source.keys, {&found.index, 1}, 0, {key_.data(), dim});
        dots_.noalias() = heads_ * key_;
        score = weights_.dot((dots_.array() < 0).select(0, dots_).matrix());
      }
      job_.scores.Of(token)[entry] = score;
    }
  }

 private:
  const ScoresJob& job_;
  Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor> heads_;
  Eigen::VectorXf weights_;
  Eigen::VectorXf dots_;
  Eigen::VectorXf key_;
};

// position_of(token, i) gives each choice. All are checked before any is written.
template <class PositionOf>
absl::Status WriteChoices(const QueryJob& queries, std::span<const SequenceQueries> sequences,
                          const Choices& choices, const PositionOf& position_of) {
  for (const bool write : {false, true}) {
    for (uint32_t token = 0; token < queries.tokens; ++token) {
      const SequenceQueries& sequence = sequences[token];
      for (uint32_t i = 0; i < choices.count; ++i) {
        const int64_t position = sequence.end != 0 ? position_of(token, i) : -1;
        if (write) {
          choices.Write(queries, sequence.index, token, i, position);
          continue;
        }
        const Found found = choices.Translate(sequence.index, position);
        if (found.problem == Problem::kPage) {
          return ExplainBadPage(choices.table, sequence.index, found);
        }
        if (found.is_bad()) {
          return OutOfRange("page_table: token ", token, " has position ", position,
                            ", needs one under the ", choices.table.tokens, " that it reaches");
        }
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status RunOnCpu(const ScoresJob& job) {
  const auto& [queries, source] = job.entries;
  KVCACHE_ASSIGN_OR_RETURN(const auto sequences, SequencesOfTokens(queries));
  double scored_values = 0;
  for (uint32_t token = 0; token < queries.tokens; ++token) {
    const SequenceQueries& sequence = sequences[token];
    if (token + 1 != sequence.end) continue;
    KVCACHE_RETURN_IF_ERROR(
        CheckLength(source, sequence.index, "both the page table and the scores reach"));
    const int64_t seen = job.entries.SeenBy(sequence, token);
    for (int64_t entry = 0; entry < seen; entry += source.table.rows_per_page.divisor()) {
      if (const Found found = source.table.Translate(sequence.index, entry); found.is_bad()) {
        return ExplainBadPage(source.table, sequence.index, found);
      }
    }
    scored_values += static_cast<double>(seen) * (sequence.end - sequence.first) * queries.heads *
                     source.keys.coding.dim;
  }
  std::vector<TokenScorer> scorers(WorkersFor(queries.tokens, scored_values), TokenScorer(job));
  RunOnWorkers(scorers.size(), queries.tokens, [&](size_t worker, size_t token) {
    scorers[worker].Run(sequences[token], static_cast<uint32_t>(token));
  });
  return absl::OkStatus();
}

absl::Status RunOnCpu(const TopJob& job) {
  const auto& [queries, source] = job.entries;
  KVCACHE_ASSIGN_OR_RETURN(const auto sequences, SequencesOfTokens(queries));
  const size_t k = job.choices.count;
  std::vector<int32_t> chosen(queries.tokens * k, -1);
  std::vector<int32_t> order;
  for (uint32_t token = 0; token < queries.tokens; ++token) {
    const SequenceQueries& sequence = sequences[token];
    if (sequence.end == 0) continue;
    KVCACHE_RETURN_IF_ERROR(CheckLength(source, sequence.index, "the scores reach"));
    order.resize(job.entries.SeenBy(sequence, token));
    std::iota(order.begin(), order.end(), 0);
    const auto best = std::span(order).first(std::min(k, order.size()));
    const float* scores = job.scores.Of(token);
    std::ranges::nth_element(order, order.begin() + std::ssize(best), {}, [&](int32_t position) {
      return std::pair(~RankOf(scores[position]), position);
    });
    std::ranges::sort(best);
    std::ranges::copy(best, &chosen[token * k]);
  }
  return WriteChoices(queries, sequences, job.choices,
                      [&](uint32_t token, uint32_t i) { return chosen[token * k + i]; });
}

absl::Status RunOnCpu(const SlotsJob& job) {
  KVCACHE_ASSIGN_OR_RETURN(const auto sequences, SequencesOfTokens(job.queries));
  return WriteChoices(job.queries, sequences, job.choices,
                      [&](uint32_t token, uint32_t i) { return job.positions.At(token, i); });
}

}  // namespace kvcache::internal::attention::indexer
