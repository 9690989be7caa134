#include "c_api/convert.h"

#include <array>

namespace kvcache::c_api {
namespace {

using internal::Invalid;

static_assert(KVCACHE_MAX_RANK == kMaxRank && KVCACHE_E8M0 == static_cast<int>(DType::kE8m0) &&
              KVCACHE_PLANE_TAIL == static_cast<int>(PlaneKind::kTail));

// A fixed buffer, so that reporting an error cannot itself fail.
thread_local std::array<char, 1024> last_error{};
thread_local std::array<int64_t, PageAllocator::kMaxGroups> last_shortfall{};

kvcache_status Report(kvcache_status code, std::string_view message) {
  last_shortfall = {};
  last_error[message.copy(last_error.data(), last_error.size() - 1)] = '\0';
  return code;
}

kvcache_status CodeOf(const absl::Status& status) {
  switch (status.code()) {
    case absl::StatusCode::kInvalidArgument:
      return KVCACHE_INVALID_ARGUMENT;
    case absl::StatusCode::kOutOfRange:
      return KVCACHE_OUT_OF_RANGE;
    case absl::StatusCode::kResourceExhausted:
      return KVCACHE_OUT_OF_PAGES;
    case absl::StatusCode::kUnavailable:
      return KVCACHE_OUT_OF_MEMORY;
    case absl::StatusCode::kDataLoss:
      return KVCACHE_FAULT;
    case absl::StatusCode::kFailedPrecondition:
      return KVCACHE_UNSUPPORTED;
    case absl::StatusCode::kNotFound:
      return KVCACHE_NOT_FOUND;
    default:
      return KVCACHE_INTERNAL;
  }
}

kvcache_status Report(const absl::Status& status) try {
  const kvcache_status code =
      Report(CodeOf(status), {status.message().data(), status.message().size()});
  if (code == KVCACHE_OUT_OF_PAGES) std::ranges::copy(ShortfallOf(status), last_shortfall.begin());
  return code;
} catch (const std::bad_alloc&) {
  return Report(KVCACHE_OUT_OF_MEMORY, "out of host memory");
}

// The fields that both kinds of options have.
template <class Options>
DecodeOptions DecodingOf(const Options& given) {
  DecodeOptions result{
      .rotation = {static_cast<int>(std::clamp<int64_t>(given.rotation, INT32_MIN, INT32_MAX)),
                   Optional("rotation_matrix", given.rotation_matrix)},
      .channels = {Optional("channel_offset", given.channel_offset),
                   Optional("channel_scale", given.channel_scale)}};
  if (given.scale != 0) result.scale = given.scale;
  if (given.scale_tensor != nullptr) result.scale = From("scale_tensor", given.scale_tensor);
  return result;
}

}  // namespace

kvcache_status ReportException() noexcept {
  try {
    throw;
  } catch (const Failure& failure) {
    return Report(failure.status);
  } catch (const std::bad_alloc&) {
    return Report(KVCACHE_OUT_OF_MEMORY, "out of host memory");
  } catch (const std::exception& error) {
    return Report(KVCACHE_INTERNAL, error.what());
  } catch (...) {
    return Report(KVCACHE_INTERNAL, "unknown exception");
  }
}

size_t SharedBytes(const char* name, const void* given, const StructSizes& sizes, bool is_input) {
  constexpr size_t kLargestStruct = 4096;
  if (sizes.given < sizes.first || sizes.given > kLargestStruct ||
      sizes.given % sizeof(size_t) != 0) {
    throw Failure(Invalid(name, ": got a size field of ", sizes.given,
                          ", needs the struct's sizeof, ", sizes.known));
  }
  if (sizes.given <= sizes.known) return sizes.given;
  // A caller built against a later header is welcome, unless it uses what that header added.
  const auto* bytes = static_cast<const char*>(given);
  if (is_input &&
      std::any_of(bytes + sizes.known, bytes + sizes.given, [](char byte) { return byte != 0; })) {
    throw Failure(Invalid(name, ": got fields that this version of kvcache lacks"));
  }
  return sizes.known;
}

Device DeviceFrom(int32_t device) {
  if (device < KVCACHE_CPU) {
    throw Failure(Invalid("device: got ", device, ", needs KVCACHE_CPU or a CUDA index"));
  }
  return {device};
}

DType DTypeFrom(int32_t dtype) {
  if (dtype < 0 || dtype > KVCACHE_E8M0) {
    throw Failure(Invalid("dtype: got ", dtype, ", needs one such as KVCACHE_BF16"));
  }
  return static_cast<DType>(dtype);
}

PlaneKind PlaneFrom(int32_t plane) {
  if (plane < 0 || plane >= kPlaneKinds) {
    throw Failure(Invalid("plane: got ", plane, ", needs one such as KVCACHE_PLANE_CODES"));
  }
  return static_cast<PlaneKind>(plane);
}

LogCallback LogFrom(void (*log)(void*, int32_t, const char*), void* context) {
  if (log == nullptr) return {};
  return [log, context](LogLevel level, std::string_view message) {
    log(context, static_cast<int32_t>(level), std::string(message).c_str());
  };
}

TensorView From(const char* name, const kvcache_tensor_view* tensor) {
  const kvcache_tensor_view given = Read(name, tensor);
  TensorView view;
  view.data = given.data;
  view.dtype = DTypeFrom(given.dtype);
  view.device = DeviceFrom(given.device);
  view.rank = given.rank;
  std::ranges::copy(given.shape, view.shape.begin());
  std::ranges::copy(given.strides, view.strides.begin());
  return view;
}

std::optional<TensorView> Optional(const char* name, const kvcache_tensor_view* tensor) {
  if (tensor == nullptr) return std::nullopt;
  return From(name, tensor);
}

void Write(const char* name, kvcache_tensor_view* out, const TensorView& view) {
  kvcache_tensor_view tensor{
      0, view.data, static_cast<int32_t>(view.dtype), view.device.cuda_index, view.rank, {}, {}};
  std::ranges::copy(view.shape, tensor.shape);
  std::ranges::copy(view.strides, tensor.strides);
  Write<kvcache_tensor_view>(name, out, tensor);
}

Launch From(const kvcache_launch* launch) {
  const kvcache_launch given = ReadOrDefault("launch", launch);
  return {static_cast<Stream>(given.stream), reinterpret_cast<FaultRecord*>(given.faults),
          given.check_duplicates != 0, given.release_early != 0};
}

DecodeOptions From(const kvcache_decode_options* options) {
  return DecodingOf(ReadOrDefault("options", options));
}

EncodeOptions From(const kvcache_encode_options* options) {
  if (options == nullptr) return {};
  const kvcache_encode_options given = Read("options", options);
  const DecodeOptions shared = DecodingOf(given);
  EncodeOptions result{.scale = shared.scale,
                       .rotation = shared.rotation,
                       .clip_mask = Optional("clip_mask", given.clip_mask),
                       .channels = shared.channels};
  if (given.ties != nullptr) result.ties = Check(ParseTies(given.ties));
  if (given.search != nullptr) result.search = Check(ParseScaleSearch(given.search));
  if (given.norm_weight != nullptr) {
    RmsNorm& norm = result.norm.emplace(RmsNorm{From("norm_weight", given.norm_weight)});
    if (given.norm_epsilon != 0) norm.epsilon = given.norm_epsilon;
  }
  if (given.rope_cos != nullptr || given.rope_sin != nullptr || given.positions != nullptr ||
      given.rope_pairing != nullptr) {
    result.rope = Rope{From("rope_cos", given.rope_cos), From("rope_sin", given.rope_sin),
                       Optional("positions", given.positions)};
    if (given.rope_pairing != nullptr) {
      result.rope->pairing = Check(ParseRopePairing(given.rope_pairing));
    }
  }
  return result;
}

Planes From(const kvcache_planes* planes) {
  const kvcache_planes given = ReadOrDefault("planes", planes);
  return {{Optional("codes", given.codes), Optional("block_scales", given.block_scales),
           Optional("row_scales", given.row_scales), Optional("refinement", given.refinement),
           Optional("tail", given.tail)}};
}

Selection From(const kvcache_selection* selection) {
  const kvcache_selection given = Read("selection", selection);
  if ((given.slots == nullptr) == (given.page_table == nullptr)) {
    throw Failure(Invalid("selection: needs either slots or a page_table"));
  }
  if (given.slots != nullptr) return From("slots", given.slots);
  const TensorView table = From("page_table", given.page_table);
  if (given.positions != nullptr) {
    return Positions{table, From("positions", given.positions), Optional("lengths", given.lengths)};
  }
  if (given.offsets != nullptr) {
    return PackedSequences{table, From("offsets", given.offsets), given.tokens};
  }
  return PaddedSequences{table, From("lengths", given.lengths), given.tokens};
}

Quantized From(const kvcache_quantized* quantized) {
  const kvcache_quantized given = Read("quantized", quantized);
  return {given.format != nullptr ? Check(ParseFormat(given.format)) : Format::kFp8,
          From(given.planes), given.block_size,
          given.tiled != 0 ? ScaleLayout::kTiled : ScaleLayout::kLinear};
}

PagedRows PagedFrom(const char* name, const kvcache_paged_rows* rows) {
  const kvcache_paged_rows given = Read(name, rows);
  return {From(given.layout), From("pages", given.pages), From("page_table", given.page_table)};
}

Compressor From(const kvcache_compressor* compressor) {
  const kvcache_compressor given = Read("compressor", compressor);
  return {given.ratio, given.overlap != 0, Optional("bias", given.bias)};
}

}  // namespace kvcache::c_api

const char* kvcache_last_error() { return kvcache::c_api::last_error.data(); }

int64_t kvcache_last_shortfall(int32_t group) {
  const auto& pages = kvcache::c_api::last_shortfall;
  return group >= 0 && group < std::ssize(pages) ? pages[group] : 0;
}
