set(sources c_stores_test.cc record_store_test.cc record_test.cc store_faults_test.cc
            store_tier_test.cc support.cc)
set(definitions KVCACHE_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
target_sources(kvcache_tests PRIVATE ${sources})
set_property(SOURCE ${sources} TARGET_DIRECTORY kvcache_tests PROPERTY COMPILE_DEFINITIONS ${definitions})

# The same tests alone, for the tsan preset.
add_executable(store_tests EXCLUDE_FROM_ALL ${sources} ../support/reference.cc ../support/support.cc)
kvcache_configure(store_tests)
target_include_directories(store_tests PRIVATE ..)
target_link_libraries(store_tests PRIVATE Catch2::Catch2WithMain kvcache_readers absl::str_format)
target_compile_definitions(store_tests PRIVATE ${definitions} KVCACHE_SHARED_DIR="")
set_target_properties(store_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
