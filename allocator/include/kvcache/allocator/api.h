#pragma once

/// @file
/// The export macro of the allocator's API.
#define KVCACHE_ALLOCATOR_API __attribute__((visibility("default")))
