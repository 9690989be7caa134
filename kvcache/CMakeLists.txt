kvcache_add_module(kvcache_paged
  SOURCES
    src/byte_size.cc
    src/cache/batch_tensors.cc
    src/cache/branch_mover.cc
    src/cache/cache.cc
    src/cache/codings.cc
    src/cache/exact_rows.cc
    src/cache/layers.cc
    src/cache/memory_map.cc
    src/cache/mover.cc
    src/cache/pool_need.cc
    src/cache/staging.cc
    src/cache/state_page.cc
    src/cache/steps.cc
    src/cache/tier_access.cc
    src/capacity.cc
    src/compress/compress.cc
    src/compress/cpu.cc
    src/layout.cc
    src/logger.cc
    src/model/config.cc
    src/model/config/entries.cc
    src/model/config/families.cc
    src/model/config/layer_kinds.cc
    src/model/config/mixers.cc
    src/model/config/patterns.cc
    src/model/config/rows.cc
    src/model/config/settings.cc
    src/model/config/sharing.cc
    src/model/config/unread_keys.cc
    src/model/model.cc
    src/model/presets.cc
    src/paged/pages.cc
    src/paged/rows.cc
    src/paged/select.cc
    src/paged/whole_pages.cc
  CUDA_SOURCES
    src/cache/batch_job.cu
    src/cache/branch_job.cu
    src/compress/compress.cu
    src/paged/duplicates.cu
    src/paged/move.cu
    src/paged/whole_pages.cu)
kvcache_add_row_kernels(kvcache_paged paged/locators.h SlotLocator SelectionLocator)
target_link_libraries(kvcache_paged
  PUBLIC kvcache_quant kvcache_allocator PRIVATE kvcache_rows kvcache_json kvcache_spdlog)
if(KVCACHE_HAS_CUDA)  # For NVTX, which is only headers.
  target_include_directories(kvcache_paged SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
endif()

kvcache_add_module(kvcache_attention
  SOURCES
    src/attention/attention.cc
    src/attention/checks.cc
    src/attention/cpu.cc
    src/attention/gpu.cc
    src/attention/indexer/cpu.cc
    src/attention/indexer/indexer.cc
    src/attention/workers.cc
  CUDA_SOURCES
    src/attention/finish.cu
    src/attention/general.cu
    src/attention/indexer/general_scores.cu
    src/attention/indexer/top_k.cu
    src/attention/indexer/tuned_scores.cu
    src/attention/latent/attend.cu
    src/attention/latent/finish.cu
    src/attention/merge.cu
    src/attention/prepare.cu)
kvcache_add_attention_kernels(kvcache_attention)
target_link_libraries(kvcache_attention PRIVATE kvcache_paged kvcache_rows kvcache_eigen)

kvcache_add_module(kvcache_offload
  SOURCES
    src/offload/block_task.cc
    src/offload/bulk_copies.cc
    src/offload/offload_pool.cc
    src/offload/plan.cc
    src/offload/transfer_cpu.cc
  CUDA_SOURCES src/offload/transfer.cu)
target_link_libraries(kvcache_offload PRIVATE kvcache_paged kvcache_rows)

# What the readers of people's files share. The library and the command each link their own copy.
kvcache_add_module(kvcache_json SOURCES src/model/file_kind.cc src/model/json.cc)
target_include_directories(kvcache_json PUBLIC src)
target_link_libraries(kvcache_json PUBLIC kvcache_errors kvcache_rapidjson)

kvcache_add_module(kvcache_arrays
  SOURCES src/arrays/file.cc src/arrays/safetensors.cc src/arrays/stored_array.cc)
target_link_libraries(kvcache_arrays PUBLIC kvcache_json PRIVATE kvcache_quant)

kvcache_add_module(kvcache_calibration SOURCES src/calibration/calibration.cc src/calibration/tables.cc)
target_link_libraries(kvcache_calibration PRIVATE kvcache_arrays kvcache_paged)

# libzmq is loaded when a publisher is made, so nothing else needs it.
kvcache_add_module(kvcache_events
  SOURCES src/events/publisher.cc src/events/vllm_format.cc src/events/zmq_socket.cc)
target_link_libraries(kvcache_events PRIVATE kvcache_paged kvcache_msgpack ${CMAKE_DL_LIBS})

kvcache_add_module(kvcache_c_api
  SOURCES
    src/c_api/allocators.cc
    src/c_api/attention.cc
    src/c_api/caches.cc
    src/c_api/calibrations.cc
    src/c_api/convert.cc
    src/c_api/events.cc
    src/c_api/fault_records.cc
    src/c_api/indexer.cc
    src/c_api/layouts.cc
    src/c_api/library.cc
    src/c_api/metrics.cc
    src/c_api/models.cc
    src/c_api/offload.cc
    src/c_api/operations.cc
    src/c_api/record_stores.cc
    src/c_api/records.cc
    src/c_api/steps.cc
    src/c_api/store_tiers.cc)
target_link_libraries(kvcache_c_api PRIVATE kvcache_paged)
target_compile_definitions(kvcache_c_api PRIVATE KVCACHE_VERSION="${PROJECT_VERSION}")

add_library(kvcache SHARED)
add_library(kvcache::kvcache ALIAS kvcache)
kvcache_configure(kvcache)
target_link_libraries(kvcache
  PUBLIC absl::status absl::statusor
  PRIVATE kvcache_errors kvcache_base kvcache_quant kvcache_allocator kvcache_json kvcache_paged
          kvcache_attention kvcache_offload kvcache_arrays kvcache_calibration kvcache_events
          kvcache_c_api)
target_compile_features(kvcache INTERFACE cxx_std_20)
foreach(module base quant allocator kvcache)
  target_include_directories(kvcache INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/${module}/include>)
endforeach()
configure_file(exports.map.in exports.map @ONLY)
target_link_options(kvcache PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_BINARY_DIR}/exports.map LINKER:--as-needed
  LINKER:-Bsymbolic-functions)  # Its calls to itself skip the PLT, and never reach another copy.
set_target_properties(kvcache PROPERTIES
  LINKER_LANGUAGE CXX LINK_DEPENDS ${CMAKE_CURRENT_BINARY_DIR}/exports.map)
# A wheel cannot hold the symbolic links of a versioned library.
if(NOT KVCACHE_BUILD_PYTHON)
  # The C ABI only grows, so every release has the same SONAME.
  set_target_properties(kvcache PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)
endif()

add_subdirectory(src/tiers)
