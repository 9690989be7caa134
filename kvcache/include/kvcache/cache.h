#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "kvcache/allocator/page_allocator.h"
#include "kvcache/log.h"
#include "kvcache/paged.h"
#include "kvcache/quant/fault_record.h"

namespace kvcache {

// Layers that share a layout and a page table. A page id names one page in each of them.
struct CacheGroup {
  LayoutSpec keys;
  std::optional<LayoutSpec> values{};  // None for a layer with one row a token, as in MLA.
  int layers = 1;
  int64_t num_pages = 0;
};

struct CacheConfig {
  std::vector<CacheGroup> groups;
  Device device{};
  // The caller's memory for the pages: contiguous uint8 on `device`, of at least BytesNeeded and
  // aligned to 16. It must outlive the cache. With none, the cache allocates its own.
  std::optional<TensorView> memory{};
  // These size the batch tensors.
  int64_t max_batch_sequences = 256;
  int64_t max_batch_tokens = 65536;
  int64_t max_sequence_tokens = 131072;
  LogCallback log{};
};

enum class Part : uint8_t { kKeys, kValues };

// One layer's keys or values.
struct Site {
  int layer = 0;
  Part part = Part::kKeys;
  int group = 0;
};

// What kernels need for a step, on the cache's device. The tensors belong to the cache. They keep
// their addresses for its life, and the next Reserve overwrites them in stream order.
struct Batch {
  struct Group {
    TensorView slots;       // int64 [tokens]: the new tokens, sequence by sequence.
    TensorView page_table;  // int32 [sequences, pages], padded with -1.
  };

  TensorView lengths;  // int32 [sequences], new tokens included.
  std::vector<Group> groups;

  const TensorView& slots(int group = 0) const { return groups[group].slots; }
  const TensorView& page_table(int group = 0) const { return groups[group].page_table; }
};

// Owns many layers of pages, and the page tables of the sequences in them.
//
// One thread at a time may call the non-const methods; the const ones that launch kernels may run
// on any. Stream order is what keeps a recycled page from a kernel that still uses it: give Reserve
// a stream that comes after all work on the sequences released so far, and on the last batch.
class KVCACHE_API Cache {
 public:
  static absl::StatusOr<Cache> Create(const CacheConfig& config);

  // For the pages alone: exactly layers x num_pages x page_bytes, summed over parts and groups.
  static absl::StatusOr<int64_t> BytesNeeded(std::span<const CacheGroup> groups);

  Cache(Cache&&) noexcept;
  Cache& operator=(Cache&&) noexcept;
  ~Cache();

  absl::StatusOr<SequenceId> AddSequence();

  // Lengthens every sequence of the batch, or none: kResourceExhausted means out of pages. A growth
  // of 0 only puts its sequence in the page table. It enqueues the batch's upload, and the clearing
  // of the new pages. It plans on the host, so call it outside graph capture. It waits for the
  // device only if that is several batches behind.
  absl::StatusOr<Batch> Reserve(std::span<const Growth> batch, Stream stream = nullptr);
  absl::StatusOr<Batch> Reserve(std::initializer_list<Growth> batch, Stream stream = nullptr) {
    return Reserve(std::span(batch.begin(), batch.size()), stream);
  }

  absl::Status Release(SequenceId sequence);

  // The batch tensors at a size of your choice, to capture in a graph. Whatever lies past the
  // latest batch is padding.
  absl::StatusOr<Batch> PaddedBatch(int64_t sequences, int64_t tokens) const;

  // The functions of paged.h on a layer's pages. Faults go to faults() unless `launch` has a
  // record.
  absl::Status Store(Site site, const TensorView& slots, const TensorView& rows,
                     const Launch& launch = {}, const EncodeOptions& options = {}) const;
  absl::Status StoreKv(Site site, const TensorView& slots, const TensorView& keys,
                       const TensorView& values, const Launch& launch = {},
                       const EncodeOptions& key_options = {},
                       const EncodeOptions& value_options = {}) const;
  absl::Status Gather(Site site, const Selection& selection, const Planes& out,
                      const Launch& launch = {}) const;
  absl::Status Dequantize(Site site, const Selection& selection, const TensorView& out,
                          const Launch& launch = {}, const DecodeOptions& options = {}) const;

  // Both stay valid for the cache's life.
  struct Layer {
    const PageLayout* layout;
    TensorView pages;  // uint8 [num_pages, page_bytes]
  };
  absl::StatusOr<Layer> LayerAt(Site site) const;

  // Lengths, page tables on the host, and free pages.
  const PageAllocator& allocator() const;
  FaultRecord& faults() const;
  Device device() const;

 private:
  struct State;
  explicit Cache(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace kvcache
