#ifndef KVCACHE_C_OPTIONS_H_
#define KVCACHE_C_OPTIONS_H_

/**
 * @file
 * The arguments that kernels share: the launch, the options for quantizing and dequantizing, and
 * the planes of quantized rows.
 */

#include "kvcache/c/fault_record.h"
#include "kvcache/c/tensor.h"

/* NOLINTBEGIN(modernize-*, performance-enum-size) */
KVCACHE_C_BEGIN

/**
 * The stream that an operation runs on, and where it reports bad input. A null pointer to a launch
 * is the same as a zeroed one: the legacy default stream, and no fault record.
 */
typedef struct {
  size_t size; /**< The `sizeof` of this struct. */
  /** A `cudaStream_t`. Null is the legacy default stream. The CPU back end ignores it. */
  void* stream;
  /**
   * The record that counts faults, on the tensors' device. With null they go unrecorded, except
   * that a call on a cache uses the cache's record.
   */
  kvcache_fault_record* faults;
  /**
   * Flag: a store first looks for repeated slots, with one more kernel. The CPU refuses them. A GPU
   * counts them, and so needs a fault record.
   */
  int64_t check_duplicates;
  /**
   * Flag: from sm_90, the stream's next kernel may start before this one has written, through
   * programmatic dependent launch (PDL). Set it only if that next kernel is one of kvcache's, is
   * launched without PDL, or calls `cudaGridDependencySynchronize` before it reads.
   */
  int64_t release_early;
} kvcache_launch;

/**
 * How rows are transformed and quantized. A row goes through RMSNorm, RoPE, the channel tables and
 * the rotation, in that order, and is then quantized. Every pointer may be null, and a zeroed
 * struct asks for none of the four. Each of the four needs a `dim` that is a multiple of 16. The
 * tensors are on the rows' device.
 *
 * Pages do not record the static scale, the rotation or the channel tables. Pass the same ones to a
 * read, in `kvcache_decode_options`.
 */
typedef struct {
  size_t size; /**< The `sizeof` of this struct. */
  /**
   * The static scale, from 1e-30 to 1e30: a value is its code times this. "fp8_static" and
   * "nvfp4_static" need one, and other formats refuse one. 0 for none.
   */
  double scale;
  /** Replaces `scale` if not null: float32, with one value or one for each head. */
  const kvcache_tensor_view* scale_tensor;
  /**
   * Multiplies each run of this many values by an orthogonal matrix, as `y = x @ matrix`. It is 16,
   * 32, 64 or 128, and must divide `dim`. 0 for no rotation.
   */
  int64_t rotation;
  /**
   * Contiguous floats of `[rotation, rotation]`, aligned to 16 bytes on a GPU. Null for Sylvester's
   * Hadamard matrix over `sqrt(rotation)`.
   */
  const kvcache_tensor_view* rotation_matrix;
  /**
   * How "mxfp4" and "kvfp4" round a value halfway between two codes: "even", "toward_zero" or
   * "away_from_zero". Null for the format's own rule.
   */
  const char* ties;
  /**
   * For the NVFP4 formats, searches for each block's scale with the least squared error: "quick"
   * tries 2 scales, and "thorough" 25. Null for no search.
   */
  const char* search;
  /**
   * An output, for plain FP4 formats: uint8, shaped like the rows but with `dim / 8` last. Bit
   * `k % 8` of byte `k / 8` is set if value `k` has a scaled magnitude under 6.
   */
  const kvcache_tensor_view* clip_mask;
  /**
   * Floats of `[dim]`, which turn on RMSNorm: `y / sqrt(mean(y * y) + epsilon) * weight`. It takes
   * rows of up to 4,096 values. On a GPU the weights are aligned to 16 bytes.
   */
  const kvcache_tensor_view* norm_weight;
  /** The epsilon of RMSNorm, at most 1. 0 for 1e-6. */
  double norm_epsilon;
  /**
   * RoPE's cosines: floats of `[table positions, pairs]`, where `pairs` is a multiple of 8. RoPE
   * rotates `2 * pairs` values of a row, and the rest pass through. The table's rows are
   * contiguous, and on a GPU aligned to 16 bytes.
   */
  const kvcache_tensor_view* rope_cos;
  /** RoPE's sines, with the shape, dtype and strides of `rope_cos`. Give both or neither. */
  const kvcache_tensor_view* rope_sin;
  /**
   * Each token's position for RoPE: int32 or int64, in the shape of the rows' token axes. A
   * position past the tables is a bad index. RoPE needs it, except in the compressor, which refuses
   * it.
   */
  const kvcache_tensor_view* positions;
  /**
   * Subtracted from each row, as in `(x - offset) / scale`. Finite, contiguous float32 of `[dim]`
   * or `[heads, dim]`, aligned to 16 bytes on a GPU.
   */
  const kvcache_tensor_view* channel_offset;
  /**
   * Divides each row, as in `(x - offset) / scale`. It is laid out like `channel_offset`, with
   * values from 1e-30 to 1e30. The CPU refuses others, and a GPU zeroes that channel and counts a
   * fault.
   */
  const kvcache_tensor_view* channel_scale;
  /**
   * Which values RoPE pairs. Null or "adjacent" takes the row's last values, each even one with the
   * next, as in DeepSeek's models. "halves" takes the first ones, value `i` with value `i + pairs`,
   * as in Llama. Leave it null if there is no RoPE.
   */
  const char* rope_pairing;
} kvcache_encode_options;

/**
 * What a read must undo: the static scale, rotation and channel tables that the rows were stored
 * with, from `kvcache_encode_options`. Together they are called a coding. Every pointer may be
 * null, and a zeroed struct undoes nothing. For a read, the tensors are on the rows' device.
 */
typedef struct {
  size_t size; /**< The `sizeof` of this struct. */
  /**
   * The static scale, from 1e-30 to 1e30, which "fp8_static" and "nvfp4_static" need and other
   * formats refuse. 0 for none.
   */
  double scale;
  /** Replaces `scale` if not null: float32, with one value or one for each head. */
  const kvcache_tensor_view* scale_tensor;
  /** The size of the rotation to undo: 16, 32, 64 or 128. With 0, none is undone. */
  int64_t rotation;
  /** The `[rotation, rotation]` matrix that the store used. Null for the Hadamard matrix. */
  const kvcache_tensor_view* rotation_matrix;
  /**
   * Added last, as in `y * scale + offset`. Contiguous float32 of `[dim]` or `[heads, dim]`,
   * aligned to 16 bytes on a GPU. Padding still reads as zeros.
   */
  const kvcache_tensor_view* channel_offset;
  /** Multiplies each row once its rotation is undone. It is laid out like `channel_offset`. */
  const kvcache_tensor_view* channel_scale;
} kvcache_decode_options;

/**
 * The kinds of plane. A plane is one part of every quantized row, and each format has only some of
 * them.
 */
enum {
  /** The quantized values. Every format has this plane. */
  KVCACHE_PLANE_CODES = 0,
  /** A scale for each block of values, such as 16 in NVFP4. */
  KVCACHE_PLANE_BLOCK_SCALES = 1,
  /** One float32 scale for each row. */
  KVCACHE_PLANE_ROW_SCALES = 2,
  /** Two more bits for each value, in "nvfp4_refined". */
  KVCACHE_PLANE_REFINEMENT = 3,
  /** A row's last values, which some DeepSeek formats keep in bf16. */
  KVCACHE_PLANE_TAIL = 4
};

/**
 * Quantized rows outside pages, as one tensor for each plane. Give exactly the planes that the
 * format has, and leave the others null. `kvcache_plane_shape_of` gives their dtypes and shapes. A
 * plane with a one-byte dtype may also be uint8.
 */
typedef struct {
  size_t size; /**< The `sizeof` of this struct. */
  /** The quantized values: the rows' leading axes, and then the codes of one row. */
  const kvcache_tensor_view* codes;
  /** The rows' leading axes, and then a scale for each block of a row. */
  const kvcache_tensor_view* block_scales;
  /** One float32 scale for each row, in the shape of the rows' leading axes. */
  const kvcache_tensor_view* row_scales;
  /** For "nvfp4_refined": uint8, with the rows' leading axes and then `dim / 4`. */
  const kvcache_tensor_view* refinement;
  /** The values that stay unquantized: bf16, with the rows' leading axes and then 64. */
  const kvcache_tensor_view* tail;
} kvcache_planes;

KVCACHE_C_END
/* NOLINTEND(modernize-*, performance-enum-size) */

#endif /* KVCACHE_C_OPTIONS_H_ */
