# Records, stores and the store tier.

add_library(kvcache_tiers OBJECT
  directory.cc
  directory_ledger.cc
  directory_survey.cc
  fetch_memory.cc
  fetch_task.cc
  importer.cc
  open.cc
  prefix_use.cc
  record_format.cc
  record_pool.cc
  records.cc
  saver.cc
  store_call.cc
  store_link.cc
  store_tier.cc
  url.cc
  work_queue.cc)
kvcache_configure(kvcache_tiers)
target_include_directories(kvcache_tiers PRIVATE ..)
find_package(Threads REQUIRED)
target_link_libraries(kvcache_tiers PRIVATE kvcache_paged kvcache_xxhash Threads::Threads)
target_link_libraries(kvcache PRIVATE kvcache_tiers)

include(${PROJECT_SOURCE_DIR}/cmake/Valkey.cmake)
target_compile_definitions(kvcache_tiers PRIVATE KVCACHE_HAS_VALKEY=$<TARGET_EXISTS:kvcache_libvalkey>)
if(TARGET kvcache_libvalkey)
  target_sources(kvcache_tiers PRIVATE valkey.cc valkey_client.cc valkey_tls.cc)
  target_link_libraries(kvcache_tiers PRIVATE kvcache_libvalkey)
endif()
