// The CPU back end of attention. A task is a few neighbouring queries of one sequence, which decode
// each row once between them. Eigen vectorises the products and the exponentials.

#include "attention/cpu.h"

#include <Eigen/Core>
#include <cmath>
#include <numeric>
#include <vector>

#include "attention/workers.h"
#include "errors.h"
#include "rows/cpu.h"

namespace kvcache::internal::attention {
namespace {

constexpr uint32_t kTaskQueries = 64;
constexpr int kBatchRows = 32;  // With their keys and values, they stay in L1.
// Less work than this, in values of keys scored, does not pay for waking a thread.
constexpr int64_t kThreadValues = 1 << 17;

using RowMatrix = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

std::span<float> RowOf(RowMatrix& matrix, int64_t row) {
  return {&matrix(row, 0), static_cast<size_t>(matrix.cols())};
}

// Its query heads share a KV head in every source.
struct Task {
  uint32_t sequence;
  uint32_t first_token;
  uint32_t tokens;
  uint32_t first_head;
  uint32_t heads;
};

// Returns how many rows the sequence's queries see between them, at most.
absl::StatusOr<int64_t> CheckRows(const QueryJob& queries, const SourceJob& source,
                                  uint32_t sequence, uint32_t first, uint32_t end) {
  const int64_t length = source.lengths.At(0, sequence);
  if (length > source.table.tokens) {
    return OutOfRange("lengths: got ", length, " at index ", sequence, ", needs at most the ",
                      source.table.tokens, " rows that the page table reaches");
  }
  int64_t row = length;
  for (uint32_t token = first; token < end; ++token) {
    row = std::min<int64_t>(row, queries.RowsSeen(source, length, first, end, token).first);
  }
  const int64_t seen = length - row;
  const int64_t page_rows = source.table.rows_per_page.divisor();
  for (; row < length; row += page_rows - row % page_rows) {
    if (const Found found = source.table.Translate(sequence, row); found.is_bad()) {
      return OutOfRange("page_table: got page ", found.index, " for sequence ", sequence,
                        ", needs one under ", source.table.num_pages);
    }
  }
  return seen;
}

// One thread's memory, and its work on a task.
class TaskRunner {
 public:
  explicit TaskRunner(const AttentionJob& job)
      : job_(job),
        queries_(kTaskQueries, job.sources[0].keys.coding.dim),
        sums_(kTaskQueries, job.out.dim),
        keys_(kBatchRows, queries_.cols()),
        values_(kBatchRows, job.out.dim) {}

  void Run(const Task& task) {
    for (uint32_t i = 0; i < task.tokens * task.heads; ++i) Start(i, IdOf(task, i));
    for (const SourceJob& source : std::span(job_.sources, job_.source_count)) Add(task, source);
    for (uint32_t i = 0; i < task.tokens * task.heads; ++i) Write(i, IdOf(task, i));
  }

  void WritePadding(RowId id) {
    sums_.row(0).setZero();
    softmaxes_[0] = {};
    Write(0, id);
  }

 private:
  // The sums stay normalised, so that they cannot outgrow the values. Scores are doubles, which no
  // product of finite floats overflows.
  struct Softmax {
    double factor = 0;  // From a product with the scaled query to a score.
    double reference = -INFINITY;
    double total = 0;
  };

  static RowId IdOf(const Task& task, uint32_t i) {
    return {0, task.first_token + i / task.heads, task.first_head + i % task.heads};
  }

  void Start(uint32_t i, RowId id) {
    LoadRow(job_.queries.rows, id, RowOf(queries_, i));
    int exponent = 0;
    std::frexp(queries_.row(i).cwiseAbs().maxCoeff(), &exponent);
    const double inverse = std::ldexp(kPreparedQueryBound, std::clamp(-exponent, -128, 126));
    for (float& value : RowOf(queries_, i)) value = static_cast<float>(value * inverse);
    const double sink = std::min(job_.sinks.At(id.head), FLT_MAX);
    softmaxes_[i] = {job_.queries.softmax_scale / inverse, sink, sink == -INFINITY ? 0.0 : 1.0};
    sums_.row(i).setZero();
  }

  void Add(const Task& task, const SourceJob& source) {
    const QueryJob& queries = job_.queries;
    const int64_t length = source.lengths.At(0, task.sequence);
    int32_t row = INT32_MAX;
    int32_t end = 0;
    for (uint32_t i = 0; i < task.tokens; ++i) {
      visible_[i] = queries.RowsSeen(source, length, queries.Offset(task.sequence),
                                     queries.Offset(task.sequence + 1), task.first_token + i);
      row = std::min(row, visible_[i].first);
      end = std::max(end, visible_[i].end);
    }
    const uint32_t head = task.first_head / (queries.heads / source.heads);
    while (row < end) {
      int count = 0;
      for (; row < end && count < kBatchRows; ++row) {
        const Found found = source.table.Translate(task.sequence, row);
        if (!found.is_row) continue;
        Decode(source.keys, found.index, head, RowOf(keys_, count));
        Decode(source.values, found.index, head, RowOf(values_, count));
        positions_[count++] = row;
      }
      for (uint32_t i = 0; i < task.tokens * task.heads; ++i) {
        AddBatch(i, visible_[i / task.heads], count);
      }
    }
  }

  static void Decode(const StoredRows& rows, int64_t slot, uint32_t head, std::span<float> row) {
    DecodeRow(rows.pages.Address(slot, head), rows.coding, rows.coding.scale.At(head), row);
    MapChannels(row, rows.channels, head, true);
  }

  void AddBatch(uint32_t i, const VisibleRows& visible, int count) {
    using Batch = Eigen::Array<float, kBatchRows, 1>;
    Softmax& softmax = softmaxes_[i];
    const double cap = job_.queries.softcap;
    std::array<double, kBatchRows> scores{};
    std::array<int, kBatchRows> seen{};
    int seen_count = 0;
    double reference = softmax.reference;
    for (int r = 0; r < count; ++r) {
      if (!visible.Sees(positions_[r])) continue;
      double score = keys_.row(r).dot(queries_.row(i)) * softmax.factor;
      if (cap != 0) score = cap * std::tanh(score / cap);
      reference = std::max(reference, score);
      scores[seen_count] = score;
      seen[seen_count++] = r;
    }
    if (seen_count == 0) return;

    // Eigen's exp stops short of zero, and a trace of a huge value would show.
    constexpr double kLeastLogOdds = -87;
    Batch log_odds = Batch::Constant(2 * kLeastLogOdds);
    for (int k = 0; k < seen_count; ++k) {
      log_odds[k] = static_cast<float>(std::max(scores[k] - reference, 2 * kLeastLogOdds));
    }
    const Batch exact = log_odds.exp();
    const Batch odds = (log_odds < kLeastLogOdds).select(0, exact);
    const double earlier = softmax.total * std::exp(softmax.reference - reference);
    softmax.reference = reference;
    softmax.total = earlier + odds.sum();
    const Batch weights = odds * static_cast<float>(kPartialScale / softmax.total);
    sums_.row(i) *= static_cast<float>(earlier / softmax.total);
    for (int k = 0; k < seen_count; ++k) sums_.row(i) += weights[k] * values_.row(seen[k]);
  }

  void Write(uint32_t i, RowId id) {
    for (uint32_t column = 0; column < job_.out.dim; column += codec::kChunkValues) {
      job_.out.Store<codec::kChunkValues>(id, column, &sums_(i, column));
    }
    if (job_.out.lse.data == nullptr) return;
    const Softmax& softmax = softmaxes_[i];
    const double lse =
        std::clamp<double>(softmax.reference, -FLT_MAX, FLT_MAX) + std::log(softmax.total);
    codec::Store(job_.out.lse.At(id), static_cast<float>(lse));
  }

  const AttentionJob& job_;
  RowMatrix queries_;
  RowMatrix sums_;
  RowMatrix keys_;
  RowMatrix values_;
  std::array<Softmax, kTaskQueries> softmaxes_;
  std::array<VisibleRows, kTaskQueries> visible_;
  std::array<int32_t, kBatchRows> positions_{};
};

absl::Status CheckOffsets(const QueryJob& queries) {
  for (int64_t i = 0, least = 0; i <= queries.sequences; ++i) {
    const int64_t offset = queries.Offset(i);
    if (offset < least || offset > queries.tokens) {
      return OutOfRange("offsets: got ", offset, " at index ", i, ", needs ", least, " to ",
                        queries.tokens);
    }
    least = offset;
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status AttendOnCpu(const AttentionJob& job) {
  const QueryJob& queries = job.queries;
  const std::span sources(job.sources, job.source_count);
  KVCACHE_RETURN_IF_ERROR(CheckOffsets(queries));
  uint32_t group = queries.heads;
  for (const SourceJob& source : sources) group = std::gcd(group, queries.heads / source.heads);
  uint32_t heads = std::min(group, kTaskQueries);
  while (group % heads != 0) --heads;

  std::vector<Task> tasks;
  double scored_values = 0;
  for (uint32_t sequence = 0; sequence < queries.sequences; ++sequence) {
    const auto first = static_cast<uint32_t>(queries.Offset(sequence));
    const auto end = static_cast<uint32_t>(queries.Offset(sequence + 1));
    if (first == end) continue;
    for (const SourceJob& source : sources) {
      KVCACHE_ASSIGN_OR_RETURN(const int64_t rows,
                               CheckRows(queries, source, sequence, first, end));
      scored_values +=
          static_cast<double>(rows) * (end - first) * queries.heads * source.keys.coding.dim;
    }
    for (uint32_t token = first; token < end; token += kTaskQueries / heads) {
      for (uint32_t head = 0; head < queries.heads; head += heads) {
        tasks.push_back(
            {sequence, token, std::min(kTaskQueries / heads, end - token), head, heads});
      }
    }
  }

  size_t threads = std::min(tasks.size(), WorkerCount());
  threads =
      static_cast<size_t>(std::min(static_cast<double>(threads), scored_values / kThreadValues));
  if (queries.max_splits != 0) threads = std::min<size_t>(threads, queries.max_splits);
  std::vector<TaskRunner> runners(std::max<size_t>(threads, 1), TaskRunner(job));
  RunOnWorkers(runners.size(), tasks.size(),
               [&](size_t worker, size_t task) { runners[worker].Run(tasks[task]); });

  const int64_t first_owned = queries.Offset(0);
  const int64_t end_owned = queries.Offset(queries.sequences);
  for (uint32_t token = 0; token < queries.tokens; ++token) {
    if (token >= first_owned && token < end_owned) continue;
    for (uint32_t head = 0; head < queries.heads; ++head) runners[0].WritePadding({0, token, head});
  }
  return absl::OkStatus();
}

}  // namespace kvcache::internal::attention
