#pragma once

// Finds a lane's runs of keys or values in a stage of shared memory.

#include "attention/pinned.cuh"
#include "attention/segments.cuh"
#include "attention/stage.h"
#include "cuda/launch.cuh"
#include "kvcache/codec/fragments.h"

namespace kvcache::internal::attention {

struct TilePlace {
  uint32_t stage;  // Its address in shared memory.
  uint32_t index;  // Of the tile, within the stage.
};

template <class Codec>
class StagedRows {
 public:
  static constexpr bool kHasOuterScale = Codec::kTraits.outer_scale != OuterScale::kNone;

  // For runs that start at `column`, in rows counted from a tile's `row`.
  __device__ __forceinline__ StagedRows(const PerPlane<StagedPlane>& planes, const Coding& coding,
                                        uint32_t first_head, uint32_t head_in_block, uint32_t row,
                                        uint32_t column)
      : column_(column),
        has_row_scales_(planes[PlaneKind::kRowScales].run_bytes != 0),
        static_scale_(StaticScaleOrZero(coding, first_head + head_in_block)) {
    constexpr uint32_t kBlock = Codec::kTraits.block_size;
    const PerPlane<uint32_t> in_row{
        {column * Codec::kTraits.code_bits / 8, kBlock != 0 ? column / kBlock : 0, 0, column / 4}};
#pragma unroll
    for (int i = 0; i < kPlaneKinds; ++i) {
      const StagedPlane& plane = planes.items[i];
      const uint32_t head = (plane.all_heads ? first_head : 0) + head_in_block;
      offsets_.items[i] =
          plane.offset + head * plane.head_stride + row * plane.row_stride + in_row.items[i];
      row_strides_.items[i] = plane.row_stride;
      tile_strides_.items[i] = plane.tile_stride;
      if (!Has(static_cast<PlaneKind>(i))) continue;
      offsets_.items[i] = Pinned(offsets_.items[i]);
      row_strides_.items[i] = Uniform(row_strides_.items[i]);
    }
  }

  template <int kDim, int kValues>
  __device__ __forceinline__ auto Load(TilePlace place, uint32_t row) const {
    return codec::Fragments<Codec>::template Load<kDim, kValues>(StartOf(place, row), column_);
  }

  template <int kDim>
  __device__ __forceinline__ float Scale(TilePlace place, uint32_t row) const {
    const codec::RowAddress start = StartOf(place, row);
    if constexpr (kHasOuterScale) {
      // With no such plane this reads the stage's first bytes, which costs less than a branch.
      const float stored =
          *reinterpret_cast<const volatile float*>(start.planes[PlaneKind::kRowScales]);
      return has_row_scales_ ? stored : static_scale_;
    } else {
      return codec::Fragments<Codec>::template RowScale<kDim>(start, column_);
    }
  }

 private:
  __device__ __forceinline__ static constexpr bool Has(PlaneKind kind) {
    return kind == PlaneKind::kCodes || (kind == PlaneKind::kRowScales && kHasOuterScale) ||
           (kind == PlaneKind::kBlockScales && Codec::kTraits.block_size != 0) ||
           (kind == PlaneKind::kRefinement && Codec::kTraits.refined);
  }

  __device__ __forceinline__ codec::RowAddress StartOf(TilePlace place, uint32_t row) const {
    codec::RowAddress start;
#pragma unroll
    for (int i = 0; i < kPlaneKinds; ++i) {
      const uint32_t tile =
          place.index * tile_strides_.items[i] + (place.stage + offsets_.items[i]);
      start.planes.items[i] =
          static_cast<char*>(__cvta_shared_to_generic(row * row_strides_.items[i] + tile));
    }
    return start;
  }

  PerPlane<uint32_t> offsets_;
  PerPlane<uint32_t> row_strides_;
  PerPlane<uint32_t> tile_strides_;
  uint32_t column_;
  bool has_row_scales_;
  float static_scale_;
};

}  // namespace kvcache::internal::attention
