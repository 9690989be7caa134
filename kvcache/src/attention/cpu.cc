// The CPU back end of attention. A task is a few neighbouring queries of one sequence, which decode
// each row once between them. Eigen vectorises the products and the exponentials.

#include "attention/cpu.h"

#include <Eigen/Core>
#include <cmath>
#include <numeric>
#include <vector>

#include "attention/checks.h"
#include "attention/cpu_rows.h"
#include "attention/workers.h"
#include "errors.h"
#include "rows/cpu.h"

namespace kvcache::internal::attention {
namespace {

constexpr uint32_t kTaskQueries = 64;
constexpr int kBatchRows = 32;  // With their keys and values, they stay in L1.

using RowMatrix = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

std::span<float> RowOf(RowMatrix& matrix, int64_t row) {
  return {&matrix(row, 0), static_cast<size_t>(matrix.cols())};
}

std::span<float> AllOf(RowMatrix& matrix) {
  return {matrix.data(), static_cast<size_t>(matrix.size())};
}

// Its query heads share a KV head in every source.
struct Task {
  uint32_t sequence;
  uint32_t first_token;
  uint32_t tokens;
  uint32_t first_head;
  uint32_t heads;
};

absl::StatusOr<int64_t> CheckSlots(const SourceJob& source, uint32_t first, uint32_t end) {
  for (uint32_t token = first; token < end; ++token) {
    for (uint32_t i = 0; i < source.table.tokens; ++i) {
      if (const Found found = source.Find(0, token, i); found.is_bad()) {
        return OutOfRange("slots: got ", found.index, " for token ", token, ", needs one under ",
                          source.keys.pages.slots);
      }
    }
  }
  return source.table.tokens;
}

// Returns how many rows the sequence's queries see between them, at most.
absl::StatusOr<int64_t> CheckRows(const QueryJob& queries, const SourceJob& source,
                                  uint32_t sequence, uint32_t first, uint32_t end) {
  if (source.sparse) return CheckSlots(source, first, end);
  KVCACHE_RETURN_IF_ERROR(CheckLength(source, sequence, "the page table reaches"));
  const int64_t length = source.LengthOf(sequence);
  RowsInUse rows = RowsInUse::None();
  for (uint32_t token = first; token < end; ++token) {
    rows.Add(queries.RowsSeen(source, length, first, end, token));
  }
  rows.Close(INT32_MAX);
  const int64_t page_rows = source.table.rows_per_page.divisor();
  for (int64_t row = rows.first; row < rows.end; row += page_rows - row % page_rows) {
    row = rows.PastGap(static_cast<int32_t>(row));
    if (const Found found = source.table.Translate(sequence, row); found.is_bad()) {
      return ExplainBadPage(source.table, sequence, found);
    }
  }
  return std::max(rows.end - rows.first, 0) - (rows.gap_end - rows.gap_first);
}

// Scores are doubles, which no product of finite floats overflows.
struct Softmax {
  double reference = -INFINITY;
  double total = 0;

  // Joins odds of `added` at a reference that is no lower. Returns the earlier odds' new share.
  double Join(double higher, double added) {
    const double earlier = total * std::exp(reference - higher);
    reference = higher;
    total = earlier + added;
    return earlier / total;
  }
};

// One thread's memory, and its work on a task. Each source has a softmax of its own, over its rows
// as stored. So a coding is undone once for each query and result, and not for each row. Sums stay
// normalised, so that they cannot outgrow the values.
class TaskRunner {
 public:
  explicit TaskRunner(const AttentionJob& job)
      : job_(job),
        queries_(kTaskQueries, job.sources[0].keys.coding.dim),
        sums_(kTaskQueries, job.out.dim),
        source_sums_(kTaskQueries, job.out.dim),
        keys_(kBatchRows, queries_.cols()),
        values_(kBatchRows, job.out.dim),
        wide_query_(queries_.cols()) {}

  void Run(const Task& task) {
    const uint32_t count = task.tokens * task.heads;
    sums_.topRows(count).setZero();
    for (uint32_t i = 0; i < count; ++i) {
      const double sink = std::min(job_.sinks.At(IdOf(task, i).head), FLT_MAX);
      softmaxes_[i] = {sink, sink == -INFINITY ? 0.0 : 1.0};
    }
    for (const SourceJob& source : std::span(job_.sources, job_.source_count)) {
      const uint32_t head = task.first_head / (job_.queries.heads / source.heads);
      for (uint32_t i = 0; i < count; ++i) Prepare(i, IdOf(task, i), source.keys, head);
      const uint32_t sharing = source.sparse ? 1 : task.tokens;
      for (uint32_t i = 0; i < task.tokens; i += sharing)
        AddRows(task, source, head, i, i + sharing);
      for (uint32_t i = 0; i < count; ++i) Merge(i, source.values, head);
    }
    for (uint32_t i = 0; i < count; ++i) Write(i, IdOf(task, i));
  }

  void WritePadding(RowId id) {
    sums_.row(0).setZero();
    softmaxes_[0] = {};
    Write(0, id);
  }

 private:
  // A query's state within a source. Its score is dot(prepared query, stored key) * factor + bias.
  struct InSource {
    double factor = 0;
    double bias = 0;
    Softmax softmax{};
  };

  static RowId IdOf(const Task& task, uint32_t i) {
    return {0, task.first_token + i / task.heads, task.first_head + i % task.heads};
  }

  static float ChannelAt(const ChannelTable& table, uint32_t head, int64_t column,
                         float otherwise) {
    if (table.data == nullptr) return otherwise;
    return codec::Load<float>(table.data + head * table.head_stride + column * sizeof(float));
  }

  // A key is (stored @ rotation.T) * scale + offset, so its product with q is
  // stored . ((q * scale) @ rotation) + q . offset.
  void Prepare(uint32_t i, RowId id, const StoredRows& keys, uint32_t head) {
    LoadRow(job_.queries.rows, id, RowOf(queries_, i));
    double bias = 0;
    for (int64_t c = 0; c < queries_.cols(); ++c) {
      const double value = queries_(i, c);
      bias += value * ChannelAt(keys.channels.offset, head, c, 0);
      wide_query_[c] = value * ChannelAt(keys.channels.scale, head, c, 1);
    }
    int exponent = 0;
    std::frexp(wide_query_.cwiseAbs().maxCoeff(), &exponent);
    const int rotation_bits = keys.coding.rotator.size != 0 ? 4 : 0;
    const double inverse = std::ldexp(double{kPreparedQueryBound}, -exponent - rotation_bits);
    queries_.row(i) = (wide_query_ * inverse).cast<float>();
    RotateRow(RowOf(queries_, i), keys.coding.rotator, false);
    in_source_[i] = {job_.queries.softmax_scale / inverse, job_.queries.softmax_scale * bias};
    source_sums_.row(i).setZero();
  }

  // For the task's tokens [from, to), which share their rows.
  void AddRows(const Task& task, const SourceJob& source, uint32_t head, uint32_t from,
               uint32_t to) {
    const QueryJob& queries = job_.queries;
    const SequenceQueries sequence = queries.QueriesOf(task.sequence);
    const int64_t length = source.LengthOf(task.sequence);
    RowsInUse rows = RowsInUse::None();
    for (uint32_t i = from; i < to; ++i) {
      visible_[i] =
          queries.RowsSeen(source, length, sequence.first, sequence.end, task.first_token + i);
      rows.Add(visible_[i]);
    }
    rows.Close(INT32_MAX);
    std::array<int64_t, kBatchRows> slots{};
    for (int32_t row = rows.first; row < rows.end;) {
      int count = 0;
      for (; row < rows.end && count < kBatchRows; row = rows.PastGap(row + 1)) {
        const Found found = source.Find(task.sequence, task.first_token + from, row);
        if (!found.is_row) continue;
        slots[count] = found.index;
        positions_[count++] = row;
      }
      DecodeStoredRows(source.keys, std::span(slots).first(count), head, AllOf(keys_));
      if (source.keys_are_values) {
        values_.topRows(count) = keys_.topLeftCorner(count, values_.cols());
      } else {
        DecodeStoredRows(source.values, std::span(slots).first(count), head, AllOf(values_));
      }
      for (uint32_t i = from * task.heads; i < to * task.heads; ++i) {
        AddBatch(i, visible_[i / task.heads], count);
      }
    }
  }

  void AddBatch(uint32_t i, const VisibleRows& visible, int count) {
    using Batch = Eigen::Array<float, kBatchRows, 1>;
    auto& [factor, bias, softmax] = in_source_[i];
    const double cap = job_.queries.softcap;
    Batch dots;
    dots.head(count).matrix().noalias() = keys_.topRows(count) * queries_.row(i).transpose();
    std::array<double, kBatchRows> scores{};
    std::array<int, kBatchRows> seen{};
    int seen_count = 0;
    double reference = softmax.reference;
    for (int r = 0; r < count; ++r) {
      if (!visible.Sees(positions_[r])) continue;
      double score = dots[r] * factor + bias;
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
    auto sums = source_sums_.row(i);
    sums *= static_cast<float>(softmax.Join(reference, odds.sum()));
    const Batch weights = odds * static_cast<float>(kPartialScale / softmax.total);
    if (seen_count == count) {
      sums.noalias() += weights.head(count).matrix().transpose() * values_.topRows(count);
      return;
    }
    // A row that the query does not see may hold NaN.
    for (int k = 0; k < seen_count; ++k) sums += weights[k] * values_.row(seen[k]);
  }

  // Undoes the values' coding on a source's result, and joins it to those before.
  void Merge(uint32_t i, const StoredRows& values, uint32_t head) {
    const Softmax& own = in_source_[i].softmax;
    if (own.total == 0) return;
    RotateRow(RowOf(source_sums_, i), values.coding.rotator, true);
    const double reference = std::max(softmaxes_[i].reference, own.reference);
    const double odds = own.total * std::exp(own.reference - reference);
    const double kept = softmaxes_[i].Join(reference, odds);
    const double share = odds / softmaxes_[i].total;
    for (int64_t c = 0; c < sums_.cols(); ++c) {
      const double value =
          double{source_sums_(i, c)} * ChannelAt(values.channels.scale, head, c, 1) +
          double{kPartialScale} * ChannelAt(values.channels.offset, head, c, 0);
      sums_(i, c) = static_cast<float>(kept * sums_(i, c) + share * value);
    }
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
  RowMatrix source_sums_;
  RowMatrix keys_;
  RowMatrix values_;
  Eigen::RowVectorXd wide_query_;
  std::array<Softmax, kTaskQueries> softmaxes_;
  std::array<InSource, kTaskQueries> in_source_;
  std::array<VisibleRows, kTaskQueries> visible_;
  std::array<int32_t, kBatchRows> positions_{};
};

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

  size_t threads = WorkersFor(tasks.size(), scored_values);
  if (queries.max_splits != 0) threads = std::min<size_t>(threads, queries.max_splits);
  std::vector<TaskRunner> runners(threads, TaskRunner(job));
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
