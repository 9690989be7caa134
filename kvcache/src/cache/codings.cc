#include "cache/codings.h"

#include "errors.h"
#include "fingerprint.h"
#include "rows/plan.h"

namespace kvcache::internal {
namespace {

// Calls visit(name, tensor) for each tensor of a coding, in an order that never changes.
template <class Visitor>
absl::Status VisitTensors(LayerCoding& coding, const Visitor& visit) {
  if (auto* scale = std::get_if<TensorView>(&coding.scale)) {
    KVCACHE_RETURN_IF_ERROR(visit("scale", *scale));
  }
  for (const auto& [name, tensor] : {std::pair{"rotation", &coding.rotation.matrix},
                                     std::pair{"channel_offset", &coding.channels.offset},
                                     std::pair{"channel_scale", &coding.channels.scale}}) {
    if (tensor->has_value()) KVCACHE_RETURN_IF_ERROR(visit(name, **tensor));
  }
  return absl::OkStatus();
}

void AppendBytes(std::string& text, std::string_view name, const void* data, int64_t bytes) {
  absl::StrAppend(&text, ";", Text(name), " ", bytes, " ");
  text.append(static_cast<const char*>(data), bytes);
}

}  // namespace

bool IsGiven(const Scale& scale, const Rotation& rotation, const Channels& channels) {
  return !std::holds_alternative<std::monostate>(scale) || rotation.size != 0 ||
         rotation.matrix.has_value() || channels.offset.has_value() || channels.scale.has_value();
}

absl::StatusOr<LayerCodings::Kept> LayerCodings::Keep(const LayerCoding& given,
                                                      const LayoutSpec& spec, Device device) {
  if (!IsGiven(given.scale, given.rotation, given.channels)) return Kept{};
  LayerCoding coding = given;
  std::vector<Tensor> on_host;
  KVCACHE_RETURN_IF_ERROR(
      VisitTensors(coding, [&](std::string_view name, TensorView& tensor) -> absl::Status {
        constexpr int64_t kLargestMatrix = int64_t{128} * 128;
        const int64_t most = std::max(spec.heads * spec.dim, kLargestMatrix);
        KVCACHE_RETURN_IF_ERROR(CheckContiguous(name, tensor, tensor.device));
        if (tensor.elements() > most) {
          return Invalid(name, ": got ", tensor, ", needs at most ", most, " values");
        }
        KVCACHE_ASSIGN_OR_RETURN(Tensor copy, Tensor::CopyOf(tensor, Device::Cpu()));
        tensor = on_host.emplace_back(std::move(copy));
        return absl::OkStatus();
      }));
  const RowShape shape{{}, {&spec.heads, 1}, Device::Cpu()};
  KVCACHE_RETURN_IF_ERROR(
      CodingOf({spec.format, spec.dim}, shape, {}, coding.scale, coding.rotation).status());
  KVCACHE_RETURN_IF_ERROR(ChannelMapOf(coding.channels, shape, spec.dim).status());

  // A number and a tensor of that one number are the same scale.
  std::string text = absl::StrCat("rotation ", coding.rotation.size);
  if (const double* number = std::get_if<double>(&coding.scale)) {
    const auto scale = static_cast<float>(*number);
    AppendBytes(text, "scale", &scale, sizeof scale);
  }
  KVCACHE_RETURN_IF_ERROR(
      VisitTensors(coding, [&](std::string_view name, TensorView& tensor) -> absl::Status {
        AppendBytes(text, name, tensor.data, tensor.elements() * SizeOf(tensor.dtype));
        KVCACHE_ASSIGN_OR_RETURN(Tensor copy, Tensor::CopyOf(tensor, device));
        tensor = tensors_.emplace_back(std::move(copy));
        return absl::OkStatus();
      }));
  return Kept{coding, FingerprintOf(text)};
}

absl::StatusOr<LayerCodings> LayerCodings::Create(std::span<const CacheGroup> groups,
                                                  const MemoryMap& map, Device device) {
  LayerCodings codings;
  for (size_t index = 0; index < groups.size(); ++index) {
    const CacheGroup& group = groups[index];
    auto& parts = codings.groups_.emplace_back();
    for (size_t part = 0; part < parts.size(); ++part) {
      const char* name = part == 0 ? "key_coding" : "value_coding";
      const std::vector<LayerCoding>& given = part == 0 ? group.key_coding : group.value_coding;
      if (!given.empty() && part >= map.groups[index].size()) {
        return Invalid(name, ": got one, but group ", index, " has only keys");
      }
      if (given.size() > 1 && std::ssize(given) != group.layers) {
        return Invalid(name, ": got ", given.size(), ", needs one, or one for each of ",
                       group.layers, " layers");
      }
      for (const LayerCoding& coding : given) {
        absl::StatusOr<Kept> kept =
            codings.Keep(coding, map.groups[index][part].layout.spec(), device);
        if (!kept.ok()) return Prefixed(kept.status(), name, "[", parts[part].size(), "]: ");
        parts[part].push_back(*std::move(kept));
      }
    }
  }
  return codings;
}

const LayerCodings::Kept* LayerCodings::Find(Site site) const {
  const std::vector<Kept>& all = groups_[site.group][static_cast<size_t>(site.part)];
  return all.empty() ? nullptr : &all[all.size() == 1 ? 0 : site.layer];
}

const LayerCoding* LayerCodings::At(Site site) const {
  const Kept* kept = Find(site);
  return kept != nullptr && kept->coding.has_value() ? &*kept->coding : nullptr;
}

std::string LayerCodings::FingerprintText(int group, int layers) const {
  std::string text;
  for (const Part part : {Part::kKeys, Part::kValues}) {
    for (int layer = 0; layer < layers; ++layer) {
      const Site site{layer, part, group};
      if (At(site) == nullptr) continue;
      absl::StrAppend(&text, " coding ", static_cast<int>(part), " ", layer, " ",
                      Find(site)->digest);
    }
  }
  return text;
}

}  // namespace kvcache::internal
