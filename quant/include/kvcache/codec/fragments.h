#pragma once

// Decodes stored rows, in registers, to the pairs of 16-bit floats that tensor cores multiply.
// Fragments<Codec> has:
//   kType                      fp16 or bf16.
//   kUnit                      a value is its fragment times this, and its outer scale or RowScale.
//   Run<kValues>               the stored bits of consecutive values of one row. {} is zeros.
//   Load(start, column)        the run from `column`, given where it starts in each plane.
//   RowScale(start, column)    with no outer scale: what Load divides out of the block scales.
//   AlongRow(run, i)           values [8i, 8i + 8) of a run, paired as kPairedByFour says.
//   AcrossRows(a, b, i)        values [4i, 4i + 4) of two runs, each of `a` paired with `b`'s.

#include "kvcache/codec/row.h"

#if defined(__CUDACC__)

namespace kvcache::codec {

template <class Codec>
struct Fragments;

// The address is aligned to kBytes, or to 16.
template <int kBytes>
struct PackedBytes {
  Words<(kBytes + 3) / 4> words;

  __device__ __forceinline__ static PackedBytes At(const char* address) {
    if constexpr (kBytes == 1) return {{Load<uint8_t>(address)}};
    if constexpr (kBytes == 2) return {{Load<uint16_t>(address)}};
    if constexpr (kBytes > 2) return {Load<decltype(words)>(address)};
  }
  __device__ __forceinline__ uint32_t Word(int i) const { return words.word[i]; }
};

// A word whose low half is half `i` of `a`, and whose high half is the same of `b`.
template <int kBytes>
__device__ __forceinline__ uint32_t PairHalves(const PackedBytes<kBytes>& a,
                                               const PackedBytes<kBytes>& b, int i) {
  return __byte_perm(a.Word(i / 2), b.Word(i / 2), i % 2 == 0 ? 0x5410 : 0x7632);
}

template <DType kStored>
struct Fragments<Plain<kStored>> {
  static constexpr DType kType = kStored;
  static constexpr float kUnit = 1;
  static constexpr bool kPairedByFour = false;  // Pair i is values 2i and 2i + 1, not i and i + 4.

  template <int kValues>
  using Run = PackedBytes<2 * kValues>;

  template <int kDim, int kValues>
  __device__ __forceinline__ static Run<kValues> Load(const RowAddress& start,
                                                      uint32_t /*column*/) {
    return Run<kValues>::At(start.planes[PlaneKind::kCodes]);
  }
  template <int kDim>
  __device__ __forceinline__ static float RowScale(const RowAddress& /*start*/,
                                                   uint32_t /*column*/) {
    return 1;
  }
  template <class Run>
  __device__ __forceinline__ static Words<4> AlongRow(const Run& run, int i) {
    return {{run.Word(4 * i), run.Word(4 * i + 1), run.Word(4 * i + 2), run.Word(4 * i + 3)}};
  }
  template <class Run>
  __device__ __forceinline__ static Words<4> AcrossRows(const Run& a, const Run& b, int i) {
    return {{PairHalves(a, b, 4 * i), PairHalves(a, b, 4 * i + 1), PairHalves(a, b, 4 * i + 2),
             PairHalves(a, b, 4 * i + 3)}};
  }
};

template <>
struct Fragments<Fp8> {
  static constexpr DType kType = DType::kFp16;
  static constexpr float kUnit = 1;
  static constexpr bool kPairedByFour = false;

  template <int kValues>
  using Run = PackedBytes<kValues>;

  template <int kDim, int kValues>
  __device__ __forceinline__ static Run<kValues> Load(const RowAddress& start,
                                                      uint32_t /*column*/) {
    return Run<kValues>::At(start.planes[PlaneKind::kCodes]);
  }
  template <class Run>
  __device__ __forceinline__ static Words<4> AlongRow(const Run& run, int i) {
    return Widen(run.Word(2 * i), run.Word(2 * i + 1));
  }
  template <class Run>
  __device__ __forceinline__ static Words<4> AcrossRows(const Run& a, const Run& b, int i) {
    return Widen(__byte_perm(a.Word(i), b.Word(i), 0x5140),
                 __byte_perm(a.Word(i), b.Word(i), 0x7362));
  }

 private:
  __device__ __forceinline__ static Words<4> Widen(uint32_t low, uint32_t high) {
    return {
        {E4m3x2ToFp16(low), E4m3x2ToFp16(low >> 16), E4m3x2ToFp16(high), E4m3x2ToFp16(high >> 16)}};
  }
};

// Pair i is codes i and i + 4, times 2^-14 and the fp16 pair `scales`. No product is rounded.
__device__ __forceinline__ Words<4> ScaledE2m1Pairs(uint32_t codes, uint32_t scales) {
  // Both have a code in each byte, with its sign in bit 7 and its magnitude in bits 1 to 3. The sum
  // carries each sign up, and the lop3 takes bit 7 from its first operand.
  const uint32_t even = (codes & 0x0F0F0F0F) * 2 + 0x70707070;
  uint32_t odd = 0;
  asm("lop3.b32 %0, %1, %2, 0x80808080, 0xE4;" : "=r"(odd) : "r"(codes), "r"(codes >> 3));
  constexpr uint32_t kE2m1InFp16 = 0x8E008E00;
  return {{MultiplyFp16x2((even << 8) & kE2m1InFp16, scales),
           MultiplyFp16x2((odd << 8) & kE2m1InFp16, scales),
           MultiplyFp16x2(even & kE2m1InFp16, scales), MultiplyFp16x2(odd & kE2m1InFp16, scales)}};
}

// The sign bits of pair i.
__device__ __forceinline__ uint32_t E2m1Signs(uint32_t codes, int i) {
  return (codes << (12 - 4 * i)) & 0x80008000;
}

// Refined codes' magnitudes, times 2^-4. Bytes 0 and 2 of `quarters` refine each half's codes.
// A value is start + width * (quarter + 0.5), and both tables hold the high bytes of fp16s.
__device__ __forceinline__ Words<4> RefinedMagnitudes(uint32_t codes, uint32_t quarters) {
  constexpr uint64_t kStarts = 0x3533312F2D2A2400;  // Times 2^-4.
  constexpr uint64_t kWidths = 0x686664626060605C;  // Times 2^12.
  const uint32_t low = codes & 0x7777;
  const uint32_t high = (codes >> 16) & 0x7777;
  const uint32_t starts[2] = {LookUpBytes(kStarts, low), LookUpBytes(kStarts, high)};
  const uint32_t widths[2] = {LookUpBytes(kWidths, low), LookUpBytes(kWidths, high)};
  // Selector 8 repeats the sign of a table's byte, which is 0.
  const auto pair = [](const uint32_t* bytes, int i) {
    uint32_t halves = 0;
    asm("prmt.b32 %0, %1, %2, %3;"
        : "=r"(halves)
        : "r"(bytes[0]), "r"(bytes[1]), "r"(0x4808 + 0x1010 * i));
    return halves;
  };
  Words<4> pairs;
  KVCACHE_UNROLL
  for (int i = 0; i < 4; ++i) {
    uint32_t centres = 0;  // (quarter + 0.5) * 2^-16, as subnormals.
    asm("lop3.b32 %0, %1, 0x03000300, %2, 0xEA;"
        : "=r"(centres)
        : "r"(quarters << (8 - 2 * i)), "r"(0x00800080));
    asm("fma.rn.f16x2 %0, %1, %2, %3;"
        : "=r"(pairs.word[i])
        : "r"(pair(widths, i)), "r"(centres), "r"(pair(starts, i)));
  }
  return pairs;
}

// As ScaledE2m1Pairs, times 2^-4.
__device__ __forceinline__ Words<4> ScaledRefinedPairs(uint32_t codes, uint32_t quarters,
                                                       uint32_t scales) {
  Words<4> pairs = RefinedMagnitudes(codes, quarters);
  KVCACHE_UNROLL
  for (int i = 0; i < 4; ++i) {
    pairs.word[i] = MultiplyFp16x2(pairs.word[i], scales ^ E2m1Signs(codes, i));
  }
  return pairs;
}

template <bool kRefined>
struct Fragments<Nvfp4Family<OuterScale::kPerRow, kRefined>> {
  static constexpr DType kType = DType::kFp16;
  static constexpr float kUnit = kRefined ? 0x1p-3F : 0x1p7F;
  static constexpr bool kPairedByFour = true;

  template <int kValues>
  struct Run {
    PackedBytes<kValues / 2> codes;
    PackedBytes<(kValues + 15) / 16> scales;
    PackedBytes<kValues / 4> quarters;
  };

  template <int kDim, int kValues>
  __device__ __forceinline__ static Run<kValues> Load(const RowAddress& start,
                                                      uint32_t /*column*/) {
    Run<kValues> run{};
    run.codes = run.codes.At(start.planes[PlaneKind::kCodes]);
    run.scales = run.scales.At(start.planes[PlaneKind::kBlockScales]);
    if constexpr (kRefined) run.quarters = run.quarters.At(start.planes[PlaneKind::kRefinement]);
    return run;
  }
  template <class Run>
  __device__ __forceinline__ static Words<4> AlongRow(const Run& run, int i) {
    const uint32_t two_blocks = Widen(run.scales.Word(0) >> (i / 4 * 16));
    return Decode(run.codes.Word(i),
                  __byte_perm(run.quarters.Word(i / 2), 0, i % 2 == 0 ? 0x1100 : 0x3322),
                  __byte_perm(two_blocks, 0, i / 2 % 2 == 0 ? 0x1010 : 0x3232));
  }
  template <class Run>
  __device__ __forceinline__ static Words<4> AcrossRows(const Run& a, const Run& b, int i) {
    return Decode(
        PairHalves(a.codes, b.codes, i),
        __byte_perm(a.quarters.Word(i / 4), b.quarters.Word(i / 4), 0x4400 + 0x1111 * (i % 4)),
        Widen(__byte_perm(a.scales.Word(0), b.scales.Word(0), 0x40 + 0x11 * (i / 4))));
  }

 private:
  // Times 2^7, which keeps the least product exact and the greatest finite.
  __device__ __forceinline__ static uint32_t Widen(uint32_t two_scales) {
    return MultiplyFp16x2(E4m3x2ToFp16(two_scales), 0x58005800);
  }
  __device__ __forceinline__ static Words<4> Decode(uint32_t codes, uint32_t quarters,
                                                    uint32_t scales) {
    return kRefined ? ScaledRefinedPairs(codes, quarters, scales) : ScaledE2m1Pairs(codes, scales);
  }
};

// E8M0 scales span more than fp16 does, so they are taken relative to the row's greatest. Values
// under 2^-24 of that scale lose bits, and then become zero.
template <>
struct Fragments<Mxfp4> {
  static constexpr DType kType = DType::kFp16;
  static constexpr float kUnit = 0.5F;
  static constexpr bool kPairedByFour = true;

  template <int kValues>
  struct Run {
    PackedBytes<kValues / 2> codes;
    uint32_t scales[(kValues + 31) / 32];  // As fp16, with the row's greatest at 2^15.
  };

  template <int kDim, int kValues>
  __device__ __forceinline__ static Run<kValues> Load(const RowAddress& start, uint32_t column) {
    Run<kValues> run{};
    run.codes = run.codes.At(start.planes[PlaneKind::kCodes]);
    const int bias = 30 - static_cast<int>(GreatestScale<kDim>(start, column));
    KVCACHE_UNROLL
    for (int i = 0; i < (kValues + 31) / 32; ++i) {
      const int scale = codec::Load<uint8_t>(start.planes[PlaneKind::kBlockScales] + i);
      run.scales[i] = max(scale + bias, 0) << 10;
    }
    return run;
  }
  template <int kDim>
  __device__ __forceinline__ static float RowScale(const RowAddress& start, uint32_t column) {
    return FloatOf(GreatestScale<kDim>(start, column) << 23);
  }
  template <class Run>
  __device__ __forceinline__ static Words<4> AlongRow(const Run& run, int i) {
    return ScaledE2m1Pairs(run.codes.Word(i), run.scales[i / 4] * 0x10001);
  }
  template <class Run>
  __device__ __forceinline__ static Words<4> AcrossRows(const Run& a, const Run& b, int i) {
    return ScaledE2m1Pairs(PairHalves(a.codes, b.codes, i), b.scales[0] * 0x10000 + a.scales[0]);
  }

 private:
  // A comparison of 16-bit halves is decided by their high bytes.
  template <int kDim>
  __device__ __forceinline__ static uint32_t GreatestScale(const RowAddress& start,
                                                           uint32_t column) {
    const auto scales =
        PackedBytes<kDim / 32>::At(start.planes[PlaneKind::kBlockScales] - column / 32);
    uint32_t greatest = __vmaxu2(scales.Word(0), scales.Word(0) << 8);
    if constexpr (kDim > 128) {
      greatest = __vmaxu2(greatest, __vmaxu2(scales.Word(1), scales.Word(1) << 8));
    }
    return max(greatest, greatest << 16) >> 24;
  }
};

}  // namespace kvcache::codec

#endif
