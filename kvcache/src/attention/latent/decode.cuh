#pragma once

// Decodes a warp's 16 rows of a step into a tile. Each decoder loads a lane's share of a row, and
// later stores it, so that the loads of several rows are in flight together.

#include "attention/latent/tiles.cuh"

namespace kvcache::internal::attention::latent {

// What a lane knows of its place in every row.
template <uint32_t kKeyDim>
struct Seat {
  static constexpr bool kWide = kKeyDim == kWideKeyDim;

  RowCoding coding;
  uint32_t j = threadIdx.x % 8;

  // A tail is the last 64 values, which have no codes. Its runs still load bytes of the row.
  __device__ __forceinline__ bool HasRun(uint32_t half) const {
    return kWide || half == 0 || j < 6 || coding.to_tail == 0;
  }
  __device__ __forceinline__ uint32_t RunColumn(uint32_t half) const {
    return half * kHalfDim + 32 * j;
  }
  __device__ __forceinline__ uint32_t last_column() const { return kKeyDim - 64 + 8 * j; }
};

// The place came through shared memory, so the compiler cannot tell that it is global.
template <class T>
__device__ __forceinline__ T LoadFrom(const RowPlace& row, int32_t offset) {
  const char* address = row.codes + offset;
  __builtin_assume(__isGlobal(address));
  return codec::Load<T>(address);
}

template <uint32_t kKeyDim>
struct Bf16Decoder {
  static constexpr uint32_t kRowsInFlight = 2;
  static constexpr float kUnit = 1;
  codec::Words<4> pieces[kKeyDim / 64];

  __device__ __forceinline__ void Load(const Seat<kKeyDim>& seat, const RowPlace& row) {
#pragma unroll
    for (uint32_t i = 0; i < kKeyDim / 64; ++i) {
      pieces[i] = LoadFrom<codec::Words<4>>(row, 128 * i + 16 * seat.j);
    }
  }
  __device__ __forceinline__ void Store(const Seat<kKeyDim>& seat, Tile& tile, uint32_t row) const {
#pragma unroll
    for (uint32_t i = 0; i < kKeyDim / 64; ++i) {
      tile.StorePiece(row, i, seat.j, PairsOfBf16(pieces[i]));
    }
  }
};

template <uint32_t kKeyDim>
struct E4m3Decoder {
  static constexpr uint32_t kRowsInFlight = 3;
  static constexpr float kUnit = 1;
  codec::Words<4> codes[2][2];
  uint32_t scales[2];
  codec::Words<4> last;  // A tail, or the codes of a wide row that has none.

  __device__ __forceinline__ void Load(const Seat<kKeyDim>& seat, const RowPlace& row) {
#pragma unroll
    for (uint32_t half = 0; half < 2; ++half) {
      const uint32_t column = seat.RunColumn(half);
      const uint32_t block = column >> seat.coding.block_shift;
      codes[half][0] = LoadFrom<codec::Words<4>>(row, column);
      codes[half][1] = LoadFrom<codec::Words<4>>(row, column + 16);
      if (seat.coding.scale_bytes == 1)
        scales[half] = LoadFrom<uint8_t>(row, row.to_block_scales + block);
      if (seat.coding.scale_bytes == 4) {
        scales[half] = LoadFrom<uint32_t>(row, row.to_block_scales + 4 * block);
      }
    }
    if (seat.coding.to_tail != 0) {
      last = LoadFrom<codec::Words<4>>(row, seat.coding.to_tail + 16 * seat.j);
    } else if (seat.kWide) {
      const auto piece = LoadFrom<codec::Words<2>>(row, seat.last_column());
      last = {{piece.word[0], piece.word[1]}};
    }
  }

  __device__ __forceinline__ void Store(const Seat<kKeyDim>& seat, Tile& tile, uint32_t row) const {
#pragma unroll
    for (uint32_t half = 0; half < 2; ++half) {
      const uint32_t bits = scales[half];
      const float scale = seat.coding.scale_bytes == 0   ? 1
                          : seat.coding.scale_bytes == 1 ? codec::FromE8m0(bits)
                                                         : codec::FloatOf(bits);
      Pairs pieces[4];
#pragma unroll
      for (int t = 0; t < 4; ++t) {
        const uint32_t* words = codes[half][t / 2].word + t % 2 * 2;
        pieces[t] = Scaled(PairsOfE4m3(words[0], words[1]), ToBf16Pair(scale, scale));
      }
      if (seat.HasRun(half)) tile.StoreRun(row, half, seat.j, pieces);
    }
    if (seat.coding.to_tail != 0) {
      tile.StorePiece(row, kKeyDim / 64 - 1, seat.j, PairsOfBf16(last));
    } else if (seat.kWide) {
      tile.StorePiece(row, 8, seat.j, PairsOfE4m3(last.word[0], last.word[1]));
    }
  }
};

// E2M1 codes under E4M3 block scales. Unless they are refined, bf16 holds their products exactly.
template <uint32_t kKeyDim, bool kRefined>
struct E2m1Decoder {
  static constexpr uint32_t kRowsInFlight = kRefined ? 3 : 4;
  static constexpr float kUnit = 0x1p8F;  // So that the greatest scale, made up for, is finite.
  codec::Words<4> codes[2];
  uint32_t scales[2];
  codec::Words<2> quarters[2];
  codec::Words<4> last;  // A tail, or a wide row's codes, scale and quarters.

  __device__ __forceinline__ void Load(const Seat<kKeyDim>& seat, const RowPlace& row) {
#pragma unroll
    for (uint32_t half = 0; half < 2; ++half) {
      const uint32_t column = seat.RunColumn(half);
      codes[half] = LoadFrom<codec::Words<4>>(row, column / 2);
      scales[half] = LoadFrom<uint16_t>(row, row.to_block_scales + column / 16);
      if (kRefined) quarters[half] = LoadFrom<codec::Words<2>>(row, row.to_refinement + column / 4);
    }
    if (seat.kWide) {
      const uint32_t column = seat.last_column();
      last.word[0] = LoadFrom<uint32_t>(row, column / 2);
      last.word[1] = LoadFrom<uint8_t>(row, row.to_block_scales + column / 16);
      if (kRefined) last.word[2] = LoadFrom<uint16_t>(row, row.to_refinement + column / 4);
    } else if (!kRefined && seat.coding.to_tail != 0) {
      last = LoadFrom<codec::Words<4>>(row, seat.coding.to_tail + 16 * seat.j);
    }
  }

  __device__ __forceinline__ void Store(const Seat<kKeyDim>& seat, Tile& tile, uint32_t row) const {
#pragma unroll
    for (uint32_t half = 0; half < 2; ++half) {
      const uint32_t factors = FactorsOf(scales[half]);
      Pairs pieces[4];
#pragma unroll
      for (int t = 0; t < 4; ++t) {
        pieces[t] = Decode(codes[half].word[t],
                           __byte_perm(quarters[half].word[t / 2], 0, t % 2 == 0 ? 0x1100 : 0x3322),
                           __byte_perm(factors, 0, t < 2 ? 0x1010 : 0x3232));
      }
      if (seat.HasRun(half)) tile.StoreRun(row, half, seat.j, pieces);
    }
    if (seat.kWide) {
      tile.StorePiece(row, 8, seat.j,
                      Decode(last.word[0], __byte_perm(last.word[2], 0, 0x1100),
                             FactorsOf(last.word[1] * 0x101)));
    } else if (!kRefined && seat.coding.to_tail != 0) {
      tile.StorePiece(row, 7, seat.j, Scaled(PairsOfBf16(last), Bf16Power(-8)));
    }
  }

 private:
  // A block scale has no sign, and 4 bits: as fp16, shifted, it is bf16 times 2^-112.
  __device__ __forceinline__ static uint32_t FactorsOf(uint32_t two_scales) {
    const uint32_t scales = MultiplyBf16x2(codec::E4m3x2ToFp16(two_scales) >> 3, Bf16Power(112));
    return MultiplyBf16x2(scales, Bf16Power((kRefined ? 116 : 126) - 8));
  }
  __device__ __forceinline__ static Pairs Decode(uint32_t piece, uint32_t its_quarters,
                                                 uint32_t factors) {
    return kRefined ? PairsOfRefined(piece, its_quarters, factors)
                    : Scaled(PairsOfE2m1(piece), factors);
  }
};

__device__ __forceinline__ RowCoding AwaitFound(uint32_t count, const Shared& shared) {
  const FinderTurn finder{count};
  finder.Of(shared.found).Wait(finder.parity());
  return shared.found_rows[finder.stage()].coding;
}

// The block's steps from `count` on, for as long as they have this decoder. A step waits for room
// only once its first loads are on their way.
template <class RowDecoder, uint32_t kKeyDim>
__device__ __forceinline__ void DecodeWhileAlike(uint32_t steps, uint32_t& count, RowCoding& coding,
                                                 Shared& shared) {
  // Or the compiler would keep every decoder's addresses in registers at once.
  uint32_t thread = threadIdx.x;
  asm volatile("" : "+r"(thread));
  const Decoder decoder = coding.decoder;
#pragma unroll 1
  do {
    const Turn turn{count};
    const FinderTurn finder{count};
    const FoundRows& found = shared.found_rows[finder.stage()];
    const Seat<kKeyDim> seat{coding, thread % 8};
    constexpr uint32_t kAhead = RowDecoder::kRowsInFlight;
    RowPlace places[4];
    RowDecoder rows[4] = {};
#pragma unroll
    for (uint32_t pass = 0; pass < kAhead; ++pass) places[pass] = found.places[RowOf(thread, pass)];
#pragma unroll
    for (uint32_t pass = 0; pass < kAhead; ++pass) rows[pass].Load(seat, places[pass]);
    RowTerms terms = found.terms[thread / 2 % kStepRows];
    terms.scale *= RowDecoder::kUnit;
    turn.Of(shared.emptied).Wait(turn.parity() ^ 1);
    if (thread % 2 == 0) shared.terms[turn.stage()][thread / 2 % kStepRows] = terms;
#pragma unroll
    for (uint32_t pass = 0; pass < 4; ++pass) {
      rows[pass].Store(seat, shared.rows[turn.stage()], RowOf(thread, pass));
      if (pass + kAhead < 4)
        rows[pass + kAhead].Load(seat, found.places[RowOf(thread, pass + kAhead)]);
    }
    cuda::PublishToWgmma();
    turn.Of(shared.filled).Arrive();
    finder.Of(shared.taken).Arrive();
    if (++count == steps) return;
    coding = AwaitFound(count, shared);
  } while (coding.decoder == decoder);
}

// The whole work of the decoding warpgroup.
template <uint32_t kKeyDim>
__device__ __forceinline__ void DecodeSteps(Shared& shared) {
  uint32_t steps = 0;
  shared.line.ForEachSegment([&](const TokenSegment& segment) { steps += segment.steps; });
  if (steps == 0) return;
  RowCoding coding = AwaitFound(0, shared);
#pragma unroll 1
  for (uint32_t count = 0; count < steps;) {
    if (coding.decoder == Decoder::kE2m1) {
      DecodeWhileAlike<E2m1Decoder<kKeyDim, false>, kKeyDim>(steps, count, coding, shared);
    } else if (coding.decoder == Decoder::kRefined) {
      DecodeWhileAlike<E2m1Decoder<kKeyDim, true>, kKeyDim>(steps, count, coding, shared);
    } else if (coding.decoder == Decoder::kE4m3) {
      DecodeWhileAlike<E4m3Decoder<kKeyDim>, kKeyDim>(steps, count, coding, shared);
    } else {
      DecodeWhileAlike<Bf16Decoder<kKeyDim>, kKeyDim>(steps, count, coding, shared);
    }
  }
}

}  // namespace kvcache::internal::attention::latent
