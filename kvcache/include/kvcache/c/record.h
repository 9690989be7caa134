#ifndef KVCACHE_C_RECORD_H_
#define KVCACHE_C_RECORD_H_

/**
 * @file
 * Records: blocks and checkpoints of the prefix cache in a form that can leave the process. A
 * record is a header with a checksum, and then the entry's pages, still quantized. These calls are
 * for a transport of your own. A `kvcache_store_tier` moves records by itself.
 */

#include "kvcache/c/cache.h"

/* NOLINTBEGIN(modernize-*, performance-enum-size) */
KVCACHE_C_BEGIN

/** The size of a record's header. */
enum {
  KVCACHE_RECORD_HEADER_BYTES = 96 /**< The bytes of a record before its payload. */
};

/**
 * Which model and rank computed a record. A record is accepted only under the origin that wrote it.
 * The adapter and the tenant's salt are not here, because each prefix key covers them.
 */
typedef struct {
  size_t size; /**< The `sizeof` of this struct. */
  /**
   * A name, not null or empty, for the weights and all else that changes a page but is not in its
   * layout: global scales, rotations and RoPE settings.
   */
  const char* model;
  /** This process's tensor-parallel rank, from 0. */
  int32_t rank;
  /** How many ranks each hold a part of a token's rows. 0 for 1. */
  int32_t ranks;
} kvcache_record_origin;

/**
 * A record's header, as `kvcache_parse_record` decodes it. The stored bytes are laid out
 * differently.
 */
typedef struct {
  size_t size;           /**< The `sizeof` of this struct. */
  kvcache_entry entry;   /**< The block or checkpoint that the record holds. */
  uint32_t rank;         /**< The `rank` of its origin. */
  uint32_t ranks;        /**< The `ranks` of its origin. */
  uint64_t fingerprint;  /**< The `kvcache_cache_fingerprint` of its cache. */
  uint8_t model[16];     /**< The XXH3-128 hash of its origin's `model`. */
  int64_t payload_bytes; /**< The bytes that follow the header. */
} kvcache_record_header;

/**
 * Checks the record at the start of `bytes`, which is `length` bytes of host memory, and fills
 * `header`. Gives `KVCACHE_INVALID_ARGUMENT` if the record is cut short, is of another version, or
 * fails its checksum. The checksum finds accidents, and not forgery.
 */
kvcache_status kvcache_parse_record(const void* bytes, size_t length,
                                    kvcache_record_header* header);

/**
 * Writes the record of each of `count` cached entries to the start of a row of `records`. It waits
 * for `stream`, because the host computes the checksums.
 *
 * `records` is host memory, pinned if the cache is on a GPU: uint8 of `[count, width]`, with a
 * pointer and a row stride that are multiples of 16. `width` is at least
 * `KVCACHE_RECORD_HEADER_BYTES` plus each entry's `kvcache_cache_payload_bytes`.
 *
 * Gives `KVCACHE_NOT_FOUND` unless all the entries are on the device, and `KVCACHE_UNSUPPORTED` if
 * `stream` is capturing a graph.
 */
kvcache_status kvcache_export_records(kvcache_cache* cache, const kvcache_record_origin* origin,
                                      const kvcache_entry* entries, size_t count,
                                      const kvcache_tensor_view* records, void* stream);

/**
 * Checks the record in each row of `records`, and adds to the prefix cache those of the `count`
 * entries that the device lacks. `records` is as for `kvcache_export_records`. List a prefix's
 * entries from first to last. The call waits for `stream`.
 *
 * It imports all or none. Gives `KVCACHE_INVALID_ARGUMENT` unless each record is whole, and is that
 * entry of this origin and this cache's fingerprint. Gives `KVCACHE_OUT_OF_PAGES` unless all fit,
 * and `KVCACHE_UNSUPPORTED` if `stream` is capturing a graph.
 */
kvcache_status kvcache_import_records(kvcache_cache* cache, const kvcache_record_origin* origin,
                                      const kvcache_entry* entries, size_t count,
                                      const kvcache_tensor_view* records, void* stream);

KVCACHE_C_END
/* NOLINTEND(modernize-*, performance-enum-size) */

#endif /* KVCACHE_C_RECORD_H_ */
