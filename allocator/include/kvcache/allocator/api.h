#pragma once

/// @file
/// The export macro of the allocator's API.

/// Exports a declaration from the shared library. It repeats `KVCACHE_API`, because the allocator
/// includes no header of the quantization module. It is not API itself.
#define KVCACHE_ALLOCATOR_API __attribute__((visibility("default")))
