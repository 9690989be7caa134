#include "cache/batch_tensors.h"

#include <algorithm>

#include "errors.h"
#include "rounding.h"

namespace kvcache::internal {
namespace {

constexpr int64_t kMaxBatchSequences = 65536;
constexpr int64_t kMaxBatchTokens = int64_t{1} << 26;
constexpr int64_t kMaxTableEntries = int64_t{1} << 28;

absl::Status CheckLimit(const char* name, int64_t value, int64_t most) {
  if (value >= 1 && value <= most) return absl::OkStatus();
  return Invalid(name, ": got ", value, ", needs 1 to ", most);
}

absl::StatusOr<Tensor> AllPadding(DType dtype, const std::vector<int64_t>& shape, Device device) {
  KVCACHE_ASSIGN_OR_RETURN(const Tensor host, Tensor::Empty(dtype, shape));
  std::fill_n(host.data<int8_t>(), host.view().elements() * SizeOf(dtype), -1);
  return Tensor::CopyOf(host, device);
}

int64_t TokensOf(std::span<const Growth> batch) {
  int64_t tokens = 0;
  for (const Growth& growth : batch) tokens += growth.tokens;
  return tokens;
}

}  // namespace

absl::StatusOr<BatchTensors> BatchTensors::Create(const CacheConfig& config) {
  KVCACHE_RETURN_IF_ERROR(
      CheckLimit("max_batch_sequences", config.max_batch_sequences, kMaxBatchSequences));
  KVCACHE_RETURN_IF_ERROR(CheckLimit("max_batch_tokens", config.max_batch_tokens, kMaxBatchTokens));
  KVCACHE_RETURN_IF_ERROR(
      CheckLimit("max_sequence_tokens", config.max_sequence_tokens, PageAllocator::kMaxLength));
  BatchTensors tensors;
  const int64_t sequences = tensors.max_sequences_ = config.max_batch_sequences;
  const int64_t tokens = tensors.max_tokens_ = config.max_batch_tokens;
  tensors.max_length_ = config.max_sequence_tokens;
  KVCACHE_ASSIGN_OR_RETURN(tensors.lengths_,
                           Tensor::Zeros(DType::kInt32, {sequences}, config.device));

  int64_t staged_bytes = 4 * sequences + Staging::kAlignment;
  for (const CacheGroup& spec : config.groups) {
    Group& group = tensors.groups_.emplace_back();
    group.tokens_per_page = spec.keys.rows_per_page;
    const int64_t columns =
        std::min(CeilDiv(tensors.max_length_, group.tokens_per_page), spec.num_pages);
    const int64_t new_pages = std::min(tokens / group.tokens_per_page + sequences, spec.num_pages);
    if (sequences * columns > kMaxTableEntries) {
      return Invalid("max_sequence_tokens: got a page table of ", sequences, " x ", columns,
                     ", needs at most ", kMaxTableEntries, " entries");
    }
    KVCACHE_ASSIGN_OR_RETURN(group.slots, AllPadding(DType::kInt64, {tokens}, config.device));
    KVCACHE_ASSIGN_OR_RETURN(group.page_table,
                             AllPadding(DType::kInt32, {sequences, columns}, config.device));
    KVCACHE_ASSIGN_OR_RETURN(group.new_pages,
                             AllPadding(DType::kInt32, {new_pages}, config.device));
    staged_bytes += 8 * tokens + 4 * (sequences * columns + new_pages) + 3 * Staging::kAlignment;
  }
  KVCACHE_ASSIGN_OR_RETURN(tensors.staging_, Staging::Create(config.device, staged_bytes));
  return tensors;
}

absl::Status BatchTensors::Prepare(std::span<const Growth> batch, const PageAllocator& allocator,
                                   Stream stream) {
  if (std::ssize(batch) > max_sequences_) {
    return Invalid("batch: got ", batch.size(), " sequences, but max_batch_sequences is ",
                   max_sequences_);
  }
  for (const Growth& growth : batch) {
    KVCACHE_ASSIGN_OR_RETURN(const int64_t length, allocator.Length(growth.sequence));
    if (growth.tokens < 0) return Invalid("tokens: got ", growth.tokens, ", needs 0 or more");
    if (growth.tokens > max_length_ - length) {
      return Invalid("tokens: got ", growth.tokens, " more for a sequence of ", length,
                     ", but max_sequence_tokens is ", max_length_);
    }
  }
  if (const int64_t tokens = TokensOf(batch); tokens > max_tokens_) {
    return Invalid("batch: got ", tokens, " tokens, but max_batch_tokens is ", max_tokens_);
  }
  return staging_.Begin(stream);
}

absl::StatusOr<Batch> BatchTensors::Upload(std::span<const Growth> batch,
                                           const PageAllocator& allocator) {
  // The upload covers the last batch too, to turn what is left of it back into padding.
  const int64_t tokens = TokensOf(batch);
  used_sequences_ = std::max<int64_t>(used_sequences_, std::ssize(batch));
  used_tokens_ = std::max(used_tokens_, tokens);
  absl::Status status = UploadAll(batch, allocator);
  status.Update(staging_.End());
  KVCACHE_RETURN_IF_ERROR(status);
  used_sequences_ = std::ssize(batch);
  used_tokens_ = tokens;
  return View(used_sequences_, used_tokens_);
}

absl::Status BatchTensors::UploadAll(std::span<const Growth> batch,
                                     const PageAllocator& allocator) {
  const std::span<int32_t> lengths = staging_.Take<int32_t>(used_sequences_);
  std::ranges::fill(lengths, 0);
  for (size_t i = 0; i < batch.size(); ++i) {
    KVCACHE_ASSIGN_OR_RETURN(const int64_t length, allocator.Length(batch[i].sequence));
    lengths[i] = static_cast<int32_t>(length);
  }
  for (int group = 0; group < std::ssize(groups_); ++group) {
    KVCACHE_RETURN_IF_ERROR(UploadGroup(group, batch, lengths, allocator));
  }
  return staging_.Upload(lengths_.view().Slice(0, 0, used_sequences_), lengths.data());
}

absl::Status BatchTensors::UploadGroup(int index, std::span<const Growth> batch,
                                       std::span<const int32_t> lengths,
                                       const PageAllocator& allocator) {
  Group& group = groups_[index];
  const int64_t page_size = group.tokens_per_page;
  const int64_t longest = CeilDiv(lengths.empty() ? 0 : std::ranges::max(lengths), page_size);
  const int64_t columns = group.used_columns = std::max(group.used_columns, longest);
  const std::span<int64_t> slots = staging_.Take<int64_t>(used_tokens_);
  const std::span<PageId> table = staging_.Take<PageId>(used_sequences_ * columns);
  const std::span<PageId> new_pages = staging_.Take<PageId>(group.new_pages.view().elements());
  std::ranges::fill(table, -1);

  auto slot = slots.begin();
  group.new_page_count = 0;
  for (size_t i = 0; i < batch.size(); ++i) {
    KVCACHE_ASSIGN_OR_RETURN(const auto pages, allocator.PageTable(batch[i].sequence, index));
    std::ranges::copy(pages, table.subspan(i * columns).begin());
    for (int64_t position = lengths[i] - batch[i].tokens; position < lengths[i];) {
      const PageId page = pages[position / page_size];
      int64_t row = position % page_size;
      if (row == 0) new_pages[group.new_page_count++] = page;
      for (; row < page_size && position < lengths[i]; ++row, ++position) {
        *slot++ = page * page_size + row;
      }
    }
  }
  std::fill(slot, slots.end(), -1);

  KVCACHE_RETURN_IF_ERROR(
      staging_.Upload(group.slots.view().Slice(0, 0, used_tokens_), slots.data()));
  KVCACHE_RETURN_IF_ERROR(staging_.Upload(NewPages(index), new_pages.data()));
  KVCACHE_RETURN_IF_ERROR(staging_.Upload(
      group.page_table.view().Slice(0, 0, used_sequences_).Slice(1, 0, columns), table.data()));
  group.used_columns = longest;
  return absl::OkStatus();
}

TensorView BatchTensors::NewPages(size_t group) const {
  return groups_[group].new_pages.view().Slice(0, 0, groups_[group].new_page_count);
}

absl::StatusOr<Batch> BatchTensors::View(int64_t sequences, int64_t tokens) const {
  if (sequences < 0 || sequences > max_sequences_) {
    return Invalid("sequences: got ", sequences, ", but max_batch_sequences is ", max_sequences_);
  }
  if (tokens < 0 || tokens > max_tokens_) {
    return Invalid("tokens: got ", tokens, ", but max_batch_tokens is ", max_tokens_);
  }
  Batch batch{lengths_.view().Slice(0, 0, sequences), {}};
  for (const Group& group : groups_) {
    batch.groups.push_back(
        {group.slots.view().Slice(0, 0, tokens), group.page_table.view().Slice(0, 0, sequences)});
  }
  return batch;
}

}  // namespace kvcache::internal
