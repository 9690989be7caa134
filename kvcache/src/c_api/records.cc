#include "c_api/caches.h"

using namespace kvcache;
using namespace kvcache::c_api;

static_assert(KVCACHE_RECORD_HEADER_BYTES == kRecordHeaderBytes);

RecordOrigin c_api::From(const kvcache_record_origin* origin) {
  const kvcache_record_origin given = Read("origin", origin);
  return {TextOrEmpty(given.model), given.rank, given.ranks != 0 ? given.ranks : 1};
}

kvcache_status kvcache_parse_record(const void* bytes, size_t length,
                                    kvcache_record_header* header) {
  return Guard([&] {
    const auto* first = static_cast<const uint8_t*>(bytes);
    const RecordHeader parsed = Check(ParseRecord({&Required("bytes", first), length}));
    kvcache_record_header result{.entry = {static_cast<int32_t>(parsed.entry.kind)},
                                 .rank = parsed.rank,
                                 .ranks = parsed.ranks,
                                 .fingerprint = parsed.fingerprint,
                                 .payload_bytes = parsed.payload_bytes};
    std::ranges::copy(parsed.entry.key.bytes, result.entry.key.bytes);
    std::ranges::copy(parsed.model, result.model);
    Write("header", header, result);
  });
}

kvcache_status kvcache_export_records(kvcache_cache* cache, const kvcache_record_origin* origin,
                                      const kvcache_entry* entries, size_t count,
                                      const kvcache_tensor_view* records, void* stream) {
  return Guard([&] {
    Check(ExportRecords(From(cache), From(origin), From(entries, count), From("records", records),
                        static_cast<Stream>(stream)));
  });
}

kvcache_status kvcache_import_records(kvcache_cache* cache, const kvcache_record_origin* origin,
                                      const kvcache_entry* entries, size_t count,
                                      const kvcache_tensor_view* records, void* stream) {
  return Guard([&] {
    Check(ImportRecords(From(cache), From(origin), From(entries, count), From("records", records),
                        static_cast<Stream>(stream)));
  });
}
