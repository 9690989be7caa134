#include "absl/strings/str_cat.h"
#include "commands/commands.h"
#include "commands/demo_attention.h"
#include "readers/array.h"
#include "workload.h"

// The sample is linked in, so that the demo runs wherever the command does.
asm(".pushsection .rodata\n.balign 64\nkvcache_sample_start:\n.incbin \"" KVCACHE_SAMPLE_PATH
    "\"\nkvcache_sample_end:\n.popsection");
extern "C" const char kvcache_sample_start[];
extern "C" const char kvcache_sample_end[];

namespace kvcache::tools {
namespace {

// One sequence through a cache that is just large enough for it.
class RoundTrip {
 public:
  static absl::StatusOr<RoundTrip> Create(const LayoutSpec& spec, const TensorView& rows,
                                          int64_t tokens, Device device) {
    const int64_t pages = (tokens + spec.rows_per_page - 1) / spec.rows_per_page;
    KVCACHE_ASSIGN_OR_RETURN(Cache cache,
                             Cache::Create({.groups = {{.keys = spec, .num_pages = pages}},
                                            .device = device,
                                            .max_batch_sequences = 1,
                                            .max_batch_tokens = tokens,
                                            .max_sequence_tokens = tokens}));
    RoundTrip trip(std::move(cache));
    const std::vector<int64_t> shape{tokens, spec.heads, spec.dim};
    KVCACHE_ASSIGN_OR_RETURN(const SequenceId sequence, trip.cache_.AddSequence());
    KVCACHE_ASSIGN_OR_RETURN(trip.batch_, trip.cache_.Reserve({{sequence, tokens}}));
    KVCACHE_ASSIGN_OR_RETURN(trip.keys_, Repeat(rows, tokens, device));
    KVCACHE_ASSIGN_OR_RETURN(trip.gathered_, QuantizedTensor::Empty({spec.format}, shape, device));
    KVCACHE_ASSIGN_OR_RETURN(trip.decoded_, Tensor::Empty(rows.dtype, shape, device));
    trip.scale_ = ScaleFor(spec.format, rows);
    return trip;
  }

  absl::Status Store() const { return cache_.Store({}, batch_.slots(), keys_, {}, {scale_}); }
  absl::Status Gather() const { return cache_.Gather({}, batch_.slots(), gathered_.planes()); }
  absl::Status Dequantize() const {
    return cache_.Dequantize({}, batch_.slots(), decoded_, {}, {scale_});
  }

  absl::StatusOr<ErrorMetrics> Check() const {
    KVCACHE_RETURN_IF_ERROR(Store());
    KVCACHE_RETURN_IF_ERROR(Gather());
    KVCACHE_RETURN_IF_ERROR(Dequantize());
    KVCACHE_RETURN_IF_ERROR(cache_.faults().Check());
    KVCACHE_ASSIGN_OR_RETURN(const Tensor again, Tensor::CopyOf(keys_, cache_.device()));
    KVCACHE_RETURN_IF_ERROR(kvcache::Dequantize(gathered_, again, {}, {scale_}));
    KVCACHE_ASSIGN_OR_RETURN(const int64_t different, DifferentBytes(again, decoded_));
    if (different != 0) {
      return absl::DataLossError("the gathered rows do not decode to the dequantized ones");
    }
    return MeasureError(keys_, decoded_);
  }

  absl::StatusOr<Json> Time() const {
    const int64_t stored = BytesOf(gathered_.planes());
    const int64_t slots = BytesOf(batch_.slots());
    const int64_t converted = BytesOf(keys_) + stored + slots;
    const Device device = cache_.device();
    Json speeds;
    KVCACHE_ASSIGN_OR_RETURN(speeds["store"],
                             GigabytesPerSecond(device, converted, [&] { return Store(); }));
    KVCACHE_ASSIGN_OR_RETURN(
        speeds["gather"], GigabytesPerSecond(device, 2 * stored + slots, [&] { return Gather(); }));
    KVCACHE_ASSIGN_OR_RETURN(speeds["dequantize"],
                             GigabytesPerSecond(device, converted, [&] { return Dequantize(); }));
    return speeds;
  }

 private:
  explicit RoundTrip(Cache cache) : cache_(std::move(cache)) {}

  Cache cache_;
  Batch batch_;
  Tensor keys_;
  QuantizedTensor gathered_;
  Tensor decoded_;
  Scale scale_;
};

absl::StatusOr<NamedTensor> LoadKeys(const DemoOptions& options) {
  KVCACHE_ASSIGN_OR_RETURN(
      File file, options.path.empty()
                     ? File::InMemory("the sample", {kvcache_sample_start, kvcache_sample_end})
                     : File::Open(options.path));
  return ReadFloats(file, options.tensor);
}

}  // namespace

absl::StatusOr<Report> Demo(const DemoOptions& options) {
  KVCACHE_ASSIGN_OR_RETURN(const NamedTensor keys, LoadKeys(options));
  TensorView rows = AsRows(keys.tensor);
  std::string source = options.path.empty() ? "layer 15 of SmolLM2-135M-Instruct" : options.path;
  if (!keys.name.empty()) absl::StrAppend(&source, ", tensor \"", keys.name, "\"");
  if (const int64_t only = InfoOf(options.format).packing.dim; only != 0 && options.path.empty()) {
    rows = {rows.data, rows.dtype, {rows.elements() / only, 1, only}};
    absl::StrAppend(&source, ", joined into rows of ", only);
  }
  const LayoutSpec spec{.format = options.format, .dim = rows.shape[2], .heads = rows.shape[1]};
  KVCACHE_ASSIGN_OR_RETURN(const Report layout, ShowLayout(spec));
  KVCACHE_ASSIGN_OR_RETURN(const std::string back_end, BackEndName(options.device));

  KVCACHE_ASSIGN_OR_RETURN(RoundTrip trip,
                           RoundTrip::Create(spec, rows, rows.shape[0], options.device));
  KVCACHE_ASSIGN_OR_RETURN(const ErrorMetrics error, trip.Check());
  const int64_t timed_tokens = CountToTime(rows, options.device);
  KVCACHE_ASSIGN_OR_RETURN(trip, RoundTrip::Create(spec, rows, timed_tokens, options.device));
  KVCACHE_ASSIGN_OR_RETURN(const Json speeds, trip.Time());

  const auto bytes_per_token = layout.json["bytes_per_token"].get<int64_t>();
  KVCACHE_ASSIGN_OR_RETURN(const Json attention, ShowAttention(spec, rows, timed_tokens,
                                                               bytes_per_token, options.device));

  const int64_t plain_bytes = 2 * rows.elements();
  const int64_t stored_bytes = rows.shape[0] * bytes_per_token;
  const double saved = 1 - static_cast<double>(stored_bytes) / static_cast<double>(plain_bytes);
  return Report{
      absl::StrFormat("Running on %s.\nKeys: %s from %s.\n\n%s\n"
                      "Memory      %s in place of %s at 16 bits: %.1f%% saved\n"
                      "Error       cosine %.5f, relative error %.2f%%, PSNR %.1f dB\n"
                      "Throughput  store %.1f GB/s, gather %.1f GB/s, dequantize %.1f GB/s\n"
                      "            (bytes read and written, over %d tokens of these keys)\n%s",
                      back_end, Describe(keys.tensor), Escaped(source), layout.text,
                      ByteSize(stored_bytes), ByteSize(plain_bytes), 100 * saved, error.cosine,
                      100 * error.relative_error, error.psnr, speeds["store"].get<double>(),
                      speeds["gather"].get<double>(), speeds["dequantize"].get<double>(),
                      timed_tokens, TextOfAttention(attention)),
      {{"device", back_end},
       {"shape", keys.tensor.view().sizes()},
       {"layout", layout.json},
       {"bytes", stored_bytes},
       {"bytes_at_16_bits", plain_bytes},
       {"error", ToJson(error)},
       {"gigabytes_per_second", speeds},
       {"attention", attention}}};
}

}  // namespace kvcache::tools
