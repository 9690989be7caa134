#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "kvcache/codec/fp8.h"
#include "kvcache/codec/mx.h"
#include "kvcache/codec/nvfp4.h"
#include "kvcache/codec/plain.h"

namespace kvcache {

// How a format departs from "any width, every value through the codec, each plane by itself".
struct Packing {
  int dim = 0;   // The only width it takes, or 0 for any.
  int tail = 0;  // Last values of a row that stay bf16, stored right after the row's codes.
  // Block scales follow each row's codes. If not, their plane has zeros for the tail's blocks.
  bool inline_scales = false;
  int page_multiple = 16;  // A page's size is rounded up to this.
};

// The one list of formats: enumerator, name, codec, packing. Append only: the order is ABI.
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

enum class Format : uint8_t {
#define KVCACHE_ENUMERATOR(id, name, codec_type, packing) id,
  KVCACHE_FORMATS(KVCACHE_ENUMERATOR)
#undef KVCACHE_ENUMERATOR
};

struct FormatInfo {
  Format format;
  std::string_view name;
  CodecTraits traits;
  Packing packing;
};

inline constexpr std::array kFormats{
#define KVCACHE_INFO(id, name, codec_type, packing) \
  FormatInfo{Format::id, name, codec::codec_type::kTraits, packing},
    KVCACHE_FORMATS(KVCACHE_INFO)
#undef KVCACHE_INFO
};

constexpr const FormatInfo& InfoOf(Format format) { return kFormats[static_cast<size_t>(format)]; }
constexpr std::string_view Name(Format format) { return InfoOf(format).name; }

// The same list at compile time.
template <Format kFormat>
struct FormatSpec;

#define KVCACHE_SPEC(id, name, codec_type, packing)        \
  template <>                                              \
  struct FormatSpec<Format::id> {                          \
    using Codec = codec::codec_type;                       \
    static constexpr CodecTraits kTraits = Codec::kTraits; \
    static constexpr Packing kPacking = packing;           \
  };
KVCACHE_FORMATS(KVCACHE_SPEC)
#undef KVCACHE_SPEC

// Returns visit(FormatSpec<format>{}).
template <class Visitor>
decltype(auto) VisitFormat(Format format, const Visitor& visit) {
  switch (format) {
#define KVCACHE_CASE(id, name, codec_type, packing) \
  case Format::id:                                  \
    return visit(FormatSpec<Format::id>{});
    KVCACHE_FORMATS(KVCACHE_CASE)
#undef KVCACHE_CASE
  }
  __builtin_unreachable();
}

// The parts of a stored row.
enum class PlaneKind : uint8_t { kCodes, kBlockScales, kRowScales, kRefinement, kTail };
inline constexpr int kPlaneKinds = 5;

constexpr std::string_view Name(PlaneKind kind) {
  constexpr std::array<std::string_view, kPlaneKinds> kNames{"codes", "block_scales", "row_scales",
                                                             "refinement", "tail"};
  return kNames[static_cast<size_t>(kind)];
}

// One T for each kind of plane.
template <class T>
struct PerPlane {
  T items[kPlaneKinds]{};

  KVCACHE_HD T& operator[](PlaneKind kind) { return items[static_cast<int>(kind)]; }
  KVCACHE_HD const T& operator[](PlaneKind kind) const { return items[static_cast<int>(kind)]; }
};

}  // namespace kvcache
