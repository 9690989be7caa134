# Records, stores and the store tier, as part of kvcache_paged.

target_sources(kvcache_paged PRIVATE
  directory.cc
  directory_budget.cc
  fetch_task.cc
  open.cc
  record_format.cc
  record_pool.cc
  records.cc
  saver.cc
  store_call.cc
  store_link.cc
  store_tier.cc
  url.cc
  work_queue.cc)
find_package(Threads REQUIRED)
target_link_libraries(kvcache PRIVATE Threads::Threads)

# xxHash is used as a header alone.
find_path(KVCACHE_XXHASH_INCLUDE xxhash.h)
if(NOT KVCACHE_XXHASH_INCLUDE)
  message(STATUS "kvcache: fetching xxHash v0.8.2")
  FetchContent_Declare(xxhash
    GIT_REPOSITORY https://github.com/Cyan4973/xxHash.git GIT_TAG v0.8.2 GIT_SHALLOW ON)
  FetchContent_MakeAvailable(xxhash)
  set(KVCACHE_XXHASH_INCLUDE ${xxhash_SOURCE_DIR})
endif()
target_include_directories(kvcache_paged SYSTEM PRIVATE ${KVCACHE_XXHASH_INCLUDE})

include(${PROJECT_SOURCE_DIR}/cmake/Valkey.cmake)
set_property(SOURCE open.cc TARGET_DIRECTORY kvcache_paged
             PROPERTY COMPILE_DEFINITIONS KVCACHE_HAS_VALKEY=$<TARGET_EXISTS:kvcache_libvalkey>)
if(TARGET kvcache_libvalkey)
  target_sources(kvcache_paged PRIVATE valkey.cc valkey_client.cc valkey_tls.cc)
  target_link_libraries(kvcache_paged PRIVATE kvcache_libvalkey)
  target_link_libraries(kvcache PRIVATE kvcache_libvalkey)
endif()
