if(catch2_SOURCE_DIR)
  list(APPEND CMAKE_MODULE_PATH ${catch2_SOURCE_DIR}/extras)
endif()
include(Catch)

function(kvcache_add_tests target)
  add_executable(${target} ${ARGN})
  kvcache_configure(${target})
  target_include_directories(${target} PRIVATE .)
  target_link_libraries(${target} PRIVATE Catch2::Catch2WithMain)
  set_target_properties(${target} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
  catch_discover_tests(${target} PROPERTIES SKIP_RETURN_CODE 4)
endfunction()

# It links the allocator alone, which shows that the allocator needs nothing else.
kvcache_add_tests(allocator_tests
  allocator/eviction_test.cc
  allocator/lazy_device.cc
  allocator/page_allocator_test.cc
  allocator/prefix_test.cc
  allocator/program_test.cc)
target_compile_options(allocator_tests PRIVATE -O1)
target_link_libraries(allocator_tests PRIVATE kvcache_allocator)

kvcache_add_tests(kvcache_tests
  input/json_test.cc
  kvcache/byte_size_test.cc
  kvcache/c_allocator_test.cc
  kvcache/c_api_test.cc
  kvcache/cache_program_test.cc
  kvcache/cache_test.cc
  kvcache/compress_test.cc
  kvcache/compress_store_test.cc
  kvcache/faults_test.cc
  kvcache/layout_test.cc
  kvcache/model_test.cc
  kvcache/selection_test.cc
  kvcache/store_test.cc
  kvcache/tier_test.cc
  kvcache/vectors_test.cc
  quant/channels_test.cc
  quant/codec_test.cc
  quant/dense_test.cc
  quant/matmul_test.cc
  quant/rotation_test.cc
  support/compressor_model.cc
  support/model_pages.cc
  support/reference.cc
  support/streams.cc
  support/support.cc
  tools/readers_test.cc)
set_property(SOURCE tools/readers_test.cc PROPERTY COMPILE_DEFINITIONS KVCACHE_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
target_link_libraries(kvcache_tests PRIVATE kvcache_readers absl::str_format)
target_compile_definitions(kvcache_tests PRIVATE KVCACHE_SHARED_DIR="${PROJECT_SOURCE_DIR}/../shared")
# Optimising the test bodies costs more time than it saves.
target_compile_options(kvcache_tests PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O1>)
if(KVCACHE_HAS_CUDA)
  target_sources(kvcache_tests PRIVATE kvcache/stream_test.cc support/kernels.cu)
  target_link_libraries(kvcache_tests PRIVATE CUDA::cudart_static ${CMAKE_DL_LIBS})
endif()

# The output that must match ends with "exit" and the status.
function(kvcache_add_command_test name expected)
  add_test(NAME "kvcache ${name}" COMMAND sh -c "\"$@\"\necho exit $?" sh $<TARGET_FILE:kvcache_command> ${ARGN})
  set_tests_properties("kvcache ${name}" PROPERTIES PASS_REGULAR_EXPRESSION "${expected}")
endfunction()

set(trace ${CMAKE_CURRENT_SOURCE_DIR}/tools/trace.jsonl)
set(keys ${PROJECT_SOURCE_DIR}/tools/data/sample_keys.npy)
kvcache_add_command_test(demo "Running on .*46.9% saved.*cosine 0.9997" demo)
kvcache_add_command_test("demo FILE" "\"cosine\": 0.995" demo ${keys} --format nvfp4_static --json)
kvcache_add_command_test(layout "8448 bytes.*8192 \\+ 4 t" layout fp8 --dim 128)
kvcache_add_command_test("layout, bad width" "dim: got 100" layout fp8 --dim 100)
kvcache_add_command_test("layout, leading zero" "x 64 values.*exit 0" layout fp8 --dim 064)
kvcache_add_command_test(eval "nvfp4_refined .* 0.999" eval ${keys})
kvcache_add_command_test(replay "\"prompt_tokens\": 2307,.*\"checked_bytes\": 386496,.*\"hit_rate\": 0.44" replay ${trace} --pages 24 --json)
kvcache_add_command_test("replay, few pages" "line 2: the request needs 17 pages" replay ${trace} --pages 4)
kvcache_add_command_test("replay, no bytes" "hit rate +0.444" replay ${trace} --pages 24 --metadata-only --policy lru)
kvcache_add_command_test("replay, bad policy" "needs adaptive or lru" replay ${trace} --policy mru)
kvcache_add_command_test("replay, plot" "\"plot\".*\"pages\": 16,.*\"lru\": 0.44" replay ${trace} --pages 64 --metadata-only --plot hits.svg --json)
kvcache_add_command_test(plan "hca_state +20.*nvfp4 +2888" plan v4-flash --memory 60GiB)
kvcache_add_command_test("plan FILE" "\"bytes_per_token\": 4224" plan ${CMAKE_CURRENT_SOURCE_DIR}/tools/config.json --memory "1.5 GB" --json)
kvcache_add_command_test("plan, bad size" "--memory: got \"lots\"" plan gqa --memory lots)
kvcache_add_command_test("plan, size in two words" "gqa in 60.0 GiB.*exit 0" plan --memory 60 GiB gqa)
kvcache_add_command_test("replay, bad plot path" "--plot: no/a.svg: No such file.*exit 1" replay ${trace} --plot no/a.svg)
kvcache_add_command_test(version "^${PROJECT_VERSION}.exit 0" --version)
kvcache_add_command_test("failure as JSON" "\"error\": \"no.npy: No such file.*exit 1" eval no.npy --json)
kvcache_add_command_test("bad usage as JSON" "\"error\": \"--memory is required.*exit 2" --json plan gqa)
foreach(format dsv41_fp8 dsv41_fp4)
  kvcache_add_command_test("demo ${format}" "rows of 512.*cosine 0.99.*exit 0" demo --format ${format})
  kvcache_add_command_test("replay ${format}" "hit rate +0.44.*exit 0" replay ${trace} --pages 24 --format ${format} --eviction lru)
endforeach()

add_subdirectory(fuzz)
add_subdirectory(stores)
