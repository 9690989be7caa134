#include "tiers/importer.h"

#include <algorithm>
#include <cstring>

#include "cache/tier_access.h"
#include "errors.h"

namespace kvcache::internal {

int64_t Importer::RelayBytes(const RecordFormat& format, int64_t fetch_bytes) {
  const int64_t widest =
      std::max(format.RecordBytes(EntryKind::kBlock), format.RecordBytes(EntryKind::kCheckpoint));
  return std::max(std::min<int64_t>(fetch_bytes, 32 << 20), 2 * widest);
}

absl::Status Importer::Import(const RecordFormat& format, std::span<const PrefixKey> keys,
                              const Arrivals& arrivals, Stream stream) {
  // The cache may have changed since the fetch began, and blocks past a gap are of no use.
  Holdings held = Holdings::Of(cache_.allocator(), format, keys);
  for (const int64_t index : arrivals.blocks.indices) {
    if (index < held.count) held.blocks[index] = true;
  }
  KVCACHE_RETURN_IF_ERROR(ImportBlocks(keys.first(held.reach().unbroken), arrivals.blocks, stream));

  const std::vector<int64_t>& checkpoints = arrivals.checkpoints.indices;
  const int64_t reach = Holdings::Of(cache_.allocator(), format, keys).reach().unbroken;
  const auto last = std::ranges::find_if(checkpoints, [&](int64_t i) { return i < reach; });
  if (last == checkpoints.end()) return absl::OkStatus();
  KVCACHE_ASSIGN_OR_RETURN(const Part part,
                           PinnedPart(arrivals.checkpoints.rows, last - checkpoints.begin(), 1));
  KVCACHE_ASSIGN_OR_RETURN(const int64_t imported,
                           ImportPart({{EntryKind::kCheckpoint, keys[*last]}}, 0, part, stream));
  link_->Note(Trouble::kDropped, 1 - imported, "the cache is out of pages");
  return absl::OkStatus();
}

absl::Status Importer::ImportBlocks(std::span<const PrefixKey> keys, const Arrived& blocks,
                                    Stream stream) {
  const std::vector<int64_t>& indices = blocks.indices;
  const int64_t count = std::ranges::lower_bound(indices, std::ssize(keys)) - indices.begin();
  for (int64_t row = 0; row < count;) {
    KVCACHE_ASSIGN_OR_RETURN(const Part part, PinnedPart(blocks.rows, row, count - row));
    const std::span<const int64_t> own = std::span(indices).subspan(row, part.count);
    // The rest of the prefix is named too, or its end would push out its start.
    std::vector<Entry> entries;
    int64_t first = 0;
    for (int64_t block = 0; block < std::ssize(keys); ++block) {
      if (block == own.front()) {
        first = std::ssize(entries);
        for (const int64_t index : own) entries.push_back({EntryKind::kBlock, keys[index]});
      }
      const Entry entry{EntryKind::kBlock, keys[block]};
      if (!std::ranges::binary_search(own, block) &&
          cache_.allocator().Find(entry) == Tier::kDevice) {
        entries.push_back(entry);
      }
    }
    KVCACHE_ASSIGN_OR_RETURN(const int64_t imported,
                             ImportPart(std::move(entries), first, part, stream));
    row += imported;
    if (imported < part.count) {
      link_->Note(Trouble::kDropped, count - row, "the cache is out of pages");
      break;
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Importer::Part> Importer::PinnedPart(const std::shared_ptr<RecordRows>& rows,
                                                    int64_t first, int64_t count) {
  if (rows->is_pinned()) return Part{rows, first, count};
  const int64_t bytes = std::ssize((*rows)[first]);
  // The host fills one half while the device reads the other.
  count = std::min(count, relay_->bytes() / 2 / bytes);
  std::shared_ptr<RecordRows> relayed = relay_->Take(bytes, count, count);
  while (relayed == nullptr) {
    copies_.pop_front();  // It waits.
    relayed = relay_->Take(bytes, count, count);
  }
  std::memcpy((*relayed)[0].data(), (*rows)[first].data(), count * bytes);
  return Part{std::move(relayed), 0, count};
}

absl::StatusOr<int64_t> Importer::ImportPart(std::vector<Entry> entries, int64_t first,
                                             const Part& part, Stream stream) {
  for (int64_t count = part.count; count > 0;) {
    const absl::Status status = TierAccess::ImportPart(
        cache_, entries, first, part.rows->Payloads(part.first, count), stream);
    if (!absl::IsResourceExhausted(status)) {
      KVCACHE_RETURN_IF_ERROR(status);
      KVCACHE_ASSIGN_OR_RETURN(InFlight copy, InFlight::After(cache_.device(), stream, part.rows));
      copies_.push_back(std::move(copy));
      return count;
    }
    // What comes after the cut is of no use now, and may make way.
    count = count * 3 / 4;
    entries.resize(first + count);
  }
  return 0;
}

absl::Status Importer::Tidy() {
  for (; !copies_.empty(); copies_.pop_front()) {
    KVCACHE_ASSIGN_OR_RETURN(const bool done, copies_.front().IsDone());
    if (!done) break;
  }
  return absl::OkStatus();
}

}  // namespace kvcache::internal
