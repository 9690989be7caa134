#include "kvcache/calibration.h"

#include <filesystem>
#include <fstream>

#include "support/c_structs.h"

namespace kvcache::test {
namespace {

// Two layers of three heads: keys of 32 and values of 16. Each table counts up from 1.
constexpr const char* kCalibrationPath =
    KVCACHE_SOURCE_DIR "/tests/fuzz/seeds/calibration/counting.safetensors";

float FirstOf(const std::optional<TensorView>& table) {
  return table.has_value() ? *static_cast<const float*>(table->data) : 0;
}

CacheGroup TwoHeadGroup(Format format, int layers) {
  return {.keys = {.format = format, .dim = 32, .heads = 2},
          .values = LayoutSpec{.format = format, .dim = 16, .heads = 2},
          .layers = layers,
          .num_pages = 1};
}

TEST_CASE("A calibration gives each format its coding", "[calibration]") {
  const Calibration calibration = Must(Calibration::Load(kCalibrationPath));
  CHECK(Describe(calibration.tables().value_scale) == "float32[2, 3, 16]");
  for (const Format format : {Format::kFp8, Format::kFp8Static, Format::kNvfp4Static}) {
    const CacheGroup group = Must(calibration.Apply(TwoHeadGroup(format, 1), std::array{1}, 1));
    REQUIRE((group.key_coding.size() == 1 && group.value_coding.size() == 1));
    const LayerCoding& keys = group.key_coding[0];
    const LayerCoding& values = group.value_coding[0];
    CHECK(std::holds_alternative<double>(keys.scale) == (format != Format::kFp8));
    CHECK((keys.rotation.size == 32 && values.rotation.size == 0));
    CHECK(Describe(keys.channels.scale.value_or(TensorView())) == "float32[2, 32]");
    CHECK(FirstOf(keys.channels.offset) == 1 + (3 + 1) * 32);
    CHECK(FirstOf(values.channels.scale) == 1 + (3 + 1) * 16);
  }
  CacheGroup wide = Must(calibration.Apply(TwoHeadGroup(Format::kFp8, 2)));
  wide.keys.format = Format::kBf16;
  wide.values.reset();
  wide = Must(calibration.Apply(wide));
  CHECK((wide.key_coding.empty() && wide.value_coding.empty()));
  Refused(calibration.Apply(TwoHeadGroup(Format::kFp8, 2), {}, 2), "first_head: got 2");
  Refused(calibration.Apply(TwoHeadGroup(Format::kMlaFp8, 2)), "dim: got 32");
}

TEST_CASE("A huge table is refused from the header alone", "[calibration]") {
  std::string header;
  for (const char* name : {"key_offset", "key_scale", "value_offset", "value_scale"}) {
    header += std::string(header.empty() ? "{\"" : ",\"") + name +
              R"(":{"dtype":"F32","shape":[512,512,512],"data_offsets":[0,536870912]})";
  }
  header += '}';
  const uint64_t length = header.size();
  const std::filesystem::path path = "huge_calibration.safetensors";
  std::ofstream(path, std::ios::binary).write(reinterpret_cast<const char*>(&length), sizeof length)
      << header;
  Refused(Calibration::Load(path), "key_offset: got shape [512, 512, 512], needs 1 to 16777216");
  std::filesystem::remove(path);
  Refused(Calibration::Load(path), "huge_calibration.safetensors: No such file");
  Refused(Calibration::Load("-"), "-: No such file");
}

BACKEND_TEST("A calibration in C makes the cache that C++ makes", "[calibration]") {
  const Calibration expected = Must(Calibration::Load(kCalibrationPath));
  const std::array<int32_t, 2> layers{1, 0};
  const CacheGroup plain = TwoHeadGroup(Format::kNvfp4Static, 2);
  const uint64_t fingerprint =
      Must(Cache::Create({{Must(expected.Apply(plain, layers, 1))}, device})).Fingerprint();
  CHECK(fingerprint != Must(Cache::Create({{Must(expected.Apply(plain))}, device})).Fingerprint());

  kvcache_calibration* loaded = nullptr;
  Fails(kvcache_calibration_load(nullptr, &loaded), KVCACHE_INVALID_ARGUMENT, "path");
  Ok(kvcache_calibration_load(kCalibrationPath, &loaded));
  std::array<kvcache_tensor_view, 4> views{};
  for (kvcache_tensor_view& view : views) view.size = sizeof view;
  kvcache_calibration_tables tables{sizeof tables, &views[0], &views[1], &views[2], &views[3]};
  Ok(kvcache_calibration_get_tables(loaded, &tables));
  kvcache_calibration* copy = nullptr;
  Ok(kvcache_calibration_create(&tables, &copy));
  tables.value_scale = nullptr;
  Fails(kvcache_calibration_create(&tables, &copy), KVCACHE_INVALID_ARGUMENT, "value_scale");
  kvcache_calibration_destroy(loaded);

  Structs c;
  const auto layout_of = [&](int64_t dim) {
    const kvcache_layout_spec spec{
        .size = sizeof spec, .format = "nvfp4_static", .dim = dim, .heads = 2};
    kvcache_page_layout* layout = nullptr;
    Ok(kvcache_page_layout_create(&spec, &layout));
    return c.Own(layout);
  };
  kvcache_cache_group group{offsetof(kvcache_cache_group, key_coding), layout_of(32), layout_of(16),
                            2, 1};
  Fails(kvcache_calibration_apply(copy, &group, nullptr, 0, 0), KVCACHE_INVALID_ARGUMENT, "size");
  group.size = sizeof group;
  Fails(kvcache_calibration_apply(copy, &group, layers.data(), 1, 0), KVCACHE_INVALID_ARGUMENT,
        "layers: got 1");
  CHECK(group.key_coding == nullptr);
  kvcache_cache_group later = group;
  Ok(kvcache_calibration_apply(copy, &group, layers.data(), layers.size(), 1));
  Ok(kvcache_calibration_apply(copy, &later, nullptr, 0, 0));

  const kvcache_cache_group* listed = &group;
  const kvcache_cache_config config{sizeof config, &listed, 1, device.cuda_index};
  kvcache_cache* cache = nullptr;
  Ok(kvcache_cache_create(&config, &cache));
  kvcache_calibration_destroy(copy);
  CHECK(kvcache_cache_fingerprint(cache) == fingerprint);
  kvcache_cache_destroy(cache);
}

}  // namespace
}  // namespace kvcache::test
