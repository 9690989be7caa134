#pragma once

// The build writes a small .cu file for every few formats, with one of these lines for each: see
// kvcache_add_row_kernels in cmake/Targets.cmake.

#include "rows/decode_kernel.cuh"
#include "rows/encode_kernel.cuh"

// NOLINTBEGIN(bugprone-macro-parentheses)
#define KVCACHE_ROW_KERNELS(format, WriteLocator, ReadLocator)                                    \
  template int LaunchEncode<FormatSpec<Format::format>>(std::span<const EncodeJob<WriteLocator>>, \
                                                        const EncodeChoice&, cuda::Queue);        \
  template int LaunchDecode<FormatSpec<Format::format>>(const DecodeJob<ReadLocator>&,            \
                                                        const DecodeChoice&, cuda::Queue)
// NOLINTEND(bugprone-macro-parentheses)
