#pragma once

// One warp's attention over tiles of 16 rows, on tensor cores. Rows are the A operand of both
// products and queries the B operand, so a group of 8 query heads wastes nothing:
//
//   scores[row, column]      = keys[row, channel] x queries[channel, column]
//   sums[channel, column]   += values[channel, row] x weights[row, column]
//
// Lane 4g + t holds a quarter of keys g and g + 8, an eighth of values 2t, 2t + 1, 2t + 8 and
// 2t + 9, and the scores and sums of columns 2t and 2t + 1. Channels are in whatever order decodes
// fastest: the queries are permuted to match.

#include "attention/kernels.h"
#include "attention/segments.cuh"
#include "cuda/launch.cuh"
#include "kvcache/codec/fragments.h"
#include "rows/mma.cuh"

namespace kvcache::internal::attention {

// One head's keys or values in a stage.
struct StagedRows {
  char* stage;
  PerPlane<uint32_t> offsets;
  const PerPlane<StagedPlane>& planes;
  float static_scale;

  __device__ __forceinline__ codec::RowAddress Row(uint32_t row) const {
    codec::RowAddress address;
#pragma unroll
    for (int i = 0; i < kPlaneKinds; ++i) {
      address.planes.items[i] = stage + (offsets.items[i] + row * planes.items[i].row_stride);
    }
    return address;
  }
  __device__ __forceinline__ float OuterScale(const codec::RowAddress& row) const {
    return planes[PlaneKind::kRowScales].run_bytes != 0
               ? codec::Load<float>(row.planes[PlaneKind::kRowScales])
               : static_scale;
  }
};

// Rows [first, end) of a stage are the live ones of the 16 from `start`.
struct RowTile {
  int32_t start;
  int32_t first;
  int32_t end;

  // A dead row may hold NaN, which even a weight of zero would let through. So a live one is read.
  __device__ __forceinline__ uint32_t Readable(int32_t row) const {
    return min(max(start + row, first), end - 1);
  }
  __device__ __forceinline__ bool IsLive(int32_t row) const {
    return start + row >= first && start + row < end;
  }
};

template <class Codec, int kDim, int kColumnTiles>
class WarpAttention {
 public:
  // scores[n][2 * y + x] is of row g + 8y and column 8n + 2t + x.
  using Scores = float[kColumnTiles][4];

  __device__ __forceinline__ WarpAttention(const Round& round, const Segment& segment,
                                           uint32_t warp) {
    // Weights reach 2^kSlack times their reference. fp16 holds that with room below for small ones.
    // Under bf16, values span all of fp32's range, so the weights must sum to less than one.
    weight_shift_ =
        kSplit ? __clz(segment.steps * round.tiling.step_rows) - 33 - kSlack : 15 - kSlack;
#pragma unroll
    for (int n = 0; n < kColumnTiles; ++n) {
      LoadQueries(round, Column::Of(round, segment, warp, kTileColumns * n + g()), n);
#pragma unroll
      for (int x = 0; x < 2; ++x) {
        score_maps_[n][x] = round.score_maps[ColumnOf(round, segment, warp, n, x).query];
        denominators_[n][x] = {kNoScore, 0};
        weight_references_[n][x] = 0;
      }
    }
  }

  __device__ __forceinline__ static uint32_t g() { return threadIdx.x % 32 / 4; }
  __device__ __forceinline__ static uint32_t t() { return threadIdx.x % 4; }
  __device__ __forceinline__ static Column ColumnOf(const Round& round, const Segment& segment,
                                                    uint32_t warp, int n, int x) {
    return Column::Of(round, segment, warp, kTileColumns * n + 2 * t() + x);
  }

  __device__ __forceinline__ void Score(const StagedRows& keys, const RowTile& tile,
                                        Scores& scores) const {
    typename Decoder::template Run<kKeyValues> runs[2];
    float scales[2];
#pragma unroll
    for (int y = 0; y < 2; ++y) {
      const codec::RowAddress row = keys.Row(tile.start + g() + 8 * y);
      runs[y] = Decoder::template Load<kDim, kKeyValues>(row, kKeyValues * t());
      scales[y] = ScaleOf(keys, row) * (Decoder::kUnit / kQueryScale);
    }
    Scores dots = {};
#pragma unroll
    for (int i = 0; i < kKeyValues / 8; ++i) {
      const codec::Words<4> upper = Decoder::AlongRow(runs[0], i);
      const codec::Words<4> lower = Decoder::AlongRow(runs[1], i);
#pragma unroll
      for (int j = 0; j < 4; j += 2) {
        const codec::Words<4> a{{upper.word[j], lower.word[j], upper.word[j + 1], lower.word[j + 1]}};
#pragma unroll
        for (int n = 0; n < kColumnTiles; ++n) {
#pragma unroll
          for (int term = 0; term < kTerms; ++term) {
            Accumulate(dots[n], a, queries_[n][4 * i + j][term], queries_[n][4 * i + j + 1][term]);
          }
        }
      }
    }
#pragma unroll
    for (int n = 0; n < kColumnTiles; ++n) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        scores[n][i] = ScoreOf(dots[n][i] * scales[i / 2], score_maps_[n][i % 2]);
      }
    }
  }

  // Hidden and dead rows have a score of -infinity.
  __device__ __forceinline__ void Add(const StagedRows& values, const RowTile& tile,
                                      const Scores& scores) {
    typename Decoder::template Run<kValueValues> runs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      runs[i] = Decoder::template Load<kDim, kValueValues>(
          values.Row(tile.Readable(2 * t() + i % 2 + i / 2 * 8)), kValueValues * g());
    }
    uint32_t weights[kColumnTiles][2][kTerms];
    Weigh(values, tile, scores, weights);
#pragma unroll
    for (int i = 0; i < kValueValues / 4; ++i) {
      const codec::Words<4> upper = Decoder::AcrossRows(runs[0], runs[1], i);
      const codec::Words<4> lower = Decoder::AcrossRows(runs[2], runs[3], i);
#pragma unroll
      for (int j = 0; j < 4; j += 2) {
        const codec::Words<4> a{{upper.word[j], upper.word[j + 1], lower.word[j], lower.word[j + 1]}};
#pragma unroll
        for (int n = 0; n < kColumnTiles; ++n) {
#pragma unroll
          for (int term = 0; term < kTerms; ++term) {
            Accumulate(sums_[n][2 * i + j / 2], a, weights[n][0][term], weights[n][1][term]);
          }
        }
      }
    }
  }

  __device__ __forceinline__ void WritePartials(const Round& round, const Segment& segment,
                                                uint32_t warp) const {
#pragma unroll
    for (int n = 0; n < kColumnTiles; ++n) {
#pragma unroll
      for (int x = 0; x < 2; ++x) {
        Denominator total = denominators_[n][x];
        for (int lanes = 4; lanes < 32; lanes *= 2) {
          total.sum += __shfl_xor_sync(cuda::kFullWarp, total.sum, lanes);
        }
        const Column column = ColumnOf(round, segment, warp, n, x);
        if (!column.live) continue;
        if (g() == 0) round.denominators[column.partial] = total;
        // The whole power of two may be out of range, where each half of it is not.
        const float half = Exp2((weight_references_[n][x] - weight_shift_) / 2);
        const float rest =
            total.sum == 0 ? 0 : half * __fdividef(Decoder::kUnit * kPartialScale, total.sum);
        auto* target = reinterpret_cast<float4*>(round.partials + column.partial * kDim +
                                                 kValueValues * g());
#pragma unroll
        for (int i = 0; i < kValueValues / 4; ++i) {
          const float* low = sums_[n][2 * i];
          const float* high = sums_[n][2 * i + 1];
          target[i] = {low[x] * rest * half, low[x + 2] * rest * half, high[x] * rest * half,
                       high[x + 2] * rest * half};
        }
      }
    }
  }

 private:
  using Decoder = codec::Fragments<Codec>;
  static constexpr int kKeyValues = kDim / 4;
  static constexpr int kValueValues = kDim / 8;
  // bf16 has too few bits for a query or a weight, so each is the sum of two.
  static constexpr bool kSplit = Decoder::kType == DType::kBf16;
  static constexpr int kTerms = kSplit ? 2 : 1;
  static constexpr float kQueryScale = kSplit ? 1 : 0x1p15F / kPreparedQueryBound;
  // How far a score may pass its reference before the sums are rescaled, in bits.
  static constexpr int kSlack = 6;

  __device__ __forceinline__ static float Exp2(float exponent) {
    float power = 0;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
    return power;
  }

  __device__ __forceinline__ static void Accumulate(float* sums, const codec::Words<4>& a,
                                                    uint32_t b0, uint32_t b1) {
    cuda::Mma<Decoder::kType>(sums, a, b0, b1, {sums[0], sums[1], sums[2], sums[3]});
  }

  __device__ __forceinline__ static float ScaleOf(const StagedRows& rows,
                                                  const codec::RowAddress& row) {
    if constexpr (Codec::kTraits.outer_scale == OuterScale::kNone) {
      return Decoder::template RowScale<kDim>(row);
    } else {
      return rows.OuterScale(row);
    }
  }

  __device__ __forceinline__ static void PackTerms(float low, float high, uint32_t* terms) {
    float pair[2] = {low, high};
    terms[0] = codec::PackPair<Decoder::kType, false>(pair);
    if constexpr (kSplit) {
      codec::UnpackPair<Decoder::kType, false>(terms[0], pair);
      const float rest[2] = {low - pair[0], high - pair[1]};
      terms[1] = codec::PackPair<Decoder::kType, false>(rest);
    }
  }

  __device__ __forceinline__ void LoadQueries(const Round& round, const Column& column, int n) {
    const auto* query = reinterpret_cast<const char*>(round.queries + column.query * kDim);
#pragma unroll
    for (int i = 0; i < kKeyValues / 8; ++i) {
      float x[8];
      LoadVector<8>(query, kKeyValues * t() + 8 * i, DType::kFp32, x);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        PackTerms(x[Decoder::kPairedByFour ? j : 2 * j] * kQueryScale,
                  x[Decoder::kPairedByFour ? j + 4 : 2 * j + 1] * kQueryScale,
                  queries_[n][4 * i + j]);
      }
    }
  }

  // A weight is a probability times its value's scale. Scales may differ by far more than fp16
  // spans, so weights have a running reference of their own, in the exponent, as scores do.
  __device__ __forceinline__ void Weigh(const StagedRows& values, const RowTile& tile,
                                        const Scores& scores,
                                        uint32_t (&weights)[kColumnTiles][2][kTerms]) {
    float log_scales[2];
    uint32_t signs[2];
#pragma unroll
    for (int y = 0; y < 2; ++y) {
      const float scale = ScaleOf(values, values.Row(tile.Readable(g() + 8 * y)));
      log_scales[y] = scale == 0 ? -200 : __log2f(fabsf(scale));
      signs[y] = scale < 0 ? 0x80008000 : 0;
    }
    Scores log_odds;
    Scores log_weights;
    const auto subtract_references = [&] {
      float greatest = 0;
#pragma unroll
      for (int n = 0; n < kColumnTiles; ++n) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          log_odds[n][i] = scores[n][i] - denominators_[n][i % 2].reference;
          log_weights[n][i] = log_odds[n][i] + (log_scales[i / 2] - weight_references_[n][i % 2]);
          greatest = fmaxf(greatest, fmaxf(log_odds[n][i], log_weights[n][i]));
        }
      }
      return greatest;
    };
    if (__any_sync(cuda::kFullWarp, subtract_references() > kSlack)) {
      RaiseReferences(scores, log_scales);
      subtract_references();
    }
#pragma unroll
    for (int n = 0; n < kColumnTiles; ++n) {
#pragma unroll
      for (int y = 0; y < 2; ++y) {
        denominators_[n][0].sum += Exp2(log_odds[n][2 * y]);
        denominators_[n][1].sum += Exp2(log_odds[n][2 * y + 1]);
        PackTerms(Exp2(log_weights[n][2 * y] + weight_shift_),
                  Exp2(log_weights[n][2 * y + 1] + weight_shift_), weights[n][y]);
#pragma unroll
        for (uint32_t& term : weights[n][y]) {
          asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;"
                       : "=r"(term)
                       : "r"(term ^ signs[y]));
        }
      }
    }
  }

  __device__ __forceinline__ void RaiseReferences(const Scores& scores, const float* log_scales) {
    const auto column_max = [](float value) {
      for (int lanes = 4; lanes < 32; lanes *= 2) {
        value = fmaxf(value, __shfl_xor_sync(cuda::kFullWarp, value, lanes));
      }
      return value;
    };
#pragma unroll
    for (int n = 0; n < kColumnTiles; ++n) {
#pragma unroll
      for (int x = 0; x < 2; ++x) {
        Denominator& denominator = denominators_[n][x];
        const float upper = scores[n][x];
        const float lower = scores[n][x + 2];
        const float reference = fmaxf(denominator.reference, column_max(fmaxf(upper, lower)));
        const float fall = denominator.reference - reference;
        denominator = {reference, denominator.sum * Exp2(fall)};

        const float before = weight_references_[n][x] + fall;
        weight_references_[n][x] =
            fmaxf(before, column_max(fmaxf((upper - reference) + log_scales[0],
                                           (lower - reference) + log_scales[1])));
        const float factor = Exp2(before - weight_references_[n][x]);
#pragma unroll
        for (float* sums : sums_[n]) {
          sums[x] *= factor;
          sums[x + 2] *= factor;
        }
      }
    }
  }

  uint32_t queries_[kColumnTiles][kKeyValues / 2][kTerms];
  float sums_[kColumnTiles][kValueValues / 2][4] = {};
  ScoreMap score_maps_[kColumnTiles][2];
  Denominator denominators_[kColumnTiles][2];  // Each lane sums its own rows.
  float weight_references_[kColumnTiles][2];   // Relative to the denominator's.
  float weight_shift_;
};

}  // namespace kvcache::internal::attention
