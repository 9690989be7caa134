#include "kvcache/allocator/page_allocator.h"

#include <bit>
#include <new>

#include "absl/strings/str_cat.h"

namespace kvcache {
namespace {

template <class... Pieces>
absl::Status Invalid(const Pieces&... pieces) {
  return absl::InvalidArgumentError(absl::StrCat(pieces...));
}

absl::Status OutOfHostMemory() { return absl::UnavailableError("out of host memory"); }

// An id is the sequence's generation above its index.
uint32_t IndexPart(SequenceId id) { return static_cast<uint32_t>(id); }
uint32_t GenerationPart(SequenceId id) {
  return static_cast<uint32_t>(static_cast<uint64_t>(id) >> 32);
}

}  // namespace

absl::StatusOr<PageAllocator> PageAllocator::Create(std::span<const PoolSpec> groups) try {
  if (groups.empty()) return Invalid("groups: got none, needs at least one");
  PageAllocator allocator;
  for (const PoolSpec& spec : groups) {
    if (spec.num_pages < 1 || spec.num_pages > kMaxLength) {
      return Invalid("num_pages: got ", spec.num_pages, ", needs 1 to ", kMaxLength);
    }
    if (spec.tokens_per_page < 1 || spec.tokens_per_page > kMaxLength) {
      return Invalid("tokens_per_page: got ", spec.tokens_per_page, ", needs 1 to ", kMaxLength);
    }
    allocator.groups_.push_back(
        {PagePool(static_cast<int32_t>(spec.num_pages)), spec.tokens_per_page});
  }
  return allocator;
} catch (const std::bad_alloc&) {
  return OutOfHostMemory();
}

absl::StatusOr<SequenceId> PageAllocator::AddSequence() try {
  if (released_.empty()) {
    // Room for every index now, so that Release never allocates.
    released_.reserve(std::bit_ceil(sequences_.size() + 1));
    sequences_.push_back({.tables = std::vector<std::vector<PageId>>(groups_.size())});
    released_.push_back(static_cast<uint32_t>(sequences_.size() - 1));
  }
  const uint32_t index = released_.back();
  released_.pop_back();
  return SequenceId{(uint64_t{++sequences_[index].generation} << 32) | index};
} catch (const std::bad_alloc&) {
  return OutOfHostMemory();
}

absl::Status PageAllocator::Reserve(std::span<const Growth> batch) try {
  if (absl::Status status = CheckBatch(batch); !status.ok()) return status;
  for (size_t group = 0; group < groups_.size(); ++group) {
    const int32_t free_pages = groups_[group].pool.free_pages();
    int64_t needed = 0;
    for (const Growth& growth : batch) {
      Sequence& sequence = sequences_[IndexPart(growth.sequence)];
      std::vector<PageId>& table = sequence.tables[group];
      const size_t pages = groups_[group].PagesFor(sequence.length + growth.tokens);
      needed += static_cast<int64_t>(pages - table.size());
      // Tables get their room first, so that the loop below cannot fail halfway.
      if (needed <= free_pages) table.reserve(std::bit_ceil(pages));
    }
    if (needed > free_pages) {
      return absl::ResourceExhaustedError(absl::StrCat("out of pages: the batch needs ", needed,
                                                       " in group ", group, ", and ", free_pages,
                                                       " are free"));
    }
  }
  for (const Growth& growth : batch) {
    Sequence& sequence = sequences_[IndexPart(growth.sequence)];
    Resize(sequence, sequence.length + growth.tokens);
  }
  return absl::OkStatus();
} catch (const std::bad_alloc&) {
  return OutOfHostMemory();
}

absl::Status PageAllocator::Truncate(SequenceId sequence, int64_t length) {
  const absl::StatusOr<uint32_t> index = IndexOf(sequence);
  if (!index.ok()) return index.status();
  Sequence& found = sequences_[*index];
  if (length < 0 || length > found.length) {
    return Invalid("length: got ", length, ", needs 0 to the sequence's ", found.length);
  }
  Resize(found, length);
  return absl::OkStatus();
}

absl::Status PageAllocator::Release(SequenceId sequence) {
  if (absl::Status status = Truncate(sequence, 0); !status.ok()) return status;
  Sequence& found = sequences_[IndexPart(sequence)];
  for (std::vector<PageId>& table : found.tables) table = std::vector<PageId>();
  // An index whose generations have run out is retired, or an old id would come back to life.
  if (++found.generation != 0) released_.push_back(IndexPart(sequence));
  return absl::OkStatus();
}

absl::StatusOr<int64_t> PageAllocator::Length(SequenceId sequence) const {
  const absl::StatusOr<uint32_t> index = IndexOf(sequence);
  if (!index.ok()) return index.status();
  return sequences_[*index].length;
}

absl::StatusOr<std::span<const PageId>> PageAllocator::PageTable(SequenceId sequence,
                                                                 int group) const {
  const absl::StatusOr<uint32_t> index = IndexOf(sequence);
  if (!index.ok()) return index.status();
  if (absl::Status status = CheckGroup(group); !status.ok()) return status;
  return std::span<const PageId>(sequences_[*index].tables[group]);
}

absl::StatusOr<int64_t> PageAllocator::FreePages(int group) const {
  if (absl::Status status = CheckGroup(group); !status.ok()) return status;
  return groups_[group].pool.free_pages();
}

absl::StatusOr<uint32_t> PageAllocator::IndexOf(SequenceId sequence) const {
  const uint32_t index = IndexPart(sequence);
  const uint32_t generation = GenerationPart(sequence);
  if (index < sequences_.size() && generation % 2 == 1 &&
      sequences_[index].generation == generation) {
    return index;
  }
  return Invalid("sequence: got ", static_cast<uint64_t>(sequence),
                 ", which was released or never added; needs a live one");
}

absl::Status PageAllocator::CheckGroup(int group) const {
  if (static_cast<size_t>(group) < groups_.size()) return absl::OkStatus();
  return Invalid("group: got ", group, ", needs one under ", groups_.size());
}

absl::Status PageAllocator::CheckBatch(std::span<const Growth> batch) {
  ++batches_;
  for (const Growth& growth : batch) {
    const absl::StatusOr<uint32_t> index = IndexOf(growth.sequence);
    if (!index.ok()) return index.status();
    Sequence& sequence = sequences_[*index];
    if (sequence.last_batch == batches_) {
      return Invalid("batch: got sequence ", static_cast<uint64_t>(growth.sequence),
                     " twice, needs each once");
    }
    sequence.last_batch = batches_;
    if (growth.tokens < 0 || growth.tokens > kMaxLength - sequence.length) {
      return Invalid("tokens: got ", growth.tokens, ", needs 0 to ", kMaxLength - sequence.length);
    }
  }
  return absl::OkStatus();
}

// Pages go back last first, so that undoing a reservation restores the order of the pool.
void PageAllocator::Resize(Sequence& sequence, int64_t length) {
  for (size_t group = 0; group < groups_.size(); ++group) {
    std::vector<PageId>& table = sequence.tables[group];
    PagePool& pool = groups_[group].pool;
    const size_t pages = groups_[group].PagesFor(length);
    while (table.size() < pages) table.push_back(pool.Allocate());
    for (; table.size() > pages; table.pop_back()) pool.Free(table.back());
  }
  sequence.length = length;
}

}  // namespace kvcache
