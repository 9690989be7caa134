#pragma once

// Checks the caller's options, and turns them into the parts of a job that no locator changes.

#include "cuda/launch.h"
#include "kvcache/quant/status_macros.h"
#include "operands.h"
#include "rows/check.h"
#include "rows/jobs.h"

namespace kvcache::internal {

// A format and width that PlaneRowsOf has accepted.
struct RowFormat {
  Format format;
  int64_t dim;
  int block_size = 0;
};

// For an operation's last kernel, after which comes one of the caller's choosing.
inline cuda::Queue QueueOf(const Launch& launch) {
  return {launch.stream, launch.release_early ? cuda::Release::kEarly : cuda::Release::kAtEnd};
}
// For any kernel before that. Our own kernels wait by themselves.
inline cuda::Queue BeforeOwnKernel(const Launch& launch) {
  return {launch.stream, cuda::Release::kEarly};
}

// Each adds the tensors of an argument that has been checked.
void AddOperands(const Planes& planes, Access access, Operands& operands);
void AddOperands(const EncodeOptions& options, Operands& operands);
void AddOperands(const DecodeOptions& options, Operands& operands);

// For all but plain stores and reads. `user` is the option or the operation.
absl::Status CheckWholeChunks(std::string_view user, int64_t dim);

absl::StatusOr<FaultSink> FaultSinkOf(const Launch& launch, Device device);

absl::StatusOr<Coding> CodingOf(const RowFormat& row, const RowShape& shape, const Launch& launch,
                                const Scale& scale, const Rotation& rotation);
absl::StatusOr<Coding> CodingOf(const RowFormat& row, const RowShape& shape, const Launch& launch,
                                const EncodeOptions& options);

absl::StatusOr<StridedRows> ClipMaskOf(const RowFormat& row, const RowShape& shape,
                                       const EncodeOptions& options);

absl::StatusOr<Shaping> ShapingOf(const EncodeOptions& options, int64_t dim, Device device);

absl::StatusOr<ChannelMap> ChannelMapOf(const Channels& channels, const RowShape& shape,
                                        int64_t dim);

absl::StatusOr<Indices> PositionsOf(const EncodeOptions& options, const RowShape& shape);

// The alignment that a plane's rows need for a lane of `chunks` chunks to move them whole.
int AlignmentFor(PlaneKind kind, const CodecTraits& traits, int chunks);

// Fills all of `job` but its target.
template <class Locator>
absl::Status PlanEncode(const RowFormat& row, const RowShape& shape, std::string_view name,
                        const TensorView& rows, const Launch& launch, const EncodeOptions& options,
                        EncodeJob<Locator>& job) {
  KVCACHE_ASSIGN_OR_RETURN(job.source, ValueRowsOf(name, rows, shape, row.dim, Access::kRead));
  KVCACHE_ASSIGN_OR_RETURN(job.grid, GridOf(shape));
  KVCACHE_ASSIGN_OR_RETURN(job.coding, CodingOf(row, shape, launch, options));
  KVCACHE_ASSIGN_OR_RETURN(job.clip_mask, ClipMaskOf(row, shape, options));
  if (options.norm.has_value() || options.rope.has_value()) {
    KVCACHE_ASSIGN_OR_RETURN(job.shaping, ShapingOf(options, row.dim, shape.device));
    KVCACHE_ASSIGN_OR_RETURN(job.positions, PositionsOf(options, shape));
  }
  KVCACHE_ASSIGN_OR_RETURN(job.channels, ChannelMapOf(options.channels, shape, row.dim));
  return absl::OkStatus();
}

// Fills all of `job` but its source.
template <class Locator>
absl::Status PlanDecode(const RowFormat& row, const RowShape& shape, const TensorView& out,
                        const Launch& launch, const DecodeOptions& options,
                        DecodeJob<Locator>& job) {
  KVCACHE_ASSIGN_OR_RETURN(job.target, ValueRowsOf("out", out, shape, row.dim, Access::kWrite));
  KVCACHE_ASSIGN_OR_RETURN(job.grid, GridOf(shape));
  KVCACHE_ASSIGN_OR_RETURN(job.coding,
                           CodingOf(row, shape, launch, options.scale, options.rotation));
  KVCACHE_ASSIGN_OR_RETURN(job.channels, ChannelMapOf(options.channels, shape, row.dim));
  return absl::OkStatus();
}

}  // namespace kvcache::internal
