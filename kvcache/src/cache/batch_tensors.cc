#include "cache/batch_tensors.h"

#include <algorithm>
#include <cstring>

#include "errors.h"
#include "rounding.h"
#include "tensor_checks.h"

namespace kvcache::internal {
namespace {

static_assert(kMaxBatchGroups == PageAllocator::kMaxGroups);

constexpr int64_t kMaxBatchSequences = 65536;
constexpr int64_t kMaxBatchTokens = int64_t{1} << 26;
constexpr int64_t kMaxTableEntries = int64_t{1} << 26;
// So that two batches that take turns both keep their rows.
constexpr int64_t kRowsPerPlace = 2;
// Twice the open steps, so that Reserve waits only for a device that is as far behind again.
constexpr int64_t kTurns = int64_t{2} * PageAllocator::kMaxOpenSteps;
constexpr int64_t kFirstStagedWords = 1 << 16;
constexpr int64_t kSequenceWords = sizeof(StagedSequence) / sizeof(int32_t);
constexpr int64_t kClearWords = sizeof(StagedClear) / sizeof(int32_t);
constexpr int64_t kTableWords = sizeof(StagedTable) / sizeof(int32_t);

// The width of a group's page table.
int64_t ColumnsOf(const CacheGroup& group, int64_t max_length) {
  if (!group.state.empty()) return 1 + PageAllocator::kMaxStateDrafts;
  const int64_t columns = CeilDiv(max_length, group.ratio * group.keys.rows_per_page);
  return group.window.has_value() ? columns : std::min(columns, group.num_pages);
}

// They keep what follows them aligned.
int64_t MaskWordsOf(const StepPlan& plan) { return RoundUp(2 * std::ssize(plan.tree_mask), 4); }

// A read refuses a total past this, so such offsets are never used.
int32_t AsOffset(int64_t rows) { return static_cast<int32_t>(std::min<int64_t>(rows, INT32_MAX)); }

void RunOnCpu(const BatchJob& job) {
  for (int32_t group = 0; group < job.group_count; ++group) {
    for (int32_t i = 0; i < job.touched; ++i) {
      const BatchPlace place(job, i, group, 0, 1);
      place.Update();
      place.Emit();
    }
  }
  for (const StagedClear& clear : std::span(job.clears, job.clear_count)) {
    for (uint32_t layer = 0; layer < clear.layers; ++layer) {
      std::memset(clear.page + layer * clear.layer_stride, 0, clear.page_bytes);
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

absl::Status BatchTensors::AddGroup(const CacheGroup& spec) {
  BatchGroupJob& group = groups_.emplace_back();
  const int64_t sequences = job_.max_sequences;
  group.ratio = codec::Divider(spec.ratio);
  group.rows_per_page = codec::Divider(spec.keys.rows_per_page);
  group.columns = ColumnsOf(spec, max_length_);
  group.keep_first = static_cast<int32_t>(spec.window.value_or(Window{}).keep_first);
  group.first_pages = static_cast<int32_t>(
      std::min(CeilDiv(group.keep_first, spec.keys.rows_per_page), group.columns));
  KVCACHE_RETURN_IF_ERROR(Make(group.lasting, {kRowsPerPlace * sequences, group.columns}, true));
  KVCACHE_RETURN_IF_ERROR(Make(group.extents, {sequences, 2}));
  KVCACHE_RETURN_IF_ERROR(Make(group.slots, {max_tokens_}, true));
  KVCACHE_RETURN_IF_ERROR(Make(group.page_table, {sequences, group.columns}, true));
  KVCACHE_RETURN_IF_ERROR(Make(group.rows, {sequences}));
  KVCACHE_RETURN_IF_ERROR(Make(group.row_offsets, {sequences + 1}));
  KVCACHE_RETURN_IF_ERROR(Make(group.csr_offsets, {sequences + 1}));
  KVCACHE_RETURN_IF_ERROR(Make(group.csr_pages, {sequences * group.columns}));
  if (!spec.state.empty()) {
    KVCACHE_RETURN_IF_ERROR(Make(group.read_slots, {sequences}));
    KVCACHE_RETURN_IF_ERROR(Make(group.write_slots, {sequences}));
  }
  return Make(group.last_page_rows, {sequences});
}

absl::Status BatchTensors::CheckLimits(const CacheConfig& config) {
  const int64_t sequences = config.max_batch_sequences;
  const int64_t length = config.max_sequence_tokens;
  KVCACHE_RETURN_IF_ERROR(CheckRange("max_batch_sequences", sequences, 1, kMaxBatchSequences));
  KVCACHE_RETURN_IF_ERROR(
      CheckRange("max_batch_tokens", config.max_batch_tokens, 1, kMaxBatchTokens));
  KVCACHE_RETURN_IF_ERROR(CheckRange("max_sequence_tokens", length, 1, PageAllocator::kMaxLength));
  for (const CacheGroup& group : config.groups) {
    if (const int64_t columns = ColumnsOf(group, length); sequences * columns > kMaxTableEntries) {
      return Invalid("max_sequence_tokens: got a page table of ", sequences, " x ", columns,
                     ", needs at most ", kMaxTableEntries, " entries");
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<BatchTensors> BatchTensors::Create(const CacheConfig& config) {
  const int64_t sequences = config.max_batch_sequences;
  BatchTensors made;
  made.device_ = config.device;
  made.max_tokens_ = config.max_batch_tokens;
  made.max_length_ = config.max_sequence_tokens;
  BatchJob& job = made.job_;
  job.max_sequences = static_cast<int32_t>(sequences);
  for (const CacheGroup& spec : config.groups) {
    KVCACHE_RETURN_IF_ERROR(made.AddGroup(spec));
  }
  job.group_count = static_cast<int32_t>(made.groups_.size());
  const TensorView groups(made.groups_.data(), DType::kUint8,
                          {job.group_count * int64_t{sizeof(BatchGroupJob)}});
  KVCACHE_ASSIGN_OR_RETURN(made.tensors_.emplace_back(), Tensor::CopyOf(groups, config.device));
  job.groups = made.tensors_.back().data<BatchGroupJob>();
  for (int32_t** data : {&job.lengths, &job.starts, &job.unsettled}) {
    KVCACHE_RETURN_IF_ERROR(made.Make(*data, {sequences}));
  }
  KVCACHE_RETURN_IF_ERROR(made.Make(job.offsets, {sequences + 1}));
  KVCACHE_RETURN_IF_ERROR(made.Make(job.positions, {made.max_tokens_}));
  KVCACHE_RETURN_IF_ERROR(made.Make(job.tree_mask, {made.max_tokens_}, true));
  made.rows_.resize(kRowsPerPlace * sequences);
  made.seats_.reserve(sequences);
  made.unrecorded_.reserve(PageAllocator::kMaxOpenSteps);
  KVCACHE_ASSIGN_OR_RETURN(made.staging_,
                           Staging::Create(config.device, kTurns, kFirstStagedWords));
  return made;
}

absl::StatusOr<int64_t> BatchTensors::CountTokens(std::span<const Growth> batch) const {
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
  return tokens;
}

void BatchTensors::AssignRows(const StepPlan& plan) {
  seats_.resize(plan.sequences.size());
  bool any_new = false;
  // In locals, or each store to a seat would make the compiler load them again.
  const std::span<const int32_t> row_of = row_of_;
  const std::span<Row> rows = rows_;
  const uint64_t turn = turn_;
  Seat* seat = seats_.data();
  for (const StepPlan::Sequence& sequence : plan.sequences) {
    const int32_t row = sequence.index < std::ssize(row_of) ? row_of[sequence.index] : -1;
    if (row >= 0 && rows[row].owner == sequence.id) {
      rows[row].turn = turn;
      *seat++ = {row, false};
    } else {
      *seat++ = {row, true};
      any_new = true;
    }
  }
  for (size_t i = 0; any_new && i < seats_.size(); ++i) {
    if (!seats_[i].is_new) continue;
    const size_t index = plan.sequences[i].index;
    if (index >= row_of_.size()) row_of_.resize(2 * (index + 1));
    do {
      next_row_ = (next_row_ + 1) % rows_.size();
    } while (rows_[next_row_].turn == turn_);
    rows_[next_row_] = {plan.sequences[i].id, turn_};
    seats_[i].row = row_of_[index] = static_cast<int32_t>(next_row_);
  }
}

int64_t BatchTensors::WordsFor(const StepPlan& plan, const MemoryMap& map) const {
  int64_t words =
      MaskWordsOf(plan) + std::ssize(seats_) * (kSequenceWords + kTableWords * job_.group_count);
  for (size_t index = 0; index < plan.groups.size(); ++index) {
    const StepPlan::Group& group = plan.groups[index];
    words += kClearWords * std::ssize(group.clears) * std::ssize(map.joined[index]) +
             2 * std::ssize(group.copy_to) + std::ssize(group.reads);
    for (size_t i = 0; i < seats_.size(); ++i) {
      const StepPlan::Table& table = group.tables[i];
      words += table.end - (seats_[i].is_new ? table.first : table.changed) +
               groups_[index].PagesBehindWindow(table.first);
    }
  }
  return words;
}

int32_t* BatchTensors::StageClears(const StepPlan& plan, const MemoryMap& map, int32_t* words) {
  auto* next = reinterpret_cast<StagedClear*>(words);
  job_.clears = next;
  for (size_t group = 0; group < plan.groups.size(); ++group) {
    for (const PageId page : plan.groups[group].clears) {
      for (const auto& [layout, pages] : map.joined[group]) {
        *next++ = {static_cast<char*>(pages.data) + page * pages.strides[1], pages.strides[0],
                   static_cast<uint32_t>(pages.shape[0]), static_cast<uint32_t>(pages.shape[2])};
      }
    }
  }
  job_.clear_count = static_cast<int32_t>(next - job_.clears);
  return reinterpret_cast<int32_t*>(next);
}

int32_t* BatchTensors::StageMasks(const StepPlan& plan, int32_t* words) {
  auto* masks = reinterpret_cast<int64_t*>(words);
  job_.staged_masks = plan.tree_mask.empty() ? nullptr : masks;
  std::ranges::copy(plan.tree_mask, masks);
  return words + MaskWordsOf(plan);
}

int32_t* BatchTensors::StageTables(const StepPlan& plan, int32_t* words) {
  const auto count = static_cast<int32_t>(seats_.size());
  auto* sequences = reinterpret_cast<StagedSequence*>(words);
  auto* tables = reinterpret_cast<StagedTable*>(sequences + count);
  auto* next = reinterpret_cast<int32_t*>(tables + count * job_.group_count);
  job_.staged = words;
  job_.sequences = sequences;
  job_.tables = tables;

  int32_t tokens = 0;
  int32_t longest = 0;
  for (const StepPlan::Sequence& sequence : plan.sequences) {
    longest = std::max(longest, sequence.length);
    *sequences++ = {sequence.start, sequence.length, sequence.unsettled, tokens};
    tokens += sequence.length - sequence.start;
  }
  for (int32_t index = 0; index < job_.group_count; ++index) {
    const StepPlan::Group& group = plan.groups[index];
    const BatchGroupJob& own = groups_[index];
    const bool recurrent = own.read_slots != nullptr;
    int32_t pages = 0;
    const bool has_extras = recurrent || own.first_pages > 0;
    int64_t rows = 0;
    auto at = static_cast<int32_t>(next - words);
    const Seat* seat = seats_.data();
    for (const StepPlan::Table& table : group.tables) {
      const int32_t changed = seat->is_new ? table.first : table.changed;
      *tables++ = {table.first, table.end,          changed,   at,
                   pages,       table.written_from, seat->row, AsOffset(rows)};
      rows += table.rows;
      pages += table.end - table.first;
      if (changed < table.end || has_extras) {
        next = std::copy(table.pages + changed, table.pages + table.end, next);
        next = std::copy_n(table.pages, own.PagesBehindWindow(table.first), next);
        if (recurrent) {
          *next++ = std::max(group.reads[seat - seats_.data()], 0);
          rows = 0;  // Snapshots are not rows.
        }
        at = static_cast<int32_t>(next - words);
      }
      ++seat;
    }
    job_.csr_totals[index] = pages;
    job_.row_totals[index] = AsOffset(total_rows_[index] = rows);
  }
  job_.touched = std::max({job_.count, count, 1});
  job_.touched_tokens = std::max(job_.tokens, tokens);
  job_.count = count;
  job_.tokens = tokens;
  longest_ = longest;
  return next;
}

absl::Status BatchTensors::Copy(const StepPlan& plan, const MemoryMap& map, int32_t* words,
                                const Launch& launch) const {
  const auto stage = [&](const std::vector<PageId>& ids) {
    const TensorView staged(words, DType::kInt32, {std::ssize(ids)}, device_);
    words = std::ranges::copy(ids, words).out;
    return staged;
  };
  for (size_t group = 0; group < plan.groups.size(); ++group) {
    if (plan.groups[group].copy_to.empty()) continue;
    const TensorView to = stage(plan.groups[group].copy_to);
    const TensorView from = stage(plan.groups[group].copy_from);
    for (const auto& [layout, pages] : map.joined[group]) {
      KVCACHE_RETURN_IF_ERROR(CopyPages(layout, pages, to, pages, from, launch));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<int32_t*> BatchTensors::TakeStaging(const StepPlan& plan, const MemoryMap& map,
                                                   int64_t spare) {
  // Aborts can use up any number of turns while an older step stays open.
  do {
    ++turn_;
  } while (device_.is_cuda() && std::ranges::count(unrecorded_, &staging_.EndOf(turn_)) > 0);
  absl::StatusOr<int32_t*> words = CatchNoMemory([&] {
    AssignRows(plan);
    return staging_.Begin(turn_, spare + WordsFor(plan, map));
  });
  // The device never sees this plan's changes, so later steps must send whole tables.
  if (!words.ok()) std::ranges::fill(rows_, Row{});
  return words;
}

absl::StatusOr<const Event*> BatchTensors::Begin(const StepPlan& plan, const MemoryMap& map,
                                                 int32_t* words, const Launch& launch) {
  words = StageTables(plan, StageMasks(plan, StageClears(plan, map, words)));
  if (device_.is_cuda()) {
    KVCACHE_RETURN_IF_ERROR(
        cuda::Run(device_, [&] { return LaunchBatchJob(job_, {launch.stream}); }));
  } else {
    RunOnCpu(job_);
  }
  KVCACHE_RETURN_IF_ERROR(Copy(plan, map, words, launch));
  return unrecorded_.emplace_back(&staging_.EndOf(turn_));
}

absl::Status BatchTensors::End(const Event* end, Stream stream) {
  unrecorded_.erase(std::ranges::find(unrecorded_, end));
  return end->Record(stream);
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
              max_length_,
              view(job_.lengths, {sequences}),
              view(job_.offsets, {sequences + 1}),
              view(job_.starts, {sequences}),
              view(job_.unsettled, {sequences}),
              view(job_.positions, {tokens}),
              {},
              view(job_.tree_mask, {tokens})};
  batch.groups.reserve(job_.group_count);
  for (const BatchGroupJob& group : groups_) {
    // An empty one still has an address on the device, for libraries that check it.
    const auto state_slots = [&](const int32_t* slots) {
      return slots != nullptr ? view(slots, {sequences}) : view(group.rows, {0});
    };
    batch.groups.push_back(
        {view(group.slots, {tokens}), view(group.page_table, {sequences, group.columns}),
         view(group.rows, {sequences}), view(group.csr_offsets, {sequences + 1}),
         view(group.csr_pages, {sequences * group.columns}),
         view(group.last_page_rows, {sequences}), state_slots(group.read_slots),
         state_slots(group.write_slots), view(group.row_offsets, {sequences + 1}),
         group.read_slots != nullptr ? 0 : sequences * (max_length_ / group.ratio.divisor())});
  }
  return batch;
}

void BatchTensors::Describe(Batch& batch) const {
  batch.max_length = longest_;
  batch.has_trees = job_.staged_masks != nullptr;
  for (size_t group = 0; group < batch.groups.size(); ++group)
    batch.groups[group].total_rows = total_rows_[group];
}

absl::StatusOr<TensorView> BatchTensors::SameSlotsIn(int to, int from, TensorView slots) const {
  KVCACHE_RETURN_IF_ERROR(CheckShape("slots", slots));
  if (slots.elements() == 0) return slots;
  const uintptr_t start =
      (reinterpret_cast<uintptr_t>(slots.data) - reinterpret_cast<uintptr_t>(groups_[from].slots));
  const auto limit = static_cast<double>(max_tokens_);
  const uintptr_t index = start / sizeof(int64_t);
  auto least = static_cast<double>(index);
  double most = least;
  for (int axis = 0; axis < slots.rank; ++axis) {
    (slots.strides[axis] < 0 ? least : most) +=
        static_cast<double>(slots.shape[axis] - 1) * static_cast<double>(slots.strides[axis]);
  }
  if (slots.dtype != DType::kInt64 || slots.device != device_ || start % sizeof(int64_t) != 0 ||
      least < 0 || most >= limit) {
    return Invalid("slots: got a tensor of your own, but group ", from,
                   " keeps exact rows; needs its slots in a Batch, or a view of them");
  }
  slots.data = groups_[to].slots + index;
  return slots;
}

}  // namespace kvcache::internal
