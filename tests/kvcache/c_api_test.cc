// Each C function against its C++ namesake.

#include "kvcache/c_api.h"

#include "absl/strings/str_cat.h"
#include "support/c_structs.h"
#include "support/compressor_model.h"
#include "support/model_pages.h"

namespace kvcache::test {
namespace {

TEST_CASE("C layouts describe themselves", "[c]") {
  Structs c;
  const kvcache_page_layout* layout = c.Layout(nullptr, 128);
  const ModelPages model({Format::kFp8, 128}, 2, {});
  CHECK(kvcache_page_layout_page_bytes(layout) == 8448);
  CHECK(kvcache_page_layout_bytes_per_token(layout) == 132);
  CHECK(kvcache_page_layout_fingerprint(layout) == model.layout.Fingerprint());
  int64_t offset = 0;
  Ok(kvcache_page_layout_offset_of(layout, 1, 0, KVCACHE_PLANE_ROW_SCALES, &offset));
  CHECK(offset == 8196);
  kvcache_tensor_view plane{.size = sizeof plane};
  Ok(kvcache_page_layout_plane_of(layout, c(model.pages), KVCACHE_PLANE_ROW_SCALES, &plane));
  CHECK(plane.strides[0] == 8448 / 4);
  std::array<char, 1024> json{};
  Ok(kvcache_page_layout_to_json(layout, json.data(), json.size(), nullptr));
  CHECK(json.data() == model.layout.ToJson());
  size_t needed = 0;
  Fails(kvcache_page_layout_to_json(layout, json.data(), 8, &needed), KVCACHE_INVALID_ARGUMENT,
        "capacity: got 8");
  CHECK(needed == model.layout.ToJson().size() + 1);
  kvcache_layout_spec spec{sizeof spec};
  Ok(kvcache_page_layout_spec(layout, &spec));
  CHECK(absl::StrCat(spec.format, " ", spec.dim, " ", spec.heads, " ", spec.rows_per_page, " ",
                     spec.head_order) == "fp8 128 1 64 NHD");
}

TEST_CASE("C lists the formats", "[c]") {
  for (const FormatInfo& info : kFormats) {
    CHECK(kvcache_format_name(static_cast<int32_t>(info.format)) == std::string(info.name));
  }
  CHECK(kvcache_format_name(-1) == nullptr);
  CHECK(kvcache_format_name(kFormats.size()) == nullptr);
}

BACKEND_TEST("C paged operations give the C++ bytes", "[c]") {
  Structs c;
  Random random(1);
  const kvcache_page_layout* layout = c.Layout("nvfp4_static", 64, 4);
  ModelPages keys({Format::kNvfp4Static, 64, 1, 4}, 2, device);
  ModelPages values(keys.layout.spec(), 2, device);
  const Floats numbers = Normal(128, random);
  const Tensor rows = UploadFloats(numbers, DType::kFp32, {2, 64}, device);
  const Tensor slots = UploadIndices({4, 5}, device);
  const kvcache_encode_options options{.size = sizeof options, .scale = ModelPages::kScale};
  const kvcache_store_part key_part{sizeof key_part, layout, c(keys.pages), c(rows), &options};
  const kvcache_store_part value_part{sizeof value_part, layout, c(values.pages), c(rows),
                                      &options};
  Ok(kvcache_store_kv(&key_part, &value_part, c(slots), nullptr));
  keys.Expect({4, 5}, numbers);
  values.Expect({4, 5}, numbers);
  CHECK(values.Difference() == "");

  const Tensor table = UploadIndices({1}, device, {1, 1});
  const Tensor bounds = UploadIndices({0, 2}, device);
  const Tensor positions = UploadIndices({0, 1}, device, {1, 2});
  const kvcache_decode_options decoding{.size = sizeof decoding, .scale = ModelPages::kScale};
  const size_t size = sizeof(kvcache_selection);
  for (const kvcache_selection& selection :
       {kvcache_selection{.size = size, .page_table = c(table), .positions = c(positions)},
        kvcache_selection{.size = size,
                          .page_table = c(table),
                          .lengths = c(bounds.view().Slice(0, 1, 1)),
                          .tokens = 2}}) {
    const Tensor out = Poisoned(DType::kFp32, {1, 2, 64}, device);
    Ok(kvcache_dequantize(layout, c(keys.pages), &selection, c(out), nullptr, &decoding));
    CHECK(DownloadFloats(out) == keys.Decoded({4, 5}));
  }
  const kvcache_selection packed{
      .size = size, .page_table = c(table), .offsets = c(bounds), .tokens = 2};
  const QuantizedTensor gathered = PoisonedPlanes({Format::kNvfp4Static}, {2, 64}, device);
  Ok(kvcache_gather(layout, c(keys.pages), &packed, c.PlanesOf(gathered), nullptr));
  const QuantizedTensor untouched = PoisonedPlanes({Format::kNvfp4Static}, {2, 64}, device);
  const Tensor padding = UploadIndices({-1, -1}, device);
  const kvcache_selection nothing{.size = size, .slots = c(padding)};
  const kvcache_gather_options skipping{.size = sizeof(skipping), .skip_padding = 1};
  Ok(kvcache_gather_with_options(layout, c(keys.pages), &nothing, c.PlanesOf(untouched), nullptr,
                                 &skipping));
  CHECK(DownloadPlane(untouched.planes(), PlaneKind::kCodes) == Bytes(64, 0xFF));
  Ok(kvcache_store_quantized(layout, c(keys.pages), c(bounds), c.PlanesOf(gathered), nullptr));
  keys.Expect({0, 2}, numbers);
  CHECK(keys.Difference() == "");

  const TensorView first = bounds.view().Slice(0, 0, 1);
  Ok(kvcache_copy_pages(layout, c(values.pages), c(first), c(keys.pages), c(first), nullptr));
  CHECK(Download(values.pages) == Download(keys.pages));
  Ok(kvcache_clear_pages(layout, c(values.pages), c(first), nullptr));
  CHECK(Download(values.pages.view().Select(0, 0)) == Bytes(keys.layout.page_bytes()));
}

TEST_CASE("C dense operations give the C++ bytes", "[c]") {
  Structs c;
  Random random(2);
  const Tensor rows = UploadFloats(Normal(192, random), DType::kBf16, {3, 64}, {});
  const Quantized like{Format::kNvfp4, {}, 0, ScaleLayout::kTiled};
  const QuantizedTensor expected = PoisonedPlanes(like, {3, 64}, {});
  const QuantizedTensor got = PoisonedPlanes(like, {3, 64}, {});
  const kvcache_quantized quantized = c.QuantizedOf(got);
  const kvcache_encode_options options{.size = sizeof options, .rotation = 32, .search = "quick"};
  Must(Quantize(rows, expected, {}, {.search = ScaleSearch::kQuick, .rotation = {32}}));
  Ok(kvcache_quantize(c(rows), &quantized, nullptr, &options));
  const Tensor both = Poisoned(DType::kFp32, {2, 3, 64}, {});
  const TensorView ours = both.view().Select(0, 0);
  const TensorView theirs = both.view().Select(0, 1);
  Must(Dequantize(expected, ours, {}, {.rotation = {32}}));
  const kvcache_decode_options decoding{.size = sizeof decoding, .rotation = 32};
  Ok(kvcache_dequantize_rows(&quantized, c(UploadIndices({0, 1, 2}, {})), c(theirs), nullptr,
                             &decoding));
  CHECK(Download(theirs) == Download(ours));
  Must(Matmul(expected, expected, ours.Slice(1, 0, 3), {}, 2.0));
  Ok(kvcache_matmul(&quantized, &quantized, c(theirs.Slice(1, 0, 3)), 2, nullptr, nullptr));
  CHECK(Download(theirs) == Download(ours));

  kvcache_tensor_view shape{.size = sizeof shape};
  Ok(kvcache_plane_shape_of(&quantized, c(rows), KVCACHE_PLANE_BLOCK_SCALES, &shape));
  CHECK(shape.shape[0] == 128);
  const Tensor linear = Poisoned(DType::kUint8, {3, 4}, {});
  const Tensor tiled = Poisoned(DType::kUint8, {512}, {});
  Ok(kvcache_untile_scales(quantized.planes->block_scales, c(linear), nullptr));
  Ok(kvcache_tile_scales(c(linear), c(tiled), nullptr));
  CHECK(Download(tiled) == DownloadPlane(expected.planes(), PlaneKind::kBlockScales));
}

TEST_CASE("The C compressor matches float64", "[c]") {
  Structs c;
  Random random(3);
  const CompressorModel model(4, true, 64, {}, 16, {}, random);
  const Floats inputs = model.RandomInputs(9, DType::kFp32, random);
  const Tensor rows = UploadFloats(inputs, DType::kFp32, {9, 2, 128}, {});
  const kvcache_tensor_view* kv = c(rows.view().Select(1, 0));
  const kvcache_tensor_view* gate = c(rows.view().Select(1, 1));
  const kvcache_compressor compressor{sizeof compressor, 4, 1, c(model.compressor.bias)};
  const Rope rope = model.options.rope.value_or(Rope{});
  const kvcache_encode_options options{
      .size = sizeof options,
      .norm_weight = c(model.options.norm.value_or(RmsNorm{}).weight),
      .rope_cos = c(rope.cos),
      .rope_sin = c(rope.sin)};
  const QuantizedTensor dense = PoisonedPlanes({Format::kFp32}, {2, 64}, {});
  const kvcache_quantized out = c.QuantizedOf(dense);
  Ok(kvcache_compress(kv, gate, &compressor, &out, nullptr, &options));

  kvcache_page_layout* state_layout = nullptr;
  Ok(kvcache_state_layout_create(&compressor, 64, KVCACHE_FP32, 0, &state_layout));
  const Tensor pages = Poisoned(DType::kUint8, {1, 512}, {});
  const Tensor state_pages =
      Poisoned(DType::kUint8, {1, kvcache_page_layout_page_bytes(c.Own(state_layout))}, {});
  const Tensor table = UploadIndices({0}, {}, {1, 1});
  const Tensor offsets = UploadIndices({0, 9}, {});
  const kvcache_paged_rows entries{sizeof entries, c.Layout("fp32", 64, 2), c(pages), c(table)};
  const kvcache_paged_rows state{sizeof state, state_layout, c(state_pages), c(table)};
  const kvcache_compress_batch batch{sizeof batch, c(offsets), c(offsets.view().Slice(0, 0, 1))};
  Ok(kvcache_compress_store(&entries, &state, kv, gate, &compressor, &batch, nullptr, &options));
  CHECK(RelativeError(Download<float>(pages), model.Entries(inputs)) < 1e-5);
  CHECK(Download(pages) == DownloadPlane(dense.planes(), PlaneKind::kCodes));
  int64_t position = 0;
  Ok(kvcache_first_state_position(&compressor, 9, &position));
  CHECK(position == 4);
}

TEST_CASE("A C cache reports pages, faults and logs", "[c]") {
  Structs c;
  const kvcache_cache_group group{sizeof group, c.Layout("fp8", 16), c.Layout("bf16", 16), 2, 1};
  const kvcache_cache_group* groups = &group;
  std::string logged;
  const kvcache_cache_config config{
      .size = sizeof config,
      .groups = &groups,
      .group_count = 1,
      .device = KVCACHE_CPU,
      .log = [](void* context, int32_t,
                const char* message) { *static_cast<std::string*>(context) = message; },
      .log_context = &logged};
  int64_t number = 0;
  Ok(kvcache_cache_bytes_needed(&config, &number));
  CHECK(number == int64_t{2} * 64 * (20 + 32));
  kvcache_cache* cache = nullptr;
  Ok(kvcache_cache_create(&config, &cache));
  CHECK(logged.starts_with("cache on cpu"));
  kvcache_page_allocator* allocator = kvcache_cache_allocator(cache);
  kvcache_growth growth{.tokens = 40};
  uint64_t step = 0;
  Ok(kvcache_add_sequence(allocator, nullptr, &growth.sequence));
  Ok(kvcache_cache_reserve(cache, &growth, 1, nullptr, 0, &step));
  Fails(kvcache_cache_reserve(cache, &growth, 1, nullptr, 0, &step), KVCACHE_OUT_OF_PAGES,
        "out of pages");
  Ok(kvcache_length(allocator, growth.sequence, &number));
  CHECK(number == 0);
  Ok(kvcache_reserved_length(allocator, growth.sequence, &number));
  CHECK(number == 40);
  Ok(kvcache_commit(allocator, step, nullptr, 0));

  const kvcache_page_layout* layout = nullptr;
  kvcache_tensor_view pages{.size = sizeof pages};
  Ok(kvcache_cache_layer_at(cache, 0, 1, KVCACHE_PART_KEYS, &layout, &pages));
  const kvcache_launch launch{.size = sizeof launch, .faults = kvcache_cache_faults(cache)};
  const Tensor nans = Poisoned(DType::kFp32, {1, 16}, {});
  Ok(kvcache_store(layout, &pages, c(UploadIndices({0}, {})), c(nans), &launch, nullptr));
  Fails(kvcache_store(layout, &pages, c(UploadIndices({64}, {})), c(nans), &launch, nullptr),
        KVCACHE_OUT_OF_RANGE, "got 64");
  kvcache_fault_counts counts{.size = sizeof counts};
  Ok(kvcache_fault_record_read(launch.faults, nullptr, &counts));
  CHECK(counts.non_finite_values == 16);
  Fails(kvcache_fault_record_check(launch.faults, nullptr), KVCACHE_FAULT, "NaN");
  Ok(kvcache_fault_record_reset(launch.faults, nullptr));
  Ok(kvcache_fault_record_check(launch.faults, nullptr));

  Ok(kvcache_release(allocator, growth.sequence));
  Ok(kvcache_free_pages(allocator, 0, &number));
  CHECK(number == 1);
  Fails(kvcache_cache_reserve(cache, &growth, SIZE_MAX, nullptr, 0, &step),
        KVCACHE_INVALID_ARGUMENT, "batch: got");
  kvcache_cache_destroy(cache);
}

TEST_CASE("C structs can grow, and null or unsized ones are refused", "[c]") {
  struct {
    kvcache_layout_spec known;
    int64_t later_field;
  } newer{{.size = sizeof newer, .dim = 16}, 0};
  kvcache_page_layout* layout = nullptr;
  Ok(kvcache_page_layout_create(&newer.known, &layout));
  newer.later_field = 1;
  Fails(kvcache_page_layout_create(&newer.known, &layout), KVCACHE_INVALID_ARGUMENT,
        "this version of kvcache lacks");
  newer.known.size = 0;
  Fails(kvcache_page_layout_create(&newer.known, &layout), KVCACHE_INVALID_ARGUMENT,
        "size field of 0");
  Fails(kvcache_store(layout, nullptr, nullptr, nullptr, nullptr, nullptr),
        KVCACHE_INVALID_ARGUMENT, "null pointer");
  Fails(kvcache_fault_record_create(KVCACHE_CPU, nullptr), KVCACHE_INVALID_ARGUMENT,
        "faults: got a null pointer");
  kvcache_page_layout_destroy(layout);

  kvcache_fault_record* faults = nullptr;
  Ok(kvcache_fault_record_create(KVCACHE_CPU, &faults));
  kvcache_fault_record_destroy(faults);
}

TEST_CASE("C gives the default device, and says why another cannot be used", "[c]") {
  CHECK(kvcache_default_device() == DefaultDevice().cuda_index);
  Ok(kvcache_check_device(kvcache_default_device()));
  Fails(kvcache_check_device(99), KVCACHE_UNSUPPORTED,
        std::string(CheckDevice(Device::Cuda(99)).message()));
  Fails(kvcache_check_device(-2), KVCACHE_INVALID_ARGUMENT, "device: got -2");
}

}  // namespace
}  // namespace kvcache::test
