#pragma once

#include <deque>

#include "tiers/fetch_task.h"
#include "tiers/in_flight.h"

namespace kvcache::internal {

// Puts fetched records in a cache, and holds their staging until the device has read it.
class Importer {
 public:
  // Records in pageable memory pass through `relay`, which has room for two of any kind.
  Importer(Cache& cache, std::shared_ptr<StoreLink> link, std::shared_ptr<RecordPool> relay)
      : cache_(cache), link_(std::move(link)), relay_(std::move(relay)) {}

  static int64_t RelayBytes(const RecordFormat& format, int64_t fetch_bytes);

  // Imports those that lengthen the hit of `keys`, as far as pages allow.
  absl::Status Import(const RecordFormat& format, std::span<const PrefixKey> keys,
                      const Arrivals& arrivals, Stream stream);

  // Frees the staging of copies that have ended.
  absl::Status Tidy();

 private:
  // Some rows that the device can reach.
  struct Part {
    std::shared_ptr<RecordRows> rows;
    int64_t first;
    int64_t count;
  };

  absl::Status ImportBlocks(std::span<const PrefixKey> keys, const Arrived& blocks, Stream stream);
  // At least one of `count` rows from `first`. It waits for the device if the relay is full.
  absl::StatusOr<Part> PinnedPart(const std::shared_ptr<RecordRows>& rows, int64_t first,
                                  int64_t count);
  // The part's rows are those of the entries from `first` on, and the other entries are on the
  // device. Returns how many rows there were pages for.
  absl::StatusOr<int64_t> ImportPart(std::vector<Entry> entries, int64_t first, const Part& part,
                                     Stream stream);

  Cache& cache_;
  std::shared_ptr<StoreLink> link_;
  std::shared_ptr<RecordPool> relay_;
  std::deque<InFlight> copies_;
};

}  // namespace kvcache::internal
