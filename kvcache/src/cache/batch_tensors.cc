#include "cache/batch_tensors.h"

#include <algorithm>

#include "errors.h"
#include "rounding.h"

namespace kvcache::internal {
namespace {

static_assert(kMaxBatchGroups == PageAllocator::kMaxGroups);

constexpr int64_t kMaxBatchSequences = 65536;
constexpr int64_t kMaxBatchTokens = int64_t{1} << 26;
constexpr int64_t kMaxTableEntries = int64_t{1} << 26;
// So that two batches that take turns both keep their rows.
constexpr int64_t kRowsPerPlace = 2;
constexpr int64_t kFirstStagedWords = 1 << 16;
constexpr int64_t kSequenceWords = sizeof(StagedSequence) / sizeof(int32_t);
constexpr int64_t kTableWords = sizeof(StagedTable) / sizeof(int32_t);

absl::Status CheckLimit(const char* name, int64_t value, int64_t most) {
  if (value >= 1 && value <= most) return absl::OkStatus();
  return Invalid(name, ": got ", value, ", needs 1 to ", most);
}

void RunOnCpu(const BatchJob& job) {
  for (int32_t group = 0; group < job.group_count; ++group) {
    for (int32_t i = 0; i < job.touched; ++i) {
      const BatchPlace place(job, i, group, 0, 1);
      place.Update();
      place.Emit();
    }
  }
}

}  // namespace

template <class T>
absl::Status BatchTensors::Make(T*& data, const std::vector<int64_t>& shape, bool minus_one) {
  KVCACHE_ASSIGN_OR_RETURN(const Tensor host,
                           Tensor::Empty(sizeof(T) == 8 ? DType::kInt64 : DType::kInt32, shape));
  std::fill_n(host.data<T>(), host.view().elements(), minus_one ? -1 : 0);
  KVCACHE_ASSIGN_OR_RETURN(tensors_.emplace_back(), Tensor::CopyOf(host, device_));
  data = tensors_.back().data<T>();
  return absl::OkStatus();
}

absl::Status BatchTensors::AddGroup(const CacheGroup& spec, BatchGroupJob& group) {
  const int64_t sequences = job_.max_sequences;
  group.ratio = codec::Divider(spec.ratio);
  group.rows_per_page = codec::Divider(spec.keys.rows_per_page);
  group.columns = CeilDiv(max_length_, spec.ratio * spec.keys.rows_per_page);
  if (!spec.window.has_value()) group.columns = std::min(group.columns, spec.num_pages);
  if (sequences * group.columns > kMaxTableEntries) {
    return Invalid("max_sequence_tokens: got a page table of ", sequences, " x ", group.columns,
                   ", needs at most ", kMaxTableEntries, " entries");
  }
  KVCACHE_RETURN_IF_ERROR(Make(group.lasting, {kRowsPerPlace * sequences, group.columns}, true));
  KVCACHE_RETURN_IF_ERROR(Make(group.extents, {sequences, 2}));
  KVCACHE_RETURN_IF_ERROR(Make(group.slots, {max_tokens_}, true));
  KVCACHE_RETURN_IF_ERROR(Make(group.page_table, {sequences, group.columns}, true));
  KVCACHE_RETURN_IF_ERROR(Make(group.rows, {sequences}));
  KVCACHE_RETURN_IF_ERROR(Make(group.csr_offsets, {sequences + 1}));
  KVCACHE_RETURN_IF_ERROR(Make(group.csr_pages, {sequences * group.columns}));
  return Make(group.last_page_rows, {sequences});
}

absl::StatusOr<BatchTensors> BatchTensors::Create(const CacheConfig& config) {
  const int64_t sequences = config.max_batch_sequences;
  KVCACHE_RETURN_IF_ERROR(CheckLimit("max_batch_sequences", sequences, kMaxBatchSequences));
  KVCACHE_RETURN_IF_ERROR(CheckLimit("max_batch_tokens", config.max_batch_tokens, kMaxBatchTokens));
  KVCACHE_RETURN_IF_ERROR(
      CheckLimit("max_sequence_tokens", config.max_sequence_tokens, PageAllocator::kMaxLength));
  BatchTensors made;
  made.device_ = config.device;
  made.max_tokens_ = config.max_batch_tokens;
  made.max_length_ = config.max_sequence_tokens;
  BatchJob& job = made.job_;
  job.max_sequences = static_cast<int32_t>(sequences);
  for (const CacheGroup& spec : config.groups) {
    KVCACHE_RETURN_IF_ERROR(made.AddGroup(spec, job.groups[job.group_count++]));
  }
  for (int32_t** data : {&job.lengths, &job.starts, &job.unsettled}) {
    KVCACHE_RETURN_IF_ERROR(made.Make(*data, {sequences}));
  }
  KVCACHE_RETURN_IF_ERROR(made.Make(job.offsets, {sequences + 1}));
  KVCACHE_RETURN_IF_ERROR(made.Make(job.positions, {made.max_tokens_}));
  made.rows_.resize(kRowsPerPlace * sequences);
  made.seats_.reserve(sequences);
  KVCACHE_ASSIGN_OR_RETURN(
      made.staging_,
      Staging::Create(config.device, PageAllocator::kMaxOpenSteps, kFirstStagedWords));
  return made;
}

absl::Status BatchTensors::Check(std::span<const Growth> batch) const {
  if (std::ssize(batch) > job_.max_sequences) {
    return Invalid("batch: got ", batch.size(), " sequences, but max_batch_sequences is ",
                   job_.max_sequences);
  }
  int64_t tokens = 0;
  for (const Growth& growth : batch) {
    if (growth.tokens > 0 && growth.tokens <= max_length_) tokens += growth.tokens;
  }
  if (tokens > max_tokens_) {
    return Invalid("batch: got ", tokens, " tokens, but max_batch_tokens is ", max_tokens_);
  }
  return absl::OkStatus();
}

void BatchTensors::AssignRows(const StepPlan& plan) {
  seats_.resize(plan.sequences.size());
  for (size_t i = 0; i < seats_.size(); ++i) {
    const StepPlan::Sequence& sequence = plan.sequences[i];
    if (sequence.index >= std::ssize(row_of_)) row_of_.resize(2 * (sequence.index + size_t{1}));
    const int32_t row = row_of_[sequence.index];
    seats_[i] = {row, rows_[row].owner != sequence.id};
    if (!seats_[i].is_new) rows_[row].turn = turn_;
  }
  for (size_t i = 0; i < seats_.size(); ++i) {
    if (!seats_[i].is_new) continue;
    do {
      next_row_ = (next_row_ + 1) % rows_.size();
    } while (rows_[next_row_].turn == turn_);
    rows_[next_row_] = {plan.sequences[i].id, turn_};
    seats_[i].row = row_of_[plan.sequences[i].index] = static_cast<int32_t>(next_row_);
  }
}

int64_t BatchTensors::WordsFor(const StepPlan& plan) const {
  int64_t words = std::ssize(seats_) * (kSequenceWords + kTableWords * job_.group_count);
  for (const StepPlan::Group& group : plan.groups) {
    words += std::ssize(group.clears) + 2 * std::ssize(group.copy_to);
    for (size_t i = 0; i < seats_.size(); ++i) {
      const StepPlan::Table& table = group.tables[i];
      words += table.end - (seats_[i].is_new ? table.first : table.changed);
    }
  }
  return words;
}

void BatchTensors::Stage(const StepPlan& plan, int32_t* words) {
  const auto count = static_cast<int32_t>(seats_.size());
  auto* sequences = reinterpret_cast<StagedSequence*>(words);
  auto* tables = reinterpret_cast<StagedTable*>(sequences + count);
  auto* next = reinterpret_cast<int32_t*>(tables + count * job_.group_count);
  job_.staged = words;
  job_.sequences = sequences;
  job_.tables = tables;

  int32_t tokens = 0;
  for (const StepPlan::Sequence& sequence : plan.sequences) {
    *sequences++ = {sequence.start, sequence.length, sequence.unsettled, tokens};
    tokens += sequence.length - sequence.start;
  }
  for (int32_t index = 0; index < job_.group_count; ++index) {
    const StepPlan::Group& group = plan.groups[index];
    int32_t pages = 0;
    for (int32_t i = 0; i < count; ++i) {
      const StepPlan::Table& table = group.tables[i];
      const int32_t changed = seats_[i].is_new ? table.first : table.changed;
      *tables++ = {
          table.first, table.end,          changed,       static_cast<int32_t>(next - words),
          pages,       table.written_from, seats_[i].row, table.rows};
      if (changed < table.end)
        next = std::copy(table.pages + changed, table.pages + table.end, next);
      pages += table.end - table.first;
    }
    job_.groups[index].csr_total = pages;
    lists_[index] = next;
    for (const auto* list : {&group.clears, &group.copy_from, &group.copy_to}) {
      next = std::ranges::copy(*list, next).out;
    }
  }
  job_.touched = std::max({job_.count, count, 1});
  job_.touched_tokens = std::max(job_.tokens, tokens);
  job_.count = count;
  job_.tokens = tokens;
}

absl::Status BatchTensors::Begin(const StepPlan& plan, Stream stream) {
  ++turn_;
  AssignRows(plan);
  KVCACHE_ASSIGN_OR_RETURN(int32_t* words, staging_.Begin(turn_, WordsFor(plan)));
  Stage(plan, words);
  if (device_.is_cuda()) return cuda::Run(device_, [&] { return LaunchBatchJob(job_, stream); });
  RunOnCpu(job_);
  return absl::OkStatus();
}

BatchTensors::PageLists BatchTensors::lists(const StepPlan& plan, size_t group) const {
  const int64_t clears = std::ssize(plan.groups[group].clears);
  const int64_t copies = std::ssize(plan.groups[group].copy_to);
  const TensorView all(lists_[group], DType::kInt32, {clears + 2 * copies}, device_);
  return {all.Slice(0, 0, clears), all.Slice(0, clears, copies),
          all.Slice(0, clears + copies, copies)};
}

absl::StatusOr<Batch> BatchTensors::View(int64_t sequences, int64_t tokens) const {
  if (sequences < 0 || sequences > job_.max_sequences) {
    return Invalid("sequences: got ", sequences, ", but max_batch_sequences is ",
                   job_.max_sequences);
  }
  if (tokens < 0 || tokens > max_tokens_) {
    return Invalid("tokens: got ", tokens, ", but max_batch_tokens is ", max_tokens_);
  }
  const auto view = [&](const auto* data, std::initializer_list<int64_t> shape) {
    return TensorView(data, sizeof(*data) == 8 ? DType::kInt64 : DType::kInt32, shape, device_);
  };
  Batch batch{{},
              view(job_.lengths, {sequences}),
              view(job_.offsets, {sequences + 1}),
              view(job_.starts, {sequences}),
              view(job_.unsettled, {sequences}),
              view(job_.positions, {tokens}),
              {}};
  batch.groups.reserve(job_.group_count);
  for (const BatchGroupJob& group : std::span(job_.groups, job_.group_count)) {
    batch.groups.push_back({view(group.slots, {tokens}),
                            view(group.page_table, {sequences, group.columns}),
                            view(group.rows, {sequences}), view(group.csr_offsets, {sequences + 1}),
                            view(group.csr_pages, {sequences * group.columns}),
                            view(group.last_page_rows, {sequences})});
  }
  return batch;
}

}  // namespace kvcache::internal
