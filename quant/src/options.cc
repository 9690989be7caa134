#include "kvcache/quant/options.h"

#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "errors.h"
#include "kvcache/quant/status_macros.h"

namespace kvcache {
namespace {

using internal::Invalid;

template <class Enum>
absl::StatusOr<Enum> Parse(const char* argument, std::string_view name,
                           std::span<const std::string_view> names) try {
  for (size_t i = 0; i < names.size(); ++i) {
    if (names[i] == name) return static_cast<Enum>(i);
  }
  const std::vector<std::string> choices(names.begin(), names.end());
  return Invalid(argument, ": got \"", name, "\", needs one of ", absl::StrJoin(choices, ", "));
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

}  // namespace

absl::StatusOr<PerPlane<PlaneRow>> PlaneRowsOf(Format format, int64_t dim, int block_size) {
  if (static_cast<size_t>(format) >= kFormats.size()) {
    return Invalid("format: got ", static_cast<int>(format), ", needs a value of kvcache::Format");
  }
  const CodecTraits& traits = InfoOf(format).traits;
  const Packing& packing = InfoOf(format).packing;
  if (block_size == 0) block_size = traits.block_size;
  if (block_size != traits.block_size) {
    if (!traits.microscaled) {
      return Invalid("block_size: got ", block_size, ", but only mxfp4 and kvfp4 take one");
    }
    if (block_size != 16 && block_size != 32 && block_size != 64 && block_size != 128) {
      return Invalid("block_size: got ", block_size, ", needs 16, 32, 64 or 128");
    }
  }
  if (packing.dim != 0 && dim != packing.dim) {
    return Invalid("dim: got ", dim, ", but ", format, " needs ", packing.dim);
  }
  const int64_t coded = dim - packing.tail;
  if (block_size == 0) {
    KVCACHE_RETURN_IF_ERROR(internal::CheckRange("dim", dim, 1, kMaxDim));
  } else if (dim <= 0 || dim > kMaxDim || coded % block_size != 0) {
    return Invalid("dim: got ", dim, ", but ", format, " needs a multiple of ", block_size,
                   " from ", block_size, " to ", kMaxDim);
  }

  PerPlane<PlaneRow> rows;
  rows[PlaneKind::kCodes] = {traits.code_dtype,
                             coded * traits.code_bits / 8 / SizeOf(traits.code_dtype)};
  if (block_size != 0) {
    rows[PlaneKind::kBlockScales] = {traits.block_scale_dtype,
                                     (packing.inline_scales ? coded : dim) / block_size};
  }
  if (traits.outer_scale == OuterScale::kPerRow) rows[PlaneKind::kRowScales] = {DType::kFp32, 1};
  if (traits.refined) rows[PlaneKind::kRefinement] = {DType::kUint8, coded / 4};
  if (packing.tail != 0) rows[PlaneKind::kTail] = {DType::kBf16, packing.tail};
  return rows;
}

absl::StatusOr<Device> ParseDevice(std::string_view name) try {
  if (name == "cpu") return Device::Cpu();
  if (name == "cuda") return Device::Cuda();
  int index = -1;
  if (name.starts_with("cuda:") && absl::SimpleAtoi(std::string(name.substr(5)), &index) &&
      index >= 0) {
    return Device::Cuda(index);
  }
  return Invalid("device: got \"", name, "\", needs cpu, cuda or cuda:N");
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

absl::StatusOr<DType> ParseDType(std::string_view name) {
  std::array<std::string_view, static_cast<size_t>(DType::kE8m0) + 1> names;
  for (size_t i = 0; i < names.size(); ++i) names[i] = Name(static_cast<DType>(i));
  return Parse<DType>("dtype", name, names);
}

absl::StatusOr<Format> ParseFormat(std::string_view name) {
  std::array<std::string_view, kFormats.size()> names;
  for (size_t i = 0; i < names.size(); ++i) names[i] = kFormats[i].name;
  return Parse<Format>("format", name, names);
}

absl::StatusOr<Ties> ParseTies(std::string_view name) {
  constexpr std::array<std::string_view, 4> kNames{"default", "even", "toward_zero",
                                                   "away_from_zero"};
  return Parse<Ties>("ties", name, kNames);
}

absl::StatusOr<ScaleSearch> ParseScaleSearch(std::string_view name) {
  constexpr std::array<std::string_view, 3> kNames{"none", "quick", "thorough"};
  return Parse<ScaleSearch>("search", name, kNames);
}

absl::StatusOr<RopePairing> ParseRopePairing(std::string_view name) {
  constexpr std::array<std::string_view, 2> kNames{"adjacent", "halves"};
  return Parse<RopePairing>("rope_pairing", name, kNames);
}

}  // namespace kvcache
