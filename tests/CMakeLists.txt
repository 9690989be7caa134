if(catch2_SOURCE_DIR)
  list(APPEND CMAKE_MODULE_PATH ${catch2_SOURCE_DIR}/extras)
endif()
include(Catch)

# Optimising the tests' own code costs more time than it saves.
function(kvcache_configure_test target)
  kvcache_configure(${target})
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(${target} PRIVATE Catch2::Catch2WithMain)
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Og>)
  set_target_properties(${target} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
endfunction()

function(kvcache_add_tests target)
  add_executable(${target} ${ARGN})
  kvcache_configure_test(${target})
  catch_discover_tests(${target} PROPERTIES SKIP_RETURN_CODE 4)
endfunction()

# It links the allocator alone, which shows that the allocator needs nothing else.
kvcache_add_tests(allocator_tests
  allocator/checkpoint_test.cc
  allocator/eviction_test.cc
  allocator/invalidate_test.cc
  allocator/lazy_device.cc
  allocator/offload_index_test.cc
  allocator/page_allocator_test.cc
  allocator/prefix_test.cc
  allocator/program_test.cc
  allocator/recurrent_test.cc
  allocator/reports_test.cc
  allocator/retention_test.cc
  allocator/scheduling_test.cc
  allocator/take_over_test.cc
  support/failing_new.cc)
target_link_libraries(allocator_tests PRIVATE kvcache_allocator kvcache_errors)

add_library(test_support STATIC
  support/attention_model.cc
  support/compressor_model.cc
  support/model_pages.cc
  support/reference.cc
  support/streams.cc
  support/support.cc
  tiers/support.cc)
kvcache_configure_test(test_support)
target_link_libraries(test_support PUBLIC kvcache_readers)
target_compile_definitions(test_support
  PUBLIC KVCACHE_SOURCE_DIR="${PROJECT_SOURCE_DIR}" PRIVATE KVCACHE_SHARED_DIR="${PROJECT_SOURCE_DIR}/../shared")

add_library(tier_cases OBJECT
  tiers/c_stores_test.cc
  tiers/invalidate_test.cc
  tiers/offload_store_test.cc
  tiers/record_store_test.cc
  tiers/record_test.cc
  tiers/store_faults_test.cc
  tiers/store_tier_test.cc
  tiers/work_queue_test.cc)
kvcache_configure_test(tier_cases)
target_link_libraries(tier_cases PUBLIC test_support)

kvcache_add_tests(kvcache_tests
  attention/c_test.cc
  attention/cache_test.cc
  attention/choice_test.cc
  attention/exact_rows_test.cc
  attention/faults_test.cc
  attention/indexer_test.cc
  attention/latent_test.cc
  attention/merge_test.cc
  attention/property_test.cc
  kvcache/any_width_test.cc
  kvcache/byte_size_test.cc
  kvcache/c_allocator_test.cc
  kvcache/c_api_test.cc
  kvcache/c_scheduler_test.cc
  kvcache/cache_program_test.cc
  kvcache/cache_test.cc
  kvcache/calibration_test.cc
  kvcache/capacity_test.cc
  kvcache/choice_test.cc
  kvcache/compress_test.cc
  kvcache/compress_store_test.cc
  kvcache/config_test.cc
  kvcache/digest_test.cc
  kvcache/faults_test.cc
  kvcache/json_test.cc
  kvcache/layout_test.cc
  kvcache/model_test.cc
  kvcache/offload_test.cc
  kvcache/overlap_test.cc
  kvcache/selection_test.cc
  kvcache/state_test.cc
  kvcache/store_test.cc
  kvcache/tier_test.cc
  kvcache/tree_test.cc
  kvcache/vectors_test.cc
  quant/channels_test.cc
  quant/clipping_test.cc
  quant/codec_test.cc
  quant/dense_test.cc
  quant/matmul_test.cc
  quant/rope_test.cc
  quant/rotation_test.cc
  quant/tuned_test.cc
  tools/readers_test.cc)
target_include_directories(kvcache_tests PRIVATE ${PROJECT_SOURCE_DIR}/quant/src)
target_link_libraries(kvcache_tests PRIVATE tier_cases)
if(KVCACHE_HAS_CUDA)
  target_sources(kvcache_tests PRIVATE attention/graph_test.cc kvcache/release_test.cc kvcache/stream_test.cc)
  kvcache_add_kernels(test_support support/kernels.cu)
  target_link_libraries(test_support PUBLIC CUDA::cudart_static ${CMAKE_DL_LIBS})
endif()

# The tests that use threads, alone, for the tsan preset.
add_executable(store_tests EXCLUDE_FROM_ALL)
kvcache_configure_test(store_tests)
target_link_libraries(store_tests PRIVATE tier_cases)

# A program of its own, since it replaces operator new.
kvcache_add_tests(memory_tests memory/no_memory_test.cc support/failing_new.cc)
target_link_libraries(memory_tests PRIVATE test_support)

# It links the runtime's wrapper to a pretended driver, since no test machine has an old card.
if(KVCACHE_HAS_CUDA)
  kvcache_add_tests(card_tests base/card_test.cc)
  target_link_libraries(card_tests PRIVATE kvcache_base kvcache_errors CUDA::cudart_static)
  target_link_options(card_tests PRIVATE
    LINKER:--wrap=cudaGetDeviceCount,--wrap=cudaDriverGetVersion,--wrap=cudaDeviceGetAttribute)
endif()

# It sees the released headers, and none of today's.
add_executable(released_c_program abi/released.c)
kvcache_configure(released_c_program)
target_include_directories(released_c_program PRIVATE ${PROJECT_SOURCE_DIR}/surface/0.1.0)
target_link_libraries(released_c_program PRIVATE $<TARGET_FILE:kvcache>)
set_target_properties(released_c_program PROPERTIES BUILD_RPATH $<TARGET_FILE_DIR:kvcache>)
add_test(NAME "A C program built on 0.1.0 runs" COMMAND released_c_program)

add_subdirectory(architectures)
add_subdirectory(fuzz)
add_subdirectory(tools)
