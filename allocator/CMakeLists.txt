kvcache_add_module(kvcache_allocator SOURCES src/page_allocator.cc)
