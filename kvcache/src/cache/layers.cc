// The methods of Cache that launch kernels on one layer's pages.

#include "cache/state.h"
#include "cache/state_page.h"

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

// Exact rows take the steps that make a key, and none of those that only quantizing needs.
EncodeOptions ForExactRows(const EncodeOptions& options) {
  return {.norm = options.norm, .rope = options.rope};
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
                                                 std::optional<int64_t> wanted, int64_t longest) {
  const std::optional<Window>& kept = pool.window;
  if (kept.has_value() && (pool.ratio != 1 || kept->stride != 1 || kept->tail_only)) {
    return internal::Invalid("group: got ", group,
                             ", which holds a compressor's state, needs one of tokens or entries");
  }
  if (!kept.has_value()) return wanted;
  if (kept->chunked && longest > kept->tokens) {
    return internal::Invalid("batch: got a max_length of ", longest, ", but group ", group,
                             " is chunked; needs at most one chunk of ", kept->tokens);
  }
  if (wanted > kept->tokens) {
    return internal::Invalid("window: got ", wanted.value_or(0), ", needs at most the ",
                             kept->tokens, " tokens that the group keeps");
  }
  return wanted.value_or(kept->tokens);
}

// Of a group's own pages, with every row visible.
absl::StatusOr<AttentionSource> SourceOf(const Cache& cache, int layer, int group, bool has_values,
                                         const Batch& batch) {
  AttentionSource source{.lengths = batch.lengths};
  KVCACHE_ASSIGN_OR_RETURN(source.keys, AttentionPagesOf(cache, {layer, Part::kKeys, group}));
  if (has_values) {
    KVCACHE_ASSIGN_OR_RETURN(source.values, AttentionPagesOf(cache, {layer, Part::kValues, group}));
  }
  if (group >= std::ssize(batch.groups)) {
    return internal::Invalid("batch: got one with ", batch.groups.size(),
                             " groups, needs this cache's");
  }
  source.page_table = batch.page_table(group);
  return source;
}

// The store before has already looked for duplicates among the same tokens.
Launch AfterOwnStore(Launch launch) {
  launch.check_duplicates = false;
  return launch;
}

}  // namespace

std::optional<int> Cache::ExactGroupOf(int group) const {
  if (static_cast<size_t>(group) >= state_->exact.size()) return std::nullopt;
  const std::optional<internal::ExactRows>& exact = state_->exact[group];
  return exact.has_value() ? std::optional(exact->group) : std::nullopt;
}

absl::StatusOr<TensorView> Cache::ExactSlotsOf(int group, const TensorView& slots) const {
  const std::optional<int> exact = ExactGroupOf(group);
  if (!exact.has_value()) {
    return internal::Invalid("group: got ", group, ", needs one that keeps exact rows");
  }
  return state_->batch.SameSlotsIn(*exact, group, slots);
}

absl::Status Cache::Store(Site site, const TensorView& slots, const TensorView& rows,
                          const Launch& launch, const EncodeOptions& options) const {
  KVCACHE_ASSIGN_OR_RETURN(const Layer layer, RowsAt(site));
  KVCACHE_ASSIGN_OR_RETURN(const EncodeOptions coded, WithCoding(layer, options));
  const Launch on = state_->WithFaults(launch);
  const std::optional<int> exact = ExactGroupOf(site.group);
  if (!exact.has_value()) return kvcache::Store(*layer.layout, layer.pages, slots, rows, on, coded);
  KVCACHE_ASSIGN_OR_RETURN(const TensorView exact_slots, ExactSlotsOf(site.group, slots));
  KVCACHE_ASSIGN_OR_RETURN(const Layer wide, RowsAt({site.layer, site.part, *exact}));
  KVCACHE_RETURN_IF_ERROR(kvcache::Store(*layer.layout, layer.pages, slots, rows, on, coded));
  return kvcache::Store(*wide.layout, wide.pages, exact_slots, rows, AfterOwnStore(on),
                        ForExactRows(options));
}

absl::Status Cache::StoreKv(Site site, const TensorView& slots, const TensorView& keys,
                            const TensorView& values, const Launch& launch,
                            const EncodeOptions& key_options,
                            const EncodeOptions& value_options) const {
  const auto store = [&](int group, const TensorView& own_slots, const Launch& on,
                         const EncodeOptions& for_keys,
                         const EncodeOptions& for_values) -> absl::Status {
    KVCACHE_ASSIGN_OR_RETURN(const Layer key_layer, RowsAt({site.layer, Part::kKeys, group}));
    KVCACHE_ASSIGN_OR_RETURN(const Layer value_layer, RowsAt({site.layer, Part::kValues, group}));
    KVCACHE_ASSIGN_OR_RETURN(const EncodeOptions coded_keys, WithCoding(key_layer, for_keys));
    KVCACHE_ASSIGN_OR_RETURN(const EncodeOptions coded_values, WithCoding(value_layer, for_values));
    return kvcache::StoreKv({*key_layer.layout, key_layer.pages, keys, coded_keys},
                            {*value_layer.layout, value_layer.pages, values, coded_values},
                            own_slots, state_->WithFaults(on));
  };
  const std::optional<int> exact = ExactGroupOf(site.group);
  if (!exact.has_value()) return store(site.group, slots, launch, key_options, value_options);
  KVCACHE_ASSIGN_OR_RETURN(const TensorView exact_slots, ExactSlotsOf(site.group, slots));
  KVCACHE_RETURN_IF_ERROR(store(site.group, slots, launch, key_options, value_options));
  return store(*exact, exact_slots, AfterOwnStore(launch), ForExactRows(key_options),
               ForExactRows(value_options));
}

absl::Status Cache::Gather(Site site, const Selection& selection, const Planes& out,
                           const Launch& launch, const GatherOptions& options) const {
  KVCACHE_ASSIGN_OR_RETURN(const Layer layer, RowsAt(site));
  return kvcache::Gather(*layer.layout, layer.pages, selection, out, state_->WithFaults(launch),
                         options);
}

absl::Status Cache::Dequantize(Site site, const Selection& selection, const TensorView& out,
                               const Launch& launch, const DecodeOptions& options) const {
  KVCACHE_ASSIGN_OR_RETURN(const Layer layer, RowsAt(site));
  KVCACHE_ASSIGN_OR_RETURN(const DecodeOptions coded, WithCoding(layer, options));
  return kvcache::Dequantize(*layer.layout, layer.pages, selection, out, state_->WithFaults(launch),
                             coded);
}

absl::Status Cache::Attend(Site site, const Batch& batch, const TensorView& query,
                           const TensorView& out, const Launch& launch,
                           const AttentionOptions& options, std::optional<int64_t> window) const {
  const CacheSource source{.site = site, .window = window};
  return AttendSources({&source, 1}, batch, query, out, launch, options);
}

absl::Status Cache::AttendSources(std::span<const CacheSource> sources, const Batch& batch,
                                  const TensorView& query, const TensorView& out,
                                  const Launch& launch, const AttentionOptions& options) const {
  KVCACHE_RETURN_IF_ERROR(
      internal::CheckRange("sources", std::ssize(sources), 1, kMaxAttentionSources));
  std::array<AttentionSource, size_t{2} * kMaxAttentionSources> all;
  size_t count = 0;
  for (const auto& [site, slots, window, value_dim] : sources) {
    KVCACHE_RETURN_IF_ERROR(RowsAt({.layer = site.layer, .group = site.group}).status());
    const bool has_values = state_->map.groups[site.group].size() > 1;
    KVCACHE_ASSIGN_OR_RETURN(AttentionSource own,
                             SourceOf(*this, site.layer, site.group, has_values, batch));
    const PoolSpec& pool = state_->pools[site.group];
    KVCACHE_ASSIGN_OR_RETURN(own.window, WindowFor(pool, site.group, window, batch.max_length));
    own.keep_first = pool.window.value_or(Window{}).keep_first;
    own.value_dim = value_dim;
    own.ratio = pool.ratio;
    own.slots = slots;
    if (slots.has_value()) {
      own.window = window;
      own.keep_first = 0;
    } else if (const std::optional<internal::ExactRows>& exact = state_->exact[site.group]) {
      // The longer source comes last, so that its first rows are fetched while the other ends.
      AttentionSource& wide = all[count++];
      KVCACHE_ASSIGN_OR_RETURN(wide, SourceOf(*this, site.layer, exact->group, true, batch));
      wide.window = own.window;
      wide.keep_first = own.keep_first;
      wide.only_first = own.skip_first = exact->first;
      wide.only_recent = own.skip_recent = exact->recent;
    }
    all[count++] = own;
  }
  if (options.offsets.has_value()) {
    return internal::Invalid("offsets: got some, but the batch has its own");
  }
  AttentionOptions whole = options;
  whole.offsets = batch.offsets;
  if (batch.has_trees && !whole.tree_mask.has_value()) whole.tree_mask = batch.tree_mask;
  if (!whole.workspace.has_value()) {
    KVCACHE_ASSIGN_OR_RETURN(whole.workspace, AttentionWorkspace());
  }
  return kvcache::Attend(std::span(all).first(count), query, out, state_->WithFaults(launch),
                         whole);
}

absl::StatusOr<TensorView> Cache::AttentionWorkspace() const try {
  State::LazyWorkspace& workspace = *state_->workspace;
  const std::lock_guard lock(workspace.mutex);
  if (!workspace.tensor.has_value()) {
    const bool two = state_->pools.size() > 1;
    KVCACHE_ASSIGN_OR_RETURN(const int64_t bytes, AttentionWorkspaceBytes(device(), two ? 2 : 1));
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

absl::StatusOr<Cache::Layer> Cache::RowsAt(Site site) const {
  absl::StatusOr<Layer> layer = LayerAt(site);
  if (!layer.ok() || state_->recurrent[site.group].empty()) return layer;
  return internal::Invalid("group: got ", site.group, ", which is recurrent, needs one of rows");
}

absl::StatusOr<TensorView> Cache::StateAt(Site site, int tensor) const {
  KVCACHE_ASSIGN_OR_RETURN(const Layer layer, LayerAt(site));
  const std::vector<StateTensor>& state = state_->recurrent[site.group];
  if (state.empty()) return internal::Invalid("group: got ", site.group, ", needs a recurrent one");
  KVCACHE_RETURN_IF_ERROR(internal::CheckRange("tensor", tensor, 0, std::ssize(state) - 1));
  return internal::StateTensorIn(layer.pages, state, tensor);
}

}  // namespace kvcache
