#pragma once

/// @file
/// The choices that an encoder offers, and the description of how a format codes its values.

#include <cstdint>

#include "kvcache/codec/bits.h"
#include "kvcache/quant/tensor.h"

namespace kvcache {

/// Which FP4 (E2M1) code `mxfp4` and `kvfp4` give a value that is halfway between two codes.
enum class Ties : uint8_t {
  kDefault,       ///< The format's own rule: toward zero in `mxfp4`, and away from it in `kvfp4`.
  kEven,          ///< The code whose last bit is 0.
  kTowardZero,    ///< The code of the smaller magnitude.
  kAwayFromZero,  ///< The code of the larger magnitude.
};

/// How many scales an NVFP4 encoder tries for each block. It keeps the one with the least squared
/// error. A read need not know which search was used.
enum class ScaleSearch : uint8_t {
  kNone,      ///< One scale, from the block's largest magnitude.
  kQuick,     ///< Two scales.
  kThorough,  ///< 25 scales, which is several times slower.
};

/// The scale that applies to a whole row, on top of any block scales.
enum class OuterScale : uint8_t {
  kNone,    ///< The format has none.
  kPerRow,  ///< A store computes it from each row, and keeps it in the page.
  kStatic,  ///< The caller gives it to each store and read. The page does not keep it.
};

/// How a format codes its values, and so which planes its pages have.
struct CodecTraits {
  DType code_dtype = DType::kUint8;            ///< The dtype of the plane of codes.
  int code_bits = 8;                           ///< The bits in one value's code.
  OuterScale outer_scale = OuterScale::kNone;  ///< The kind of scale that a whole row has.
  int block_size = 0;                          ///< Values that share a block scale, or 0 for none.
  DType block_scale_dtype = DType::kUint8;     ///< The dtype of the plane of block scales.
  bool refined = false;      ///< Whether each value has two more bits, in a plane of their own.
  bool microscaled = false;  ///< Whether the caller may choose the block size and the `Ties`.
  bool searchable = false;   ///< Whether the caller may choose a `ScaleSearch`.

  /// Whether the format has any scale. One with none keeps plain floats.
  KVCACHE_HD constexpr bool scaled() const {
    return block_size != 0 || outer_scale != OuterScale::kNone;
  }
  /// Whether one non-finite value zeroes its whole row, and not only its block.
  KVCACHE_HD constexpr bool spans_row() const {
    return outer_scale == OuterScale::kPerRow ||
           (outer_scale == OuterScale::kStatic && block_size == 0);
  }
};

// What every codec shares. A codec is a stateless type with:
//   kTraits                          which planes it fills, and how wide they are;
//   RowScale(row_max, rules)         if its outer scale is per row;
//   Encode(x, block_max, scale, rules)  16 finite values to a Chunk;
//   Decode(piece, scale, out)        a Piece to 8 values.
// Arithmetic is IEEE fp32 in the order written, so that the CPU and the GPU give the same bytes.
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
