#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "channel_fit.h"
#include "commands/commands.h"
#include "readers/array.h"
#include "workload.h"

namespace kvcache::tools {
namespace {

struct Candidate {
  std::string name;
  Format format;
  EncodeOptions options;
};

// Every format that takes this width, the options that can help four bits, and what we recommend.
std::vector<Candidate> SettingsFor(const TensorView& rows, const Channels& fitted,
                                   std::vector<std::string>& left_out) {
  const int64_t dim = rows.sizes().back();
  std::vector<Candidate> settings;
  for (const FormatInfo& info : kFormats) {
    if (PlaneRowsOf(info.format, dim).ok()) {
      settings.push_back({std::string(info.name), info.format, {ScaleFor(info.format, rows)}});
    } else {
      left_out.emplace_back(info.name);
    }
  }
  const int run = static_cast<int>(std::min<int64_t>(dim & -dim, 128));
  const std::string rotated = absl::StrCat(" + hadamard", run);
  settings.push_back({"nvfp4 + quick search", Format::kNvfp4, {.search = ScaleSearch::kQuick}});
  settings.push_back(
      {"nvfp4 + thorough search", Format::kNvfp4, {.search = ScaleSearch::kThorough}});
  settings.push_back({"nvfp4" + rotated, Format::kNvfp4, {.rotation = {run}}});
  settings.push_back({"kvfp4" + rotated, Format::kKvfp4, {.rotation = {run}}});
  settings.push_back({"fp8" + rotated, Format::kFp8, {.rotation = {run}}});
  settings.push_back({"fp8 + calibrated", Format::kFp8, {.rotation = {run}, .channels = fitted}});
  for (const auto& [suffix, search] :
       {std::pair{"", ScaleSearch::kNone}, std::pair{" + quick search", ScaleSearch::kQuick},
        std::pair{" + thorough search", ScaleSearch::kThorough}}) {
    settings.push_back({absl::StrCat("nvfp4_static + calibrated", suffix),
                        Format::kNvfp4Static,
                        {.scale = 1.0, .search = search, .rotation = {run}, .channels = fitted}});
  }
  return settings;
}

// Rows of [tokens, heads, dim] on the device, with room to decode them.
struct Rows {
  Tensor values;
  Tensor decoded;

  static absl::StatusOr<Rows> Of(const TensorView& host, int64_t count, DType decoded,
                                 Device device) {
    Rows rows;
    KVCACHE_ASSIGN_OR_RETURN(rows.values, Repeat(host, count, device));
    KVCACHE_ASSIGN_OR_RETURN(rows.decoded,
                             Tensor::Empty(decoded, {count, host.shape[1], host.shape[2]}, device));
    return rows;
  }

  absl::StatusOr<QuantizedTensor> Room(Format format) const {
    const TensorView& view = values.view();
    return QuantizedTensor::Empty({format}, {view.shape[0], view.shape[1], view.shape[2]},
                                  view.device);
  }
  absl::Status Encode(const Candidate& setting, const Quantized& planes) const {
    return Quantize(values, planes, {}, setting.options);
  }
  absl::Status Decode(const Candidate& setting, const Quantized& planes) const {
    const EncodeOptions& options = setting.options;
    return Dequantize(planes, decoded, {}, {options.scale, options.rotation, options.channels});
  }
};

absl::StatusOr<Json> Measure(const Candidate& setting, const Rows& whole, const Rows& timed) {
  KVCACHE_ASSIGN_OR_RETURN(QuantizedTensor planes, whole.Room(setting.format));
  KVCACHE_RETURN_IF_ERROR(whole.Encode(setting, planes));
  KVCACHE_RETURN_IF_ERROR(whole.Decode(setting, planes));
  KVCACHE_ASSIGN_OR_RETURN(const ErrorMetrics error, MeasureError(whole.values, whole.decoded));
  const int64_t bytes = BytesOf(planes.planes());
  Json result{{"name", setting.name},
              {"bytes", bytes},
              {"bits_per_value", 8.0 * static_cast<double>(bytes) /
                                     static_cast<double>(whole.values.view().elements())},
              {"error", ToJson(error)}};

  KVCACHE_ASSIGN_OR_RETURN(planes, timed.Room(setting.format));
  const Device device = timed.values.view().device;
  const int64_t moved = BytesOf(timed.values) + BytesOf(planes.planes());
  Json& speeds = result["gigabytes_per_second"];
  KVCACHE_ASSIGN_OR_RETURN(speeds["quantize"], GigabytesPerSecond(device, moved, [&] {
                             return timed.Encode(setting, planes);
                           }));
  KVCACHE_ASSIGN_OR_RETURN(speeds["dequantize"], GigabytesPerSecond(device, moved, [&] {
                             return timed.Decode(setting, planes);
                           }));
  return result;
}

std::vector<std::string> RowOf(const Json& result) {
  const auto number = [](const Json& value) { return value.get<double>(); };
  const Json& error = result["error"];
  const Json& speeds = result["gigabytes_per_second"];
  return {result["name"].get<std::string>(),
          ByteSize(result["bytes"].get<int64_t>()),
          absl::StrFormat("%.2f", number(result["bits_per_value"])),
          absl::StrFormat("%.2e", number(error["mse"])),
          absl::StrFormat("%.2e", number(error["mae"])),
          absl::StrFormat("%.1f", number(error["psnr"])),
          absl::StrFormat("%.2f%%", 100 * number(error["relative_error"])),
          absl::StrFormat("%.5f", number(error["cosine"])),
          absl::StrFormat("%.1f", number(speeds["quantize"])),
          absl::StrFormat("%.1f", number(speeds["dequantize"]))};
}

}  // namespace

absl::StatusOr<Report> Eval(const EvalOptions& options) {
  KVCACHE_ASSIGN_OR_RETURN(File file, File::Open(options.path));
  KVCACHE_ASSIGN_OR_RETURN(const NamedTensor named, ReadFloats(file, options.tensor));
  const TensorView& array = named.tensor.view();
  const int64_t dim = array.sizes().back();
  if (dim % codec::kChunkValues != 0 || dim > kMaxDim) {
    return file.Error("got ", Describe(array),
                      ", needs a last axis that is a multiple of 16, up to ", kMaxDim);
  }
  const TensorView host = AsRows(array);
  KVCACHE_ASSIGN_OR_RETURN(const std::string back_end, BackEndName(options.device));
  KVCACHE_ASSIGN_OR_RETURN(const Rows whole,
                           Rows::Of(host, host.shape[0], DType::kFp32, options.device));
  KVCACHE_ASSIGN_OR_RETURN(const Rows timed, Rows::Of(host, CountToTime(host, options.device),
                                                      host.dtype, options.device));

  KVCACHE_ASSIGN_OR_RETURN(const ChannelTables fitted, FitChannels(host, options.device));
  std::vector<std::string> left_out;
  const std::vector<Candidate> settings = SettingsFor(host, fitted.view(), left_out);
  std::vector<std::vector<std::string>> table{{"format", "size", "bits", "MSE", "MAE", "PSNR",
                                               "relative", "cosine", "quantize", "dequantize"}};
  Json results = Json::array();
  Progress progress("eval", std::ssize(settings));
  for (const Candidate& setting : settings) {
    KVCACHE_ASSIGN_OR_RETURN(const Json result, Measure(setting, whole, timed));
    table.push_back(RowOf(result));
    results.push_back(result);
    progress.Advance(1);
  }

  std::string text =
      absl::StrCat(Describe(array), " from ", Escaped(options.path), ", on ", back_end, ".\n");
  if (!named.name.empty()) {
    absl::StrAppend(&text, "Tensor \"", Escaped(named.name), "\"; --tensor picks another.\n");
  }
  absl::StrAppend(&text, "\n", Table(table),
                  "\nPSNR is in dB, and speeds are GB/s read and written.\n",
                  "\"calibrated\" is each channel's offset and scale, fitted on these rows, and "
                  "then the Hadamard rotation.\n");
  if (!left_out.empty()) {
    absl::StrAppend(&text, "Not for rows of ", dim, ": ", absl::StrJoin(left_out, ", "), ".\n");
  }
  return Report{text,
                {{"device", back_end},
                 {"tensor", named.name},
                 {"shape", array.sizes()},
                 {"formats", results}}};
}

}  // namespace kvcache::tools
