#include <deque>

#include "c_api/convert.h"

using namespace kvcache;
using namespace kvcache::c_api;

struct kvcache_calibration {
  // The codings that groups were given, as C structs. Deques, because they point to each other.
  std::deque<kvcache_tensor_view> views{};
  std::deque<kvcache_decode_options> codings{};
  std::deque<std::vector<const kvcache_decode_options*>> lists{};
  Calibration calibration;

  const kvcache_tensor_view* Keep(const std::optional<TensorView>& view) {
    if (!view.has_value()) return nullptr;
    kvcache_tensor_view& kept = views.emplace_back(kvcache_tensor_view{.size = sizeof kept});
    Write("group", &kept, *view);
    return &kept;
  }

  std::span<const kvcache_decode_options* const> Keep(const std::vector<LayerCoding>& given) {
    auto& list = lists.emplace_back();
    for (const LayerCoding& coding : given) {
      const double* scale = std::get_if<double>(&coding.scale);
      codings.push_back({.size = sizeof(kvcache_decode_options),
                         .scale = scale != nullptr ? *scale : 0,
                         .rotation = coding.rotation.size,
                         .channel_offset = Keep(coding.channels.offset),
                         .channel_scale = Keep(coding.channels.scale)});
      list.push_back(&codings.back());
    }
    return list;
  }
};

kvcache_status kvcache_calibration_load(const char* path, kvcache_calibration** calibration) {
  return Guard([&] {
    kvcache_calibration*& out = Required("calibration", calibration);
    out = new kvcache_calibration{.calibration = Check(Calibration::Load(&Required("path", path)))};
  });
}

kvcache_status kvcache_calibration_create(const kvcache_calibration_tables* tables,
                                          kvcache_calibration** calibration) {
  return Guard([&] {
    kvcache_calibration*& out = Required("calibration", calibration);
    const kvcache_calibration_tables given = Read("tables", tables);
    const CalibrationTables views{
        From("key_offset", given.key_offset), From("key_scale", given.key_scale),
        From("value_offset", given.value_offset), From("value_scale", given.value_scale)};
    out = new kvcache_calibration{.calibration = Check(Calibration::Create(views))};
  });
}

void kvcache_calibration_destroy(kvcache_calibration* calibration) { delete calibration; }

kvcache_status kvcache_calibration_get_tables(const kvcache_calibration* calibration,
                                              const kvcache_calibration_tables* tables) {
  return Guard([&] {
    const CalibrationTables own = Required("calibration", calibration).calibration.tables();
    const kvcache_calibration_tables out = Read("tables", tables);
    for (const auto& [to, view] :
         {std::pair{out.key_offset, own.key_offset}, std::pair{out.key_scale, own.key_scale},
          std::pair{out.value_offset, own.value_offset},
          std::pair{out.value_scale, own.value_scale}}) {
      if (to != nullptr) Write("tables", to, view);
    }
  });
}

kvcache_status kvcache_calibration_apply(kvcache_calibration* calibration,
                                         kvcache_cache_group* group, const int32_t* layers,
                                         size_t layer_count, int64_t first_head) {
  return Guard([&] {
    kvcache_calibration& owner = Required("calibration", calibration);
    kvcache_cache_group given = Read("group", group);
    if (given.size < offsetof(kvcache_cache_group, value_coding_count) + sizeof(size_t)) {
      throw Failure(internal::Invalid("group: got a size of ", given.size,
                                      ", needs one that holds its codings"));
    }
    Check(internal::CheckRange("group.layers", given.layers, 0, INT32_MAX));
    CacheGroup plain{.keys = From(given.keys).spec(),
                     .layers = static_cast<int>(std::max<int64_t>(given.layers, 1))};
    if (given.values != nullptr) plain.values = From(given.values).spec();
    const CacheGroup coded =
        Check(owner.calibration.Apply(plain, ArrayOf("layers", layers, layer_count), first_head));
    const std::span keys = owner.Keep(coded.key_coding);
    const std::span values = owner.Keep(coded.value_coding);
    given.key_coding = keys.data();
    given.key_coding_count = keys.size();
    given.value_coding = values.data();
    given.value_coding_count = values.size();
    Write("group", group, given);
  });
}
