#pragma once

// The allocator shares no header with quant/, which has the same mark for its own API.
#define KVCACHE_ALLOCATOR_API __attribute__((visibility("default")))
