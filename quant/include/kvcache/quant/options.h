#pragma once

/// @file
/// The options that operations share: the stream and fault record of a launch, and the steps that
/// are fused into quantizing and dequantizing. It also has the parsers of option names.

#include <optional>
#include <variant>

#include "absl/status/statusor.h"
#include "kvcache/quant/format.h"
#include "kvcache/quant/tensor.h"

namespace kvcache {

class FaultRecord;

/// The stream that an operation runs on, and where it reports bad input.
///
/// On a GPU an operation only enqueues work. It never allocates, synchronises or reads device
/// memory from the host, so a CUDA graph can capture it. On the CPU it finishes before it returns.
struct Launch {
  Stream stream = nullptr;  ///< A stream of the tensors' device. Null is the legacy default stream.
  /// Where the operation counts bad input, or null to count nothing. The record must be on the
  /// tensors' device, and must outlive the enqueued work.
  FaultRecord* faults = nullptr;
  /// Makes a store first look for slots that it was given twice. The CPU then refuses them with
  /// `kInvalidArgument`. A GPU runs one more kernel and counts them in `faults`, which it then
  /// needs.
  bool check_duplicates = false;
  /// From sm_90, lets the stream's next kernel start before this one has written its output, if
  /// that kernel uses programmatic dependent launch (PDL). It saves about a microsecond.
  ///
  /// Set it only if the next kernel is one of kvcache's, is launched without PDL, or calls
  /// `cudaGridDependencySynchronize` before it reads.
  bool release_early = false;
};

/// The static scale that the caller chooses for `fp8_static` and `nvfp4_static`. A decoded value is
/// its code, times any block scale, times this scale.
///
/// It is empty, a number, or a contiguous float32 tensor on the rows' device with one value or one
/// for each head. Values lie in `[1e-30, 1e30]`, or the call fails with `kInvalidArgument`. For a
/// bad value in a GPU tensor, the kernel zeroes the row and counts a fault instead.
using Scale = std::variant<std::monostate, double, TensorView>;

/// An orthogonal rotation that spreads outliers before quantizing. Each run of `size` values in a
/// row is multiplied by a matrix, as a row vector: `y = x @ matrix`.
struct Rotation {
  int size = 0;  ///< 16, 32, 64 or 128, which must divide the row's width, or 0 for no rotation.
  /// A contiguous bf16, fp16 or fp32 `[size, size]` on the rows' device, aligned to 16 bytes on a
  /// GPU. The caller makes sure that it is orthogonal. The default is Sylvester's Hadamard matrix
  /// over `sqrt(size)`.
  std::optional<TensorView> matrix{};
};

/// RMSNorm of each row: `y / sqrt(mean(y^2) + epsilon) * weight`. The row's width must be a
/// multiple of 16, and at most 4096.
struct RmsNorm {
  /// bf16, fp16 or fp32 `[dim]`, shared by all heads. Contiguous, and aligned to 16 bytes on a GPU.
  TensorView weight;
  double epsilon = 1e-6;  ///< Added to the mean square. From 0 to 1.
};

/// Which `2 * pairs` values of a row RoPE rotates, and how they pair up. The other values pass
/// through unchanged.
enum class RopePairing : uint8_t {
  /// The row's last values, each even one with the next (interleaved), as in DeepSeek's models.
  kAdjacent,
  /// The row's first values, value `i` with value `i + pairs`, as in Llama and GPT-NeoX.
  kHalves,
};

/// Rotary position embedding (RoPE) from the caller's tables. A pair `(a, b)` becomes
/// `(a * cos - b * sin, a * sin + b * cos)`. The row's width must be a multiple of 16.
///
/// For a position past the tables, the CPU returns `kOutOfRange` and a GPU counts a fault.
struct Rope {
  /// The cosines: bf16, fp16 or fp32 `[table positions, pairs]`, with contiguous rows that are
  /// aligned to 16 bytes on a GPU. `pairs` is a multiple of 8 up to `dim / 2`: 32 in DeepSeek's
  /// models.
  TensorView cos;
  TensorView sin;  ///< The sines, with the dtype, shape and strides of `cos`.
  /// Each token's position: int32 or int64, in the shape of the rows' token axes. Stores and
  /// `Quantize` need it. The compressor computes its own positions, and refuses these.
  std::optional<TensorView> positions{};
  /// Which values are rotated. The compressor takes only `RopePairing::kAdjacent`.
  RopePairing pairing = RopePairing::kAdjacent;
};

/// An offset and a scale for each channel, which even out outlier channels. A store quantizes
/// `(x - offset) / scale`, and a read gives `y * scale + offset`.
///
/// Each table is contiguous float32 of `[dim]` or `[heads, dim]` on the rows' device, aligned to 16
/// bytes on a GPU, with `dim` a multiple of 16. For a value out of range, the CPU returns
/// `kInvalidArgument`, and a GPU zeroes that channel and counts a fault.
struct Channels {
  /// Finite float32 offsets, `[dim]` or `[heads, dim]`. With none, every offset is 0.
  std::optional<TensorView> offset{};
  /// Float32 scales in `[1e-30, 1e30]`, `[dim]` or `[heads, dim]`. With none, every scale is 1.
  std::optional<TensorView> scale{};
};

/// How rows are quantized. In one kernel, a row goes through `norm`, `rope`, `channels` and
/// `rotation` in that order, and is then quantized.
///
/// An option that the format does not take fails the call with `kInvalidArgument`.
struct EncodeOptions {
  /// The static scale. `fp8_static` and `nvfp4_static` need one, and no other format takes one.
  Scale scale{};
  /// How a value halfway between two FP4 codes is rounded. Only for `mxfp4` and `kvfp4`.
  Ties ties = Ties::kDefault;
  /// How many scales to try for each block, keeping the one with the least squared error. Only for
  /// the NVFP4 formats.
  ScaleSearch search = ScaleSearch::kNone;
  Rotation rotation{};  ///< The rotation to apply last. The default is none.
  /// An optional output that marks unclipped values, for FP4 formats with no bf16 tail. It is
  /// uint8, shaped like the rows but with `dim / 8` last. Bit `k % 8` of byte `k / 8` is set if the
  /// scaled magnitude of value `k` is under 6, the largest FP4 code.
  std::optional<TensorView> clip_mask{};
  std::optional<RmsNorm> norm{};  ///< RMSNorm to apply first, if any.
  std::optional<Rope> rope{};     ///< RoPE to apply after the norm, if any.
  /// Channel offsets and scales to apply after RoPE. The compressor takes none.
  Channels channels{};
};

/// How rows are dequantized. Quantized data does not record its static scale, rotation or channels,
/// so repeat here those of the `EncodeOptions` that it was stored with.
struct DecodeOptions {
  /// The static scale. `fp8_static` and `nvfp4_static` need one, and no other format takes one.
  Scale scale{};
  /// The rotation to undo, by its transpose. With none, rows come back rotated as they were stored.
  Rotation rotation{};
  /// The channel offsets and scales to undo, after the rotation. Padding still reads as zeros.
  Channels channels{};
};

/// Quantized rows outside pages: one tensor for each plane that the format has, indexed by
/// `PlaneKind`. The other planes are empty.
using Planes = PerPlane<std::optional<TensorView>>;

/// The size of one row's part of one plane.
struct PlaneRow {
  DType dtype = DType::kUint8;  ///< The type of the elements. FP4 codes are two to a uint8.
  int64_t width = 0;            ///< Elements in a row, or 0 if the format has no such plane.

  /// Returns the bytes that one row takes in the plane.
  int64_t bytes() const { return width * SizeOf(dtype); }
};

/// The most values in a row.
inline constexpr int64_t kMaxDim = int64_t{1} << 20;

/// Returns the dtype and width of each plane for a row of `dim` values. `block_size` is 0 for the
/// format's own; `mxfp4` and `kvfp4` also take 16, 32, 64 or 128.
///
/// Fails with `kInvalidArgument` for any other block size, or unless `dim` is from 1 to `kMaxDim`,
/// a multiple of any block size, and the format's fixed width if it has one.
KVCACHE_API absl::StatusOr<PerPlane<PlaneRow>> PlaneRowsOf(Format format, int64_t dim,
                                                           int block_size = 0);

/// Parses "cpu", "cuda" (GPU 0) or "cuda:N", without checking that the GPU exists. Any other name
/// is `kInvalidArgument`.
KVCACHE_API absl::StatusOr<Device> ParseDevice(std::string_view name);

/// Parses a name that `Name(DType)` returns, such as "bfloat16". Any other name is
/// `kInvalidArgument`.
KVCACHE_API absl::StatusOr<DType> ParseDType(std::string_view name);

/// Parses a format's lower-case name, such as "fp8_pow2". Any other name is `kInvalidArgument`,
/// with a message that lists the formats.
KVCACHE_API absl::StatusOr<Format> ParseFormat(std::string_view name);

/// Parses "default", "even", "toward_zero" or "away_from_zero". Any other name is
/// `kInvalidArgument`.
KVCACHE_API absl::StatusOr<Ties> ParseTies(std::string_view name);

/// Parses "none", "quick" or "thorough". Any other name is `kInvalidArgument`.
KVCACHE_API absl::StatusOr<ScaleSearch> ParseScaleSearch(std::string_view name);

/// Parses "adjacent" or "halves". Any other name is `kInvalidArgument`.
KVCACHE_API absl::StatusOr<RopePairing> ParseRopePairing(std::string_view name);

}  // namespace kvcache
