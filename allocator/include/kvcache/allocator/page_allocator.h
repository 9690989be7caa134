#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "kvcache/allocator/page_pool.h"

namespace kvcache {

// Names a sequence of the allocator that made it. It is never valid again after Release, and the
// zero value never is.
enum class SequenceId : uint64_t {};

struct PoolSpec {
  int64_t num_pages = 0;
  int64_t tokens_per_page = 64;
};

struct Growth {
  SequenceId sequence{};
  int64_t tokens = 0;
};

// Gives each sequence a page table in each of its groups, which have a pool each. It knows page
// ids and never bytes. One thread at a time may change it, and a failed call changes nothing.
class __attribute__((visibility("default"))) PageAllocator {
 public:
  // Lengths reach kernels as int32.
  static constexpr int64_t kMaxLength = (int64_t{1} << 31) - 1;

  static absl::StatusOr<PageAllocator> Create(std::span<const PoolSpec> groups);

  PageAllocator(PageAllocator&&) = default;
  PageAllocator& operator=(PageAllocator&&) = default;
  PageAllocator(const PageAllocator&) = delete;
  PageAllocator& operator=(const PageAllocator&) = delete;
  ~PageAllocator() = default;

  // An empty sequence, with no pages.
  absl::StatusOr<SequenceId> AddSequence();

  // Lengthens every sequence of the batch, or none: kResourceExhausted means out of pages.
  absl::Status Reserve(std::span<const Growth> batch);

  // Shortens a sequence, and frees the pages that it no longer reaches.
  absl::Status Truncate(SequenceId sequence, int64_t length);

  absl::Status Release(SequenceId sequence);

  absl::StatusOr<int64_t> Length(SequenceId sequence) const;

  // Valid until the allocator next changes.
  absl::StatusOr<std::span<const PageId>> PageTable(SequenceId sequence, int group = 0) const;

  absl::StatusOr<int64_t> FreePages(int group = 0) const;

 private:
  struct Group {
    PagePool pool;
    int64_t tokens_per_page;

    size_t PagesFor(int64_t length) const {
      return (length + tokens_per_page - 1) / tokens_per_page;
    }
  };

  struct Sequence {
    uint32_t generation = 0;  // Odd while it is live.
    uint64_t last_batch = 0;  // Finds a sequence that one batch names twice.
    int64_t length = 0;
    std::vector<std::vector<PageId>> tables{};
  };

  PageAllocator() = default;

  absl::StatusOr<uint32_t> IndexOf(SequenceId sequence) const;
  absl::Status CheckGroup(int group) const;
  absl::Status CheckBatch(std::span<const Growth> batch);
  void Resize(Sequence& sequence, int64_t length);

  std::vector<Group> groups_;
  std::vector<Sequence> sequences_;
  std::vector<uint32_t> released_;
  uint64_t batches_ = 0;
};

}  // namespace kvcache
