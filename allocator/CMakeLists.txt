kvcache_add_module(kvcache_allocator
  SOURCES
    src/audit.cc
    src/eviction/adaptive.cc
    src/eviction/lru.cc
    src/eviction/reuse_model.cc
    src/keys.cc
    src/metrics.cc
    src/page_allocator.cc
    src/prefix_cache.cc
    src/prefix_index.cc
    src/prefixes.cc
    src/sequences.cc
    src/steps.cc
    src/take_over.cc
    src/transfers.cc)
target_link_libraries(kvcache_allocator PUBLIC kvcache_errors PRIVATE kvcache_sha256)
