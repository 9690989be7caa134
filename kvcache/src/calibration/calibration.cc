#include "kvcache/calibration.h"

#include <numeric>

#include "calibration/tables.h"
#include "errors.h"

namespace kvcache {
namespace {

using internal::Invalid;

absl::StatusOr<std::vector<int>> ModelLayersOf(const CacheGroup& group, std::span<const int> given,
                                               int64_t model_layers) {
  if (given.empty()) {
    if (group.layers != model_layers) {
      return Invalid("group: got ", group.layers, " layers, needs the calibration's ", model_layers,
                     ", or `layers` to say which they are");
    }
    std::vector<int> all(model_layers);
    std::iota(all.begin(), all.end(), 0);
    return all;
  }
  if (std::ssize(given) != group.layers) {
    return Invalid("layers: got ", given.size(), ", needs one for each of the group's ",
                   group.layers);
  }
  for (const int layer : given) {
    KVCACHE_RETURN_IF_ERROR(internal::CheckRange("layers", layer, 0, model_layers - 1));
  }
  return std::vector(given.begin(), given.end());
}

absl::StatusOr<std::vector<LayerCoding>> CodingsFor(Part part, const LayoutSpec& given,
                                                    const TensorView& offset,
                                                    const TensorView& scale,
                                                    std::span<const int> layers,
                                                    int64_t first_head) {
  KVCACHE_ASSIGN_OR_RETURN(const PageLayout layout, PageLayout::Create(given));
  const LayoutSpec& spec = layout.spec();
  const int64_t model_heads = offset.shape[1];
  if (spec.dim != offset.shape[2] || spec.heads > model_heads) {
    return Invalid("group: got ", part == Part::kKeys ? "keys" : "values", " of [", spec.heads,
                   " heads, ", spec.dim, "], needs the calibration's [", model_heads, " heads, ",
                   offset.shape[2], "] or some of its heads");
  }
  KVCACHE_RETURN_IF_ERROR(
      internal::CheckRange("first_head", first_head, 0, model_heads - spec.heads));

  std::vector<LayerCoding> codings;
  const Format format = spec.format;
  if (format == Format::kBf16 || format == Format::kFp16 || format == Format::kFp32) return codings;
  LayerCoding coding;
  // The tables bring rows to unit power.
  if (InfoOf(format).traits.outer_scale == OuterScale::kStatic) coding.scale = 1.0;
  if (part == Part::kKeys) {
    coding.rotation.size = static_cast<int>(std::min<int64_t>(spec.dim & -spec.dim, 128));
  }
  for (const int layer : layers) {
    coding.channels = {offset.Select(0, layer).Slice(0, first_head, spec.heads),
                       scale.Select(0, layer).Slice(0, first_head, spec.heads)};
    codings.push_back(coding);
  }
  return codings;
}

}  // namespace

absl::StatusOr<Calibration> Calibration::Load(const std::string& path) try {
  // To File, "-" is standard input, which a library must leave alone.
  KVCACHE_ASSIGN_OR_RETURN(input::File file, input::File::Open(path == "-" ? "./-" : path));
  KVCACHE_ASSIGN_OR_RETURN(internal::OwnedTables tables, internal::ReadTables(file));
  return Calibration(std::move(tables));
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

absl::StatusOr<Calibration> Calibration::Create(const CalibrationTables& tables) try {
  KVCACHE_ASSIGN_OR_RETURN(internal::OwnedTables owned,
                           internal::CopyTables({tables.key_offset, tables.key_scale,
                                                 tables.value_offset, tables.value_scale}));
  return Calibration(std::move(owned));
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

CalibrationTables Calibration::tables() const {
  return {tables_[0], tables_[1], tables_[2], tables_[3]};
}

absl::StatusOr<CacheGroup> Calibration::Apply(const CacheGroup& group, std::span<const int> layers,
                                              int64_t first_head) const try {
  const CalibrationTables all = tables();
  KVCACHE_ASSIGN_OR_RETURN(const std::vector<int> chosen,
                           ModelLayersOf(group, layers, all.key_offset.shape[0]));
  CacheGroup coded = group;
  KVCACHE_ASSIGN_OR_RETURN(coded.key_coding, CodingsFor(Part::kKeys, group.keys, all.key_offset,
                                                        all.key_scale, chosen, first_head));
  coded.value_coding.clear();
  if (group.values.has_value()) {
    KVCACHE_ASSIGN_OR_RETURN(coded.value_coding,
                             CodingsFor(Part::kValues, *group.values, all.value_offset,
                                        all.value_scale, chosen, first_head));
  }
  return coded;
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

}  // namespace kvcache
