#pragma once

/// @file
/// The storage formats, and the planes that a stored row is made of. A row is one head of one
/// token. A plane is one part of every row, such as its codes or its scales.

#include <array>
#include <cstdint>
#include <string_view>

#include "kvcache/codec/fp8.h"
#include "kvcache/codec/mx.h"
#include "kvcache/codec/nvfp4.h"
#include "kvcache/codec/plain.h"

namespace kvcache {

/// How a format arranges its bytes in a page. The defaults describe a plain format: it takes any
/// width, quantizes every value, and keeps each plane apart. DeepSeek's formats depart from them.
struct Packing {
  int dim = 0;  ///< The only row width that the format takes, or 0 for any.
  /// How many values at the end of a row stay bf16. They are stored after the row's codes and any
  /// inline scales.
  int tail = 0;
  /// Whether each row's block scales directly follow its codes. If not, they form a separate plane,
  /// which has zeros for the blocks of the tail.
  bool inline_scales = false;
  int page_multiple = 16;  ///< A page's size is rounded up to a multiple of this many bytes.
};

/// The one list of formats. It calls `X` with each format's enumerator, name, codec and packing.
/// Add formats only at the end, because the order is ABI.
// clang-format off
#define KVCACHE_FORMATS(X)                                                            \
  X(kFp8,           "fp8",             Fp8,          Packing())                       \
  X(kFp8Pow2,       "fp8_pow2",        Fp8Pow2,      Packing())                       \
  X(kFp8Static,     "fp8_static",      Fp8Static,    Packing())                       \
  X(kBf16,          "bf16",            Bf16,         Packing())                       \
  X(kFp16,          "fp16",            Fp16,         Packing())                       \
  X(kFp32,          "fp32",            Fp32,         Packing())                       \
  X(kNvfp4,         "nvfp4",           Nvfp4,        Packing())                       \
  X(kNvfp4Static,   "nvfp4_static",    Nvfp4Static,  Packing())                       \
  X(kNvfp4Refined,  "nvfp4_refined",   Nvfp4Refined, Packing())                       \
  X(kMxfp4,         "mxfp4",           Mxfp4,        Packing())                       \
  X(kKvfp4,         "kvfp4",           Kvfp4,        Packing())                       \
  X(kMlaFp8,        "mla_fp8",         Fp8Mla,       (Packing{576, 64, true}))        \
  X(kDsv4Fp8,       "dsv4_fp8",        Fp8Dsv4,      (Packing{512, 64, false, 576}))  \
  X(kDsv4Nvfp4,     "dsv4_nvfp4",      Nvfp4Dsv4,    (Packing{512, 64}))              \
  X(kDsv41Fp8,      "dsv41_fp8",       Fp8Dsv41,     (Packing{512, 0, true}))         \
  X(kDsv41Fp4,      "dsv41_fp4",       Fp4Dsv41,     (Packing{512, 0, true}))         \
  X(kDsv41Fp8Split, "dsv41_fp8_split", Fp8Dsv41,     (Packing{512, 0, false, 512}))   \
  X(kDsv41Fp4Split, "dsv41_fp4_split", Fp4Dsv41,     (Packing{512, 0, false, 256}))
// clang-format on

/// How the values of a row are coded. docs/formats.md has the arithmetic and bytes of each format.
///
/// E4M3 is an 8-bit float, E2M1 a 4-bit float, and E8M0 a one-byte power of two. A block is a run
/// of values in a row that share a scale. A static scale is the caller's `Scale`, and is not
/// stored.
///
/// - `kFp8`: E4M3 codes, with a float32 scale for each row.
/// - `kFp8Pow2`: E4M3 codes, with a power-of-two float32 scale for each row.
/// - `kFp8Static`: E4M3 codes, with a static scale.
/// - `kBf16`: bfloat16 values, with no scale.
/// - `kFp16`: float16 values, with no scale.
/// - `kFp32`: float32 values, with no scale.
/// - `kNvfp4`: E2M1 codes, an E4M3 scale for each block of 16, and a float32 scale for each row.
/// - `kNvfp4Static`: E2M1 codes, an E4M3 scale for each block of 16, and a static scale.
/// - `kNvfp4Refined`: the planes of `kNvfp4`, and two more bits for each value.
/// - `kMxfp4`: E2M1 codes, with an E8M0 scale for each block of 32. Ties round toward zero.
/// - `kKvfp4`: E2M1 codes, with an E8M0 scale for each block of 16. Ties round away from zero.
/// - `kMlaFp8`: DeepSeek-V3.2 for FlashMLA: 512 E4M3 codes in blocks of 128, and 64 bf16 values.
/// - `kDsv4Fp8`: DeepSeek-V4 for FlashMLA: 448 E4M3 codes in blocks of 64, and 64 bf16 values.
/// - `kDsv4Nvfp4`: DeepSeek-V4 for FlashInfer: 448 E2M1 codes in blocks of 16, and 64 bf16 values.
/// - `kDsv41Fp8`: DeepSeek-V4.1: 512 E4M3 codes, followed by an E8M0 scale for each block of 32.
/// - `kDsv41Fp4`: DeepSeek-V4.1: 512 E2M1 codes, followed by an E4M3 scale for each block of 16.
/// - `kDsv41Fp8Split`: `kDsv41Fp8`, with all of a page's scales after all of its codes.
/// - `kDsv41Fp4Split`: `kDsv41Fp4`, with all of a page's scales after all of its codes.
enum class Format : uint8_t {
/// @cond
#define KVCACHE_ENUMERATOR(id, name, codec_type, packing) id,
  KVCACHE_FORMATS(KVCACHE_ENUMERATOR)
#undef KVCACHE_ENUMERATOR
  /// @endcond
};

/// The description of one format, for use at run time.
struct FormatInfo {
  Format format;          ///< The format described.
  std::string_view name;  ///< Its name in C, Python and the command, such as "fp8_pow2".
  CodecTraits traits;     ///< Its code width, block size and kinds of scale.
  Packing packing;        ///< How it arranges its bytes in a page.
};

/// The `FormatInfo` of every format, in the order of `Format`.
inline constexpr std::array kFormats{
/// @cond
#define KVCACHE_INFO(id, name, codec_type, packing) \
  FormatInfo{Format::id, name, codec::codec_type::kTraits, packing},
    KVCACHE_FORMATS(KVCACHE_INFO)
#undef KVCACHE_INFO
    /// @endcond
};

/// Returns the description of `format`, which must be one of the enumerators.
constexpr const FormatInfo& InfoOf(Format format) { return kFormats[static_cast<size_t>(format)]; }

/// Returns the name of `format`, such as "fp8_pow2", which `ParseFormat` reads back. `format` must
/// be one of the enumerators.
constexpr std::string_view Name(Format format) { return InfoOf(format).name; }

/// The description of one format at compile time. Every format has a specialization, with its codec
/// type as `Codec`, its `CodecTraits` as `kTraits`, and its `Packing` as `kPacking`.
template <Format kFormat>
struct FormatSpec;

/// @cond
#define KVCACHE_SPEC(id, name, codec_type, packing)        \
  template <>                                              \
  struct FormatSpec<Format::id> {                          \
    using Codec = codec::codec_type;                       \
    static constexpr CodecTraits kTraits = Codec::kTraits; \
    static constexpr Packing kPacking = packing;           \
  };
KVCACHE_FORMATS(KVCACHE_SPEC)
#undef KVCACHE_SPEC
/// @endcond

/// Dispatches from a run-time format to a template: returns `visit(FormatSpec<format>{})`. `visit`
/// must return the same type for every format, and `format` must be one of the enumerators.
template <class Visitor>
decltype(auto) VisitFormat(Format format, const Visitor& visit) {
  switch (format) {
/// @cond
#define KVCACHE_CASE(id, name, codec_type, packing) \
  case Format::id:                                  \
    return visit(FormatSpec<Format::id>{});
    KVCACHE_FORMATS(KVCACHE_CASE)
#undef KVCACHE_CASE
    /// @endcond
  }
  __builtin_unreachable();
}

/// The parts of a stored row. Every format has codes, and `PlaneRowsOf` says which others it has.
enum class PlaneKind : uint8_t {
  kCodes,  ///< The quantized values. FP4 codes are two to a byte, the even one in the low nibble.
  kBlockScales,  ///< One scale for each block of values.
  kRowScales,    ///< One float32 scale for the whole row.
  kRefinement,   ///< The two extra bits of each value in `nvfp4_refined`.
  kTail          ///< The last values of the row, which some of DeepSeek's formats keep in bf16.
};

/// The number of enumerators in `PlaneKind`.
inline constexpr int kPlaneKinds = 5;

/// Returns "codes", "block_scales", "row_scales", "refinement" or "tail".
constexpr std::string_view Name(PlaneKind kind) {
  constexpr std::array<std::string_view, kPlaneKinds> kNames{"codes", "block_scales", "row_scales",
                                                             "refinement", "tail"};
  return kNames[static_cast<size_t>(kind)];
}

/// An array with one `T` for each kind of plane, indexed by `PlaneKind`.
template <class T>
struct PerPlane {
  T items[kPlaneKinds]{};  ///< The values, in the order of `PlaneKind`.

  /// Returns the value for the plane `kind`.
  KVCACHE_HD T& operator[](PlaneKind kind) { return items[static_cast<int>(kind)]; }
  /// Returns the value for the plane `kind`, read-only.
  KVCACHE_HD const T& operator[](PlaneKind kind) const { return items[static_cast<int>(kind)]; }
};

}  // namespace kvcache
