#pragma once

// Launches the kernel that a choice names. The build writes a small .cu file for every few formats,
// with a KVCACHE_ROW_KERNELS line for each: see kvcache_add_row_kernels in cmake/Targets.cmake.

#include "rows/any_width.cuh"
#include "rows/decode_kernel.cuh"
#include "rows/encode_kernel.cuh"
#include "rows/matrix_encode.cuh"
#include "rows/walking_decode.cuh"
#include "rows/walking_encode.cuh"

namespace kvcache::internal {

template <auto kKernel, class Geometry, class Locator>
int LaunchParts(const Geometry* geometries, std::span<const EncodeJob<Locator>> jobs,
                const cuda::Shape& shape, cuda::Queue queue) {
  EncodeArguments<Geometry, Locator> arguments;
  for (size_t i = 0; i < std::min<size_t>(jobs.size(), Locator::kMostJobs); ++i) {
    arguments.parts[i] = {geometries[i], jobs[i]};
  }
  return cuda::Launch<kKernel>(shape, queue, arguments);
}

// Each search has a kernel, so that none pays for another's registers.
template <class Spec, class Locator>
int LaunchWalking(std::span<const EncodeJob<Locator>> jobs, const EncodeChoice& choice,
                  cuda::Queue queue) {
  using enum ScaleSearch;
  if constexpr (codec::Row<Spec>::kSearchable) {
    const ScaleSearch search = jobs[0].coding.rules.search;
    if (search == kQuick) {
      return LaunchParts<WalkingEncodeKernel<Spec, Locator, kQuick>>(choice.walks, jobs,
                                                                     choice.shape, queue);
    }
    if (search == kThorough) {
      return LaunchParts<WalkingEncodeKernel<Spec, Locator, kThorough>>(choice.walks, jobs,
                                                                        choice.shape, queue);
    }
  }
  return LaunchParts<WalkingEncodeKernel<Spec, Locator, kNone>>(choice.walks, jobs, choice.shape,
                                                                queue);
}

template <Format kFormat, EncodeMode kMode, class Locator>
int LaunchEncodeMode(std::span<const EncodeJob<Locator>> jobs, const EncodeChoice& choice,
                     cuda::Queue queue) {
  using Spec = FormatSpec<kFormat>;
  if constexpr (!HasMode(kFormat, kMode)) {
    return cudaErrorInvalidDeviceFunction;
  } else if constexpr (kMode == EncodeMode::kWalking) {
    return LaunchWalking<Spec>(jobs, choice, queue);
  } else if constexpr (kMode == EncodeMode::kMatrix) {
    return LaunchParts<MatrixEncodeKernel<Spec, Locator>>(choice.matrix_tilings, jobs, choice.shape,
                                                          queue);
  } else if constexpr (kMode == EncodeMode::kAnyWidth) {
    return LaunchParts<AnyWidthEncodeKernel<Spec, Locator>>(choice.tilings, jobs, choice.shape,
                                                            queue);
  } else {
    return LaunchParts<EncodeKernel<Spec, Locator, kMode>>(choice.tilings, jobs, choice.shape,
                                                           queue);
  }
}

template <Format kFormat, class Locator>
int LaunchEncode(FormatSpec<kFormat> /*spec*/, std::span<const EncodeJob<Locator>> jobs,
                 const EncodeChoice& choice, cuda::Queue queue) {
  using enum EncodeMode;
  switch (choice.mode) {
    case kPlain:
      return LaunchEncodeMode<kFormat, kPlain>(jobs, choice, queue);
    case kHadamard:
      return LaunchEncodeMode<kFormat, kHadamard>(jobs, choice, queue);
    case kOddChunks:
      return LaunchEncodeMode<kFormat, kOddChunks>(jobs, choice, queue);
    case kShaped:
      return LaunchEncodeMode<kFormat, kShaped>(jobs, choice, queue);
    case kWalking:
      return LaunchEncodeMode<kFormat, kWalking>(jobs, choice, queue);
    case kMatrix:
      return LaunchEncodeMode<kFormat, kMatrix>(jobs, choice, queue);
    case kAnyWidth:
      return LaunchEncodeMode<kFormat, kAnyWidth>(jobs, choice, queue);
    default:
      return LaunchEncodeMode<kFormat, kGeneral>(jobs, choice, queue);
  }
}

template <Format kFormat, DecodeMode kMode, class Locator>
int LaunchDecodeMode(const DecodeJob<Locator>& job, const DecodeChoice& choice, cuda::Queue queue) {
  using Spec = FormatSpec<kFormat>;
  if constexpr (!HasMode(kFormat, kMode)) {
    return cudaErrorInvalidDeviceFunction;
  } else if constexpr (kMode == DecodeMode::kWalking) {
    const DecodeArguments<Walk, Locator> arguments{choice.walk, job};
    return DecodeGroupLanes(job.coding.dim) == 8
               ? cuda::Launch<WalkingDecodeKernel<Spec, Locator, 8>>(choice.shape, queue, arguments)
               : cuda::Launch<WalkingDecodeKernel<Spec, Locator, 4>>(choice.shape, queue,
                                                                     arguments);
  } else if constexpr (kMode == DecodeMode::kAnyWidth) {
    return cuda::Launch<AnyWidthDecodeKernel<Spec, Locator>>(
        choice.shape, queue, DecodeArguments<Tiling, Locator>{choice.tiling, job});
  } else {
    return cuda::Launch<DecodeKernel<Spec, Locator, kMode>>(
        choice.shape, queue, DecodeArguments<Tiling, Locator>{choice.tiling, job});
  }
}

template <Format kFormat, class Locator>
int LaunchDecode(FormatSpec<kFormat> /*spec*/, const DecodeJob<Locator>& job,
                 const DecodeChoice& choice, cuda::Queue queue) {
  using enum DecodeMode;
  switch (choice.mode) {
    case kTwoPieces:
      return LaunchDecodeMode<kFormat, kTwoPieces>(job, choice, queue);
    case kFourPieces:
      return LaunchDecodeMode<kFormat, kFourPieces>(job, choice, queue);
    case kWalking:
      return LaunchDecodeMode<kFormat, kWalking>(job, choice, queue);
    case kAnyWidth:
      return LaunchDecodeMode<kFormat, kAnyWidth>(job, choice, queue);
    default:
      return LaunchDecodeMode<kFormat, kGeneral>(job, choice, queue);
  }
}

// NOLINTBEGIN(bugprone-macro-parentheses)
#define KVCACHE_ROW_KERNELS(format, WriteLocator, ReadLocator)                                    \
  template int LaunchEncode(FormatSpec<Format::format>, std::span<const EncodeJob<WriteLocator>>, \
                            const EncodeChoice&, cuda::Queue);                                    \
  template int LaunchDecode(FormatSpec<Format::format>, const DecodeJob<ReadLocator>&,            \
                            const DecodeChoice&, cuda::Queue)
// NOLINTEND(bugprone-macro-parentheses)

}  // namespace kvcache::internal
