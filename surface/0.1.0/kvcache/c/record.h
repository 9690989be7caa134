#ifndef KVCACHE_C_RECORD_H_
#define KVCACHE_C_RECORD_H_

/* A block or a checkpoint in a form that can leave the process. */

#include "kvcache/c/cache.h"

/* NOLINTBEGIN(modernize-*, performance-enum-size) */
KVCACHE_C_BEGIN

enum { KVCACHE_RECORD_HEADER_BYTES = 96 };

typedef struct {
  size_t size;
  const char* model;
  int32_t rank;
  int32_t ranks; /* 0 for 1. */
} kvcache_record_origin;

typedef struct {
  size_t size;
  kvcache_entry entry;
  uint32_t rank;
  uint32_t ranks;
  uint64_t fingerprint;
  uint8_t model[16];
  int64_t payload_bytes;
} kvcache_record_header;

kvcache_status kvcache_parse_record(const void* bytes, size_t length,
                                    kvcache_record_header* header);
kvcache_status kvcache_export_records(kvcache_cache* cache, const kvcache_record_origin* origin,
                                      const kvcache_entry* entries, size_t count,
                                      const kvcache_tensor_view* records, void* stream);
kvcache_status kvcache_import_records(kvcache_cache* cache, const kvcache_record_origin* origin,
                                      const kvcache_entry* entries, size_t count,
                                      const kvcache_tensor_view* records, void* stream);

KVCACHE_C_END
/* NOLINTEND(modernize-*, performance-enum-size) */

#endif /* KVCACHE_C_RECORD_H_ */
