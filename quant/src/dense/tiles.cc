#include "dense/tiles.h"

#include "cuda/runtime.h"
#include "dense/planes.h"
#include "errors.h"
#include "rounding.h"

namespace kvcache {
namespace {

using internal::Invalid;

absl::Status Retile(const TensorView& linear, const TensorView& tiled, bool to_tiled,
                    const Launch& launch) {
  KVCACHE_RETURN_IF_ERROR(internal::CheckTensor("linear", linear, linear.device));
  if (linear.rank != 2 || SizeOf(linear.dtype) != 1) {
    return Invalid("linear: got ", linear, ", needs [rows, columns] of one-byte scales");
  }
  KVCACHE_ASSIGN_OR_RETURN(
      const uint32_t tiles_across,
      internal::CheckTiled("tiled", tiled, linear.device, linear.shape[0], linear.shape[1]));
  internal::Operands operands;
  to_tiled ? operands.Input("linear", linear).Output("tiled", tiled)
           : operands.Input("tiled", tiled).Output("linear", linear);
  KVCACHE_RETURN_IF_ERROR(operands.CheckDisjoint());
  if (linear.elements() == 0) return absl::OkStatus();
  const internal::RetileJob job{static_cast<char*>(linear.data),
                                static_cast<char*>(tiled.data),
                                linear.strides[0],
                                linear.strides[1],
                                static_cast<uint32_t>(linear.shape[0]),
                                static_cast<uint32_t>(linear.shape[1]),
                                codec::Divider(tiles_across),
                                static_cast<uint32_t>(tiled.elements() / internal::kTileColumns),
                                to_tiled};
  if (linear.device.is_cuda()) {
    return cuda::Run(linear.device, [&] { return LaunchRetile(job, internal::QueueOf(launch)); });
  }
  for (uint32_t run = 0; run < job.runs; ++run) job.MoveRun(run);
  return absl::OkStatus();
}

}  // namespace

std::array<int64_t, 2> TiledScaleShape(int64_t rows, int64_t columns) {
  return {internal::RoundUp(rows, internal::kTileRows),
          internal::RoundUp(columns, internal::kTileColumns)};
}

absl::Status TileScales(const TensorView& linear, const TensorView& tiled, const Launch& launch) {
  return Retile(linear, tiled, true, launch);
}

absl::Status UntileScales(const TensorView& tiled, const TensorView& linear, const Launch& launch) {
  return Retile(linear, tiled, false, launch);
}

}  // namespace kvcache
