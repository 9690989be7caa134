#pragma once

// What every codec shares. A codec is a stateless type with:
//   kTraits                          which planes it fills, and how wide they are;
//   RowScale(row_max, rules)         if its outer scale is per row;
//   Encode(x, block_max, scale, rules)  16 finite values to a Chunk;
//   Decode(piece, scale, out)        a Piece to 8 values.
// Arithmetic is IEEE fp32 in the order written, so that the CPU and the GPU give the same bytes.

#include <cstdint>

#include "kvcache/codec/bits.h"
#include "kvcache/quant/tensor.h"

namespace kvcache {

// Which E2M1 code a value halfway between two gets. kDefault is the format's own rule.
enum class Ties : uint8_t { kDefault, kEven, kTowardZero, kAwayFromZero };

// How many block scales an NVFP4 encoder tries: 1, 2 or 25.
enum class ScaleSearch : uint8_t { kNone, kQuick, kThorough };

// The scale above the block scales: none, found from each row and stored, or given by the caller.
enum class OuterScale : uint8_t { kNone, kPerRow, kStatic };

struct CodecTraits {
  DType code_dtype = DType::kUint8;
  int code_bits = 8;
  OuterScale outer_scale = OuterScale::kNone;
  int block_size = 0;  // Values that share a block scale, or 0.
  DType block_scale_dtype = DType::kUint8;
  bool refined = false;      // Two more bits a value, in a plane of their own.
  bool microscaled = false;  // The block size and the tie rule are options.
  bool searchable = false;

  KVCACHE_HD constexpr bool scaled() const {
    return block_size != 0 || outer_scale != OuterScale::kNone;
  }
  // Whether one non-finite value zeroes its whole row, and not only its block.
  KVCACHE_HD constexpr bool spans_row() const {
    return outer_scale == OuterScale::kPerRow ||
           (outer_scale == OuterScale::kStatic && block_size == 0);
  }
};

namespace codec {

inline constexpr int kChunkValues = 16;  // The unit of encoding.
inline constexpr int kPieceValues = 8;   // The unit of decoding: one 16-byte store of bf16.

struct Rules {
  Ties ties = Ties::kDefault;
  ScaleSearch search = ScaleSearch::kNone;
};

template <int kCodeBits, int kValues>
struct Encoded {
  Words<kCodeBits * kValues / 32> codes{};
  uint32_t block_scale = 0;  // Its bits as stored.
  uint32_t refinement = 0;
  float multiplier = 0;  // What Encode scaled the values by. Not stored.
};

template <int kCodeBits>
using Chunk = Encoded<kCodeBits, kChunkValues>;
template <int kCodeBits>
using Piece = Encoded<kCodeBits, kPieceValues>;

}  // namespace codec
}  // namespace kvcache
