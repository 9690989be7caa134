add_library(kvcache_readers STATIC readers/array.cc readers/npy.cc readers/trace.cc)
kvcache_configure(kvcache_readers)
target_include_directories(kvcache_readers PUBLIC .)
target_link_libraries(kvcache_readers PUBLIC kvcache::kvcache kvcache_arrays kvcache_json kvcache_errors)

add_executable(kvcache_command
  bench/allocator_cases.cc
  channel_fit.cc
  chart.cc
  commands/bench.cc
  commands/contents.cc
  commands/demo.cc
  commands/demo_attention.cc
  commands/eval.cc
  commands/layout.cc
  commands/plan.cc
  commands/replay.cc
  commands/replay_runs.cc
  commands/stored_cache.cc
  main.cc
  reference_attention.cc
  report.cc
  workload.cc)
kvcache_configure(kvcache_command)
target_link_libraries(kvcache_command PRIVATE kvcache_readers CLI11::CLI11 nlohmann_json::nlohmann_json)
set_target_properties(kvcache_command PROPERTIES
  OUTPUT_NAME kvcache RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

set(sample ${CMAKE_CURRENT_SOURCE_DIR}/data/sample_keys.npy)
set_source_files_properties(commands/demo.cc PROPERTIES
  COMPILE_DEFINITIONS KVCACHE_SAMPLE_PATH="${sample}" OBJECT_DEPENDS ${sample})

if(KVCACHE_HAS_CUDA)
  target_sources(kvcache_command PRIVATE
    bench/attention_cases.cc
    bench/cache_cases.cc
    bench/compress_cases.cc
    bench/deepseek_cases.cc
    bench/harness.cc
    bench/matmul_cases.cc
    bench/offload_cases.cc
    bench/row_cases.cc)
  kvcache_add_kernels(kvcache_command bench/normal.cu)
  target_link_libraries(kvcache_command PRIVATE CUDA::cudart_static ${CMAKE_DL_LIBS})
endif()
