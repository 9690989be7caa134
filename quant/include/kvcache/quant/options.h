#pragma once

#include <optional>
#include <variant>

#include "absl/status/statusor.h"
#include "kvcache/quant/format.h"
#include "kvcache/quant/tensor.h"

namespace kvcache {

class FaultRecord;

// Where an operation runs and where it reports. On a GPU an operation only enqueues work on
// `stream`: it never allocates, synchronises or reads device memory, so a graph can capture it.
struct Launch {
  Stream stream = nullptr;
  FaultRecord* faults = nullptr;  // On the tensors' device. Without one, faults go unrecorded.
  // Makes a store look for duplicate slots first. On a GPU it needs `faults`.
  bool check_duplicates = false;
  // From sm_90, lets the stream's next kernel start before this one has written, if that kernel is
  // launched with programmatic dependent launch. It saves about a microsecond. Ask for it only if
  // that kernel is one of kvcache's, or calls cudaGridDependencySynchronize before it reads.
  bool release_early = false;
};

// The caller's scale for fp8_static and nvfp4_static, in [1e-30, 1e30]: a number, or a float32
// tensor on the rows' device with one value or one for each head. A value is its code times this.
using Scale = std::variant<std::monostate, double, TensorView>;

// Multiplies each run of `size` values by a matrix, as a row vector: y = x @ matrix.
struct Rotation {
  int size = 0;  // 16, 32, 64 or 128, or 0 for no rotation.
  // [size, size], contiguous and orthogonal. The default is Sylvester's Hadamard over sqrt(size).
  std::optional<TensorView> matrix{};
};

// y / sqrt(mean(y^2) + epsilon) * weight, over a row of at most 4096 values.
struct RmsNorm {
  TensorView weight;  // [dim]
  double epsilon = 1e-6;
};

// Which 2 * pairs values of a row RoPE rotates, and how they pair up. The rest pass through.
enum class RopePairing : uint8_t {
  kAdjacent,  // The last ones, each even value with the next, as in DeepSeek's models.
  kHalves,    // The first ones, value i with value i + pairs, as in Llama and GPT-NeoX.
};

// Rotary position embedding. A position past the tables is a fault.
struct Rope {
  TensorView cos;  // [table positions, pairs], with pairs a multiple of 8: 32 in DeepSeek's models.
  TensorView sin;
  // int32 or int64, on the token axes. The compressor knows its own positions, and takes none.
  std::optional<TensorView> positions{};
  RopePairing pairing = RopePairing::kAdjacent;  // The compressor takes no other.
};

// Evens out channels: a store takes (x - offset) / scale, and a read gives y * scale + offset. Each
// is contiguous float32 of [dim] or [heads, dim], aligned to 16 bytes on a GPU. Offsets are finite,
// and scales in [1e-30, 1e30]. The CPU refuses others; a GPU zeroes that channel and notes a fault.
struct Channels {
  std::optional<TensorView> offset{};
  std::optional<TensorView> scale{};
};

// A row goes through norm, rope, channels and rotation in that order, and is then quantized.
struct EncodeOptions {
  Scale scale{};
  Ties ties = Ties::kDefault;               // mxfp4 and kvfp4.
  ScaleSearch search = ScaleSearch::kNone;  // The nvfp4 formats.
  Rotation rotation{};
  // Output, for FP4 formats: uint8, shaped like the rows with dim / 8 last. Bit k % 8 of byte k / 8
  // is set where the scaled magnitude is under 6.
  std::optional<TensorView> clip_mask{};
  // Their tensors are floats, with contiguous rows aligned to 16 bytes.
  std::optional<RmsNorm> norm{};
  std::optional<Rope> rope{};
  Channels channels{};  // The compressor takes none.
};

struct DecodeOptions {
  Scale scale{};
  Rotation rotation{};  // The rotation to undo. With none, rows come back as they were stored.
  Channels channels{};  // Undone after the rotation. Padding still reads as zeros.
};

// Quantized rows outside pages: one tensor for each plane that the format has.
using Planes = PerPlane<std::optional<TensorView>>;

// What one row has in one plane. A width of 0 means that the format has no such plane.
struct PlaneRow {
  DType dtype = DType::kUint8;
  int64_t width = 0;

  int64_t bytes() const { return width * SizeOf(dtype); }
};

inline constexpr int64_t kMaxDim = int64_t{1} << 20;

// The planes of a row of `dim` values. `block_size` is 0 for the format's own.
KVCACHE_API absl::StatusOr<PerPlane<PlaneRow>> PlaneRowsOf(Format format, int64_t dim,
                                                           int block_size = 0);

// "cpu", "cuda" or "cuda:N".
KVCACHE_API absl::StatusOr<Device> ParseDevice(std::string_view name);

// The inverse of Name, such as "bfloat16".
KVCACHE_API absl::StatusOr<DType> ParseDType(std::string_view name);

// Each takes the lower-case name, such as "fp8_pow2", "toward_zero", "quick" or "halves".
KVCACHE_API absl::StatusOr<Format> ParseFormat(std::string_view name);
KVCACHE_API absl::StatusOr<Ties> ParseTies(std::string_view name);
KVCACHE_API absl::StatusOr<ScaleSearch> ParseScaleSearch(std::string_view name);
KVCACHE_API absl::StatusOr<RopePairing> ParseRopePairing(std::string_view name);

}  // namespace kvcache
