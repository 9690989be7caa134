#pragma once

// The size of each C struct in the release that brought it, which every later one accepts. A new
// struct gets a line. No line ever changes.

#include "kvcache/c_api.h"

namespace kvcache::c_api {

template <class Struct>
inline constexpr size_t kFirstSize = 0;

#define KVCACHE_FIRST_SIZE(Struct, bytes) \
  template <>                             \
  inline constexpr size_t kFirstSize<Struct> = bytes

KVCACHE_FIRST_SIZE(kvcache_allocator_options, 32);
KVCACHE_FIRST_SIZE(kvcache_attention_options, 72);
KVCACHE_FIRST_SIZE(kvcache_attention_pages, 32);
KVCACHE_FIRST_SIZE(kvcache_attention_source, 56);
KVCACHE_FIRST_SIZE(kvcache_batch, 104);
KVCACHE_FIRST_SIZE(kvcache_block_keys, 32);
KVCACHE_FIRST_SIZE(kvcache_budget, 48);
KVCACHE_FIRST_SIZE(kvcache_cache_config, 88);
KVCACHE_FIRST_SIZE(kvcache_cache_group, 64);
KVCACHE_FIRST_SIZE(kvcache_cache_source, 48);
KVCACHE_FIRST_SIZE(kvcache_calibration_tables, 40);
KVCACHE_FIRST_SIZE(kvcache_capacity, 56);
KVCACHE_FIRST_SIZE(kvcache_compress_batch, 32);
KVCACHE_FIRST_SIZE(kvcache_compressor, 24);
KVCACHE_FIRST_SIZE(kvcache_decode_options, 56);
KVCACHE_FIRST_SIZE(kvcache_encode_options, 120);
KVCACHE_FIRST_SIZE(kvcache_engine_layer, 32);
KVCACHE_FIRST_SIZE(kvcache_error_metrics, 48);
KVCACHE_FIRST_SIZE(kvcache_fault_counts, 48);
KVCACHE_FIRST_SIZE(kvcache_fetch_progress, 24);
KVCACHE_FIRST_SIZE(kvcache_gather_options, 16);
KVCACHE_FIRST_SIZE(kvcache_indexer_batch, 32);
KVCACHE_FIRST_SIZE(kvcache_launch, 32);
KVCACHE_FIRST_SIZE(kvcache_layout_spec, 48);
KVCACHE_FIRST_SIZE(kvcache_match, 32);
KVCACHE_FIRST_SIZE(kvcache_model_options, 48);
KVCACHE_FIRST_SIZE(kvcache_offload_pool_options, 64);
KVCACHE_FIRST_SIZE(kvcache_offload_shape, 48);
KVCACHE_FIRST_SIZE(kvcache_paged_rows, 32);
KVCACHE_FIRST_SIZE(kvcache_partial_attention, 24);
KVCACHE_FIRST_SIZE(kvcache_planes, 48);
KVCACHE_FIRST_SIZE(kvcache_pool_spec, 48);
KVCACHE_FIRST_SIZE(kvcache_prefix_event, 96);
KVCACHE_FIRST_SIZE(kvcache_prefix_owner, 32);
KVCACHE_FIRST_SIZE(kvcache_prompt, 80);
KVCACHE_FIRST_SIZE(kvcache_publisher_options, 48);
KVCACHE_FIRST_SIZE(kvcache_quantized, 32);
KVCACHE_FIRST_SIZE(kvcache_queue_options, 24);
KVCACHE_FIRST_SIZE(kvcache_record_header, 88);
KVCACHE_FIRST_SIZE(kvcache_record_origin, 24);
KVCACHE_FIRST_SIZE(kvcache_recurrence, 24);
KVCACHE_FIRST_SIZE(kvcache_row_moves, 48);
KVCACHE_FIRST_SIZE(kvcache_selection, 56);
KVCACHE_FIRST_SIZE(kvcache_sequence_info, 56);
KVCACHE_FIRST_SIZE(kvcache_state_tensor, 24);
KVCACHE_FIRST_SIZE(kvcache_step_plan, 96);
KVCACHE_FIRST_SIZE(kvcache_store_batch, 72);
KVCACHE_FIRST_SIZE(kvcache_store_callbacks, 40);
KVCACHE_FIRST_SIZE(kvcache_store_part, 40);
KVCACHE_FIRST_SIZE(kvcache_store_tier_options, 48);
KVCACHE_FIRST_SIZE(kvcache_tensor_view, 160);
KVCACHE_FIRST_SIZE(kvcache_transfers, 80);
KVCACHE_FIRST_SIZE(kvcache_window, 32);

#undef KVCACHE_FIRST_SIZE

}  // namespace kvcache::c_api
