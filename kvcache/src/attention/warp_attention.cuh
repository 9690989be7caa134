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
#include "attention/staged_rows.cuh"
#include "cuda/launch.cuh"
#include "kvcache/codec/fragments.h"
#include "rows/mma.cuh"

namespace kvcache::internal::attention {

template <class Codec, int kDim, int kColumnTiles>
class WarpAttention {
 public:
  using Decoder = codec::Fragments<Codec>;
  using Rows = StagedRows<Codec>;
  static constexpr int kKeyValues = kDim / 4;
  static constexpr int kValueValues = kDim / 8;
  // Item [n][2y + x] is of row g + 8y and column 8n + 2t + x.
  using Scores = float[kColumnTiles][4];

  // A lane's part of a tile, on its way from scores to sums.
  struct Tile {
    Scores products;  // Of prepared queries and keys.
    typename Decoder::template Run<kValueValues> values[4];
    float value_scales[2];  // Of the rows of its scores.
    Scores log_odds;        // Scores less their reference.
    Scores log_weights;
  };

  __device__ __forceinline__ static int KeyRow(int y) { return g() + 8 * y; }
  __device__ __forceinline__ static int ValueRow(int i) { return 2 * t() + i % 2 + i / 2 * 8; }

  __device__ __forceinline__ WarpAttention(const Round& round, const Segment& segment,
                                           uint32_t warp) {
    bf16_shift_ = __clz(segment.steps * round.tiling.step_rows) - 33 - kSlack;
#pragma unroll
    for (int n = 0; n < kColumnTiles; ++n) {
      const uint32_t query = Column::Of(round, segment, warp, kTileColumns * n + g()).query;
      LoadQueries(round, query, n);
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

  // Loads a tile, and multiplies its keys. `keys` and `value_scales` are at this lane's first row
  // of scores, and `values` at its first row of values.
  __device__ __forceinline__ void Multiply(const Rows& keys, const Rows& values,
                                           const Rows& value_scales, TilePlace place,
                                           Tile& tile) const {
    typename Decoder::template Run<kKeyValues> runs[2];
    float scales[2];
#pragma unroll
    for (int y = 0; y < 2; ++y) {
      runs[y] = keys.template Load<kDim, kKeyValues>(place, 8 * y);
      scales[y] = keys.template Scale<kDim>(place, 8 * y) * (Decoder::kUnit / kQueryScale);
      tile.value_scales[y] = value_scales.template Scale<kDim>(place, 8 * y);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      tile.values[i] = values.template Load<kDim, kValueValues>(place, i % 2 + i / 2 * 8);
    }
    // Or the compiler would put off loading the values until they are needed.
    if constexpr (sizeof(tile.values) <= 64) asm volatile("" ::: "memory");
    Scores dots = {};
#pragma unroll
    for (int i = 0; i < kKeyValues / 8; ++i) {
      const codec::Words<4> upper = Decoder::AlongRow(runs[0], i);
      const codec::Words<4> lower = Decoder::AlongRow(runs[1], i);
#pragma unroll
      for (int j = 0; j < 4; j += 2) {
        const codec::Words<4> a{
            {upper.word[j], lower.word[j], upper.word[j + 1], lower.word[j + 1]}};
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
      for (int i = 0; i < 4; ++i) tile.products[n][i] = dots[n][i] * scales[i / 2];
    }
  }

  // The usual way from products to logs. False if a reference is too low for them.
  template <int kTiles>
  __device__ __forceinline__ bool TryReferences(Tile (&tiles)[kTiles]) const {
    bool too_low = false;
#pragma unroll
    for (Tile& tile : tiles) {
#pragma unroll
      for (int i = 0; i < 4 * kColumnTiles; ++i) {
        const ScoreMap map = score_maps_[i / 4][i % 2];
        tile.log_odds[i / 4][i % 4] = fmaf(tile.products[i / 4][i % 4], map.factor,
                                           map.bias - denominators_[i / 4][i % 2].reference);
      }
      too_low |= Weigh(tile);
    }
    return !__any_sync(cuda::kFullWarp, too_low);
  }

  __device__ __forceinline__ void ScoresOf(const Tile& tile, Scores& scores) const {
#pragma unroll
    for (int i = 0; i < 4 * kColumnTiles; ++i) {
      scores[i / 4][i % 4] = ScoreOf(tile.products[i / 4][i % 4], score_maps_[i / 4][i % 2]);
    }
  }

  // The careful way, from scores that may have been capped, or hidden as -infinity.
  __device__ __forceinline__ void FitReferences(const Scores& scores, Tile& tile) {
    const auto fits = [&] {
#pragma unroll
      for (int i = 0; i < 4 * kColumnTiles; ++i) {
        tile.log_odds[i / 4][i % 4] = scores[i / 4][i % 4] - denominators_[i / 4][i % 2].reference;
      }
      return !__any_sync(cuda::kFullWarp, Weigh(tile));
    };
    if (fits()) return;
    RaiseReferences(scores, tile);
    fits();
  }

  __device__ __forceinline__ void Add(const Tile& tile) {
    uint32_t weights[kColumnTiles][2][kTerms];
#pragma unroll
    for (int i = 0; i < 2 * kColumnTiles; ++i) {
      const int n = i / 2;
      const int y = i % 2;
      denominators_[n][0].sum += Exp2(tile.log_odds[n][2 * y]);
      denominators_[n][1].sum += Exp2(tile.log_odds[n][2 * y + 1]);
      PackTerms(Exp2(tile.log_weights[n][2 * y]), Exp2(tile.log_weights[n][2 * y + 1]),
                weights[n][y]);
      const uint32_t signs =
          Rows::kHasOuterScale ? __byte_perm(codec::BitsOf(tile.value_scales[y]), 0, 0x3333) : 0;
#pragma unroll
      for (uint32_t& term : weights[n][y]) {
        asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;"
                     : "=r"(term)
                     : "r"(term ^ (signs & 0x80008000)));
      }
    }
#pragma unroll
    for (int i = 0; i < kValueValues / 4; ++i) {
      const codec::Words<4> upper = Decoder::AcrossRows(tile.values[0], tile.values[1], i);
      const codec::Words<4> lower = Decoder::AcrossRows(tile.values[2], tile.values[3], i);
#pragma unroll
      for (int j = 0; j < 4; j += 2) {
        const codec::Words<4> a{
            {upper.word[j], upper.word[j + 1], lower.word[j], lower.word[j + 1]}};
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
        const float half = Exp2((weight_references_[n][x] - weight_shift()) / 2);
        const float rest =
            total.sum == 0 ? 0 : half * __fdividef(Decoder::kUnit * kPartialScale, total.sum);
        auto* target = reinterpret_cast<float4*>(round.partials + column.partial * kDim) + g();
#pragma unroll
        for (int i = 0; i < kValueValues / 4; ++i) {
          const float* low = sums_[n][2 * i];
          const float* high = sums_[n][2 * i + 1];
          target[8 * i] = {low[x] * rest * half, low[x + 2] * rest * half, high[x] * rest * half,
                           high[x + 2] * rest * half};
        }
      }
    }
  }

 private:
  // bf16 has too few bits for a query or a weight, so each is the sum of two.
  static constexpr bool kSplit = Decoder::kType == DType::kBf16;
  static constexpr int kTerms = kSplit ? 2 : 1;
  static constexpr float kQueryScale = kSplit ? 1 : kFp16QueryScale;
  // How far a score may pass its reference before the sums are rescaled, in bits.
  static constexpr int kSlack = 6;

  __device__ __forceinline__ static void Accumulate(float* sums, const codec::Words<4>& a,
                                                    uint32_t b0, uint32_t b1) {
    cuda::Mma<Decoder::kType>(sums, a, b0, b1, {sums[0], sums[1], sums[2], sums[3]});
  }

  __device__ __forceinline__ static float LogScale(const Tile& tile, int y) {
    if constexpr (!Codec::kTraits.scaled()) return 0;
    float log = 0;
    asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(log) : "f"(fabsf(tile.value_scales[y])));
    return log;
  }

  // Log2 of a weight that is at its reference. fp16 has room above for the slack, and below for
  // small weights. bf16 values span all of fp32's range, so their weights must sum to less than
  // one.
  __device__ __forceinline__ float weight_shift() const {
    return kSplit ? bf16_shift_ : 15 - kSlack;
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

  __device__ __forceinline__ void LoadQueries(const Round& round, uint32_t index, int n) {
    const char* query = round.queries + 2 * kTerms * kDim * index;
#pragma unroll
    for (int i = 0; i < kKeyValues / 8; ++i) {
      if constexpr (kSplit) {
        float x[8];
        LoadVector<8>(query, kKeyValues * t() + 8 * i, DType::kFp32, x);
#pragma unroll
        for (int j = 0; j < 4; ++j) PackTerms(x[2 * j], x[2 * j + 1], queries_[n][4 * i + j]);
      } else {
        const auto pairs = codec::Load<codec::Words<4>>(query + 64 * i + 16 * t());
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          queries_[n][4 * i + j][0] = Decoder::kPairedByFour
                                          ? __byte_perm(pairs.word[j / 2], pairs.word[j / 2 + 2],
                                                        j % 2 == 0 ? 0x5410 : 0x7632)
                                          : pairs.word[j];
        }
      }
    }
  }

  // A weight is a probability times its value's scale. Scales may differ by far more than fp16
  // spans, so weights have a running reference of their own, in the exponent, as scores do. Returns
  // whether either is too low for this lane.
  __device__ __forceinline__ bool Weigh(Tile& tile) const {
    float greatest_odds = 0;
    float greatest_weight = 0;
#pragma unroll
    for (int i = 0; i < 4 * kColumnTiles; ++i) {
      const float log_odds = tile.log_odds[i / 4][i % 4];
      float& log_weight = tile.log_weights[i / 4][i % 4];
      log_weight = log_odds + (LogScale(tile, i / 2 % 2) +
                               (weight_shift() - weight_references_[i / 4][i % 2]));
      greatest_odds = i == 0 ? log_odds : fmaxf(greatest_odds, log_odds);
      greatest_weight = i == 0 ? log_weight : fmaxf(greatest_weight, log_weight);
    }
    return (greatest_odds > kSlack) | (greatest_weight > weight_shift() + kSlack);
  }

  __device__ __forceinline__ void RaiseReferences(const Scores& scores, const Tile& tile) {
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
            fmaxf(before, column_max(fmaxf((upper - reference) + LogScale(tile, 0),
                                           (lower - reference) + LogScale(tile, 1))));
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
  float bf16_shift_;
};

}  // namespace kvcache::internal::attention
