// The methods of Cache that launch kernels on one layer's pages.

#include "cache/state.h"

namespace kvcache {
namespace {

// The caller's options, with the layer's coding if it has one.
template <class Options>
absl::StatusOr<Options> WithCoding(const Cache::Layer& layer, Options options) {
  if (layer.coding == nullptr) return options;
  if (internal::IsGiven(options.scale, options.rotation, options.channels)) {
    return internal::Invalid(
        "options: got a scale, a rotation or channels, but the layer has a coding of its own");
  }
  options.scale = layer.coding->scale;
  options.rotation = layer.coding->rotation;
  options.channels = layer.coding->channels;
  return options;
}

absl::StatusOr<AttentionPages> AttentionPagesOf(const Cache& cache, Site site) {
  KVCACHE_ASSIGN_OR_RETURN(const Cache::Layer layer, cache.LayerAt(site));
  if (layer.coding != nullptr) return AttentionPages{layer.layout, layer.pages, *layer.coding};
  const Format format = layer.layout->spec().format;
  if (InfoOf(format).traits.outer_scale == OuterScale::kStatic) {
    return internal::Invalid(site.part == Part::kKeys ? "key_coding" : "value_coding",
                             ": got none for layer ", site.layer, ", but ", format,
                             " needs one with a scale");
  }
  return AttentionPages{layer.layout, layer.pages};
}

absl::StatusOr<std::optional<int64_t>> WindowFor(const PoolSpec& pool, int group,
                                                 std::optional<int64_t> wanted) {
  const std::optional<Window>& kept = pool.window;
  if (pool.ratio != 1 || (kept.has_value() && (kept->stride != 1 || kept->tail_only))) {
    return internal::Invalid("group: got ", group,
                             ", which holds a compressor's entries or state, needs one of tokens");
  }
  if (!kept.has_value()) return wanted;
  if (wanted > kept->tokens) {
    return internal::Invalid("window: got ", wanted.value_or(0), ", needs at most the ",
                             kept->tokens, " tokens that the group keeps");
  }
  return wanted.value_or(kept->tokens);
}

}  // namespace

absl::Status Cache::Store(Site site, const TensorView& slots, const TensorView& rows,
                          const Launch& launch, const EncodeOptions& options) const {
  KVCACHE_ASSIGN_OR_RETURN(const Layer layer, LayerAt(site));
  KVCACHE_ASSIGN_OR_RETURN(const EncodeOptions coded, WithCoding(layer, options));
  return kvcache::Store(*layer.layout, layer.pages, slots, rows, state_->WithFaults(launch), coded);
}

absl::Status Cache::StoreKv(Site site, const TensorView& slots, const TensorView& keys,
                            const TensorView& values, const Launch& launch,
                            const EncodeOptions& key_options,
                            const EncodeOptions& value_options) const {
  KVCACHE_ASSIGN_OR_RETURN(const Layer key_layer, LayerAt({site.layer, Part::kKeys, site.group}));
  KVCACHE_ASSIGN_OR_RETURN(const Layer value_layer,
                           LayerAt({site.layer, Part::kValues, site.group}));
  KVCACHE_ASSIGN_OR_RETURN(const EncodeOptions coded_keys, WithCoding(key_layer, key_options));
  KVCACHE_ASSIGN_OR_RETURN(const EncodeOptions coded_values,
                           WithCoding(value_layer, value_options));
  return kvcache::StoreKv({*key_layer.layout, key_layer.pages, keys, coded_keys},
                          {*value_layer.layout, value_layer.pages, values, coded_values}, slots,
                          state_->WithFaults(launch));
}

absl::Status Cache::Gather(Site site, const Selection& selection, const Planes& out,
                           const Launch& launch) const {
  KVCACHE_ASSIGN_OR_RETURN(const Layer layer, LayerAt(site));
  return kvcache::Gather(*layer.layout, layer.pages, selection, out, state_->WithFaults(launch));
}

absl::Status Cache::Dequantize(Site site, const Selection& selection, const TensorView& out,
                               const Launch& launch, const DecodeOptions& options) const {
  KVCACHE_ASSIGN_OR_RETURN(const Layer layer, LayerAt(site));
  KVCACHE_ASSIGN_OR_RETURN(const DecodeOptions coded, WithCoding(layer, options));
  return kvcache::Dequantize(*layer.layout, layer.pages, selection, out, state_->WithFaults(launch),
                             coded);
}

absl::Status Cache::Attend(Site site, const Batch& batch, const TensorView& query,
                           const TensorView& out, const Launch& launch,
                           const AttentionOptions& options, std::optional<int64_t> window) const {
  AttentionSource source{.lengths = batch.lengths};
  KVCACHE_ASSIGN_OR_RETURN(source.keys,
                           AttentionPagesOf(*this, {site.layer, Part::kKeys, site.group}));
  KVCACHE_ASSIGN_OR_RETURN(source.values,
                           AttentionPagesOf(*this, {site.layer, Part::kValues, site.group}));
  KVCACHE_ASSIGN_OR_RETURN(source.window, WindowFor(state_->pools[site.group], site.group, window));
  if (site.group >= std::ssize(batch.groups)) {
    return internal::Invalid("batch: got one with ", batch.groups.size(),
                             " groups, needs this cache's");
  }
  source.page_table = batch.page_table(site.group);
  if (options.offsets.has_value()) {
    return internal::Invalid("offsets: got some, but the batch has its own");
  }
  AttentionOptions whole = options;
  whole.offsets = batch.offsets;
  if (!whole.workspace.has_value()) {
    KVCACHE_ASSIGN_OR_RETURN(whole.workspace, AttentionWorkspace());
  }
  return kvcache::Attend(source, query, out, state_->WithFaults(launch), whole);
}

absl::StatusOr<TensorView> Cache::AttentionWorkspace() const try {
  State::LazyWorkspace& workspace = *state_->workspace;
  const std::lock_guard lock(workspace.mutex);
  if (!workspace.tensor.has_value()) {
    KVCACHE_ASSIGN_OR_RETURN(const int64_t bytes, AttentionWorkspaceBytes(device()));
    KVCACHE_ASSIGN_OR_RETURN(Tensor tensor, Tensor::Empty(DType::kUint8, {bytes}, device()));
    return workspace.tensor.emplace(std::move(tensor)).view();
  }
  return workspace.tensor->view();
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

absl::StatusOr<Cache::Layer> Cache::LayerAt(Site site) const {
  const auto& groups = state_->map.groups;
  if (static_cast<size_t>(site.group) >= groups.size()) {
    return internal::Invalid("group: got ", site.group, ", needs one under ", groups.size());
  }
  if (static_cast<size_t>(site.part) >= groups[site.group].size()) {
    return internal::Invalid("part: got values, but group ", site.group, " has only keys");
  }
  const internal::Region& region = groups[site.group][static_cast<size_t>(site.part)];
  if (site.layer < 0 || site.layer >= region.pages.shape[0]) {
    return internal::Invalid("layer: got ", site.layer, ", needs 0 to ", region.pages.shape[0] - 1);
  }
  return Layer{&region.layout, region.pages.Select(0, site.layer), state_->codings.At(site)};
}

}  // namespace kvcache
