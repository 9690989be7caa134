// Export and import of whole records.

#include "errors.h"
#include "kvcache/cache.h"
#include "kvcache/quant/memory.h"
#include "tiers/record_format.h"

namespace kvcache {
namespace {

using internal::Invalid;
using internal::RecordFormat;

absl::Status CheckRows(const RecordFormat& format, std::span<const Entry> entries,
                       const TensorView& records) {
  int64_t widest = 0;
  for (const Entry& entry : entries) {
    if (!format.Has(entry.kind)) {
      return Invalid("entries: got one of a kind that this model does not have");
    }
    widest = std::max(widest, format.RecordBytes(entry.kind));
  }
  if (records.dtype != DType::kUint8 || records.rank != 2 ||
      records.shape[0] != std::ssize(entries) || records.shape[1] < widest) {
    return Invalid("records: got ", records, ", needs uint8[", entries.size(), ", ", widest,
                   " or more]");
  }
  if (records.device.is_cuda()) return Invalid("records: got ", records.device, ", needs the host");
  if (entries.empty()) return absl::OkStatus();
  if (records.data == nullptr || records.strides[1] != 1 ||
      (entries.size() > 1 && records.strides[0] < records.shape[1])) {
    return Invalid("records: needs contiguous rows that do not overlap");
  }
  return absl::OkStatus();
}

std::span<uint8_t> RowOf(const TensorView& records, size_t row) {
  return {static_cast<uint8_t*>(records.data) + row * records.strides[0],
          static_cast<size_t>(records.shape[1])};
}

}  // namespace

absl::StatusOr<RecordFormat> internal::FormatOf(const Cache& cache, const RecordOrigin& origin) {
  return RecordFormat::Create(
      origin, cache.Fingerprint(),
      {cache.PayloadBytes(EntryKind::kBlock), cache.PayloadBytes(EntryKind::kCheckpoint)});
}

absl::Status ExportRecords(Cache& cache, const RecordOrigin& origin, std::span<const Entry> entries,
                           const TensorView& records, Stream stream) try {
  KVCACHE_ASSIGN_OR_RETURN(const RecordFormat format, internal::FormatOf(cache, origin));
  KVCACHE_RETURN_IF_ERROR(CheckRows(format, entries, records));
  if (entries.empty()) return absl::OkStatus();
  KVCACHE_RETURN_IF_ERROR(cache.Export(entries, internal::PayloadsOf(records), stream));
  KVCACHE_RETURN_IF_ERROR(Synchronize(cache.device(), stream));
  for (size_t i = 0; i < entries.size(); ++i) {
    internal::Seal(format.HeaderOf(entries[i]),
                   RowOf(records, i).first(format.RecordBytes(entries[i].kind)));
  }
  return absl::OkStatus();
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

absl::Status ImportRecords(Cache& cache, const RecordOrigin& origin, std::span<const Entry> entries,
                           const TensorView& records, Stream stream) try {
  KVCACHE_ASSIGN_OR_RETURN(const RecordFormat format, internal::FormatOf(cache, origin));
  KVCACHE_RETURN_IF_ERROR(CheckRows(format, entries, records));
  if (entries.empty()) return absl::OkStatus();
  for (size_t i = 0; i < entries.size(); ++i) {
    if (const absl::Status status = format.Check(entries[i], RowOf(records, i)); !status.ok()) {
      return internal::Error(status.code(), status.message(), ", in row ", i);
    }
  }
  KVCACHE_RETURN_IF_ERROR(cache.Import(entries, internal::PayloadsOf(records), stream));
  return Synchronize(cache.device(), stream);
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

}  // namespace kvcache
