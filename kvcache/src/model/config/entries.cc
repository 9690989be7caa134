#include "model/config/entries.h"

namespace kvcache::config {
namespace {

Architecture WindowInEach(Settings& settings, size_t layers) {
  const Window window{.tokens = settings.Size("sliding_window")};
  const Rows rows{.dim = settings.Size("head_dim"), .window = window};
  return {.layers = std::vector(layers, Layer{rows}),
          .entry_indexer_dim = settings.Size("index_head_dim", 128)};
}

int64_t RatioOf(Settings& settings, std::initializer_list<std::string_view> keys, int64_t ratio) {
  constexpr int64_t kMaxRatio = 256;
  for (const std::string_view key : keys) ratio = settings.Size(key, ratio, kMaxRatio);
  return ratio;
}

// Sets a flag in each layer that the list names.
void MarkSources(Settings& settings, std::string_view key, bool SharingLayer::* flag,
                 std::vector<SharingLayer>& layers) {
  if (!settings.Has(key)) settings.Refuse(key, "nothing, needs a list of layers");
  for (const Json& item : settings.List(key)) {
    const int64_t layer = settings.Number(key, item, 0, std::ssize(layers) - 1);
    if (layers[layer].ratio == 0) settings.Refuse(key, "layer ", layer, ", which has no entries");
    layers[layer].*flag = true;
  }
}

void CheckSharing(Settings& settings, std::span<const SharingLayer> layers) {
  SharingLayer writer;
  SharingLayer chooser;
  for (int index = 0; const SharingLayer& layer : layers) {
    if (layer.writes) writer = layer;
    if (layer.indexes) chooser = layer;
    if (layer.ratio != 0 && (writer.ratio != layer.ratio || chooser.ratio != layer.ratio)) {
      settings.Refuse(
          writer.ratio != layer.ratio ? "kv_source_layer_ids" : "index_source_layer_ids",
          "no source of ratio ", layer.ratio, " for layer ", index, ", needs one at or before it");
    }
    if (layer.indexes && !writer.indexes) {
      settings.Refuse("index_source_layer_ids", "layer ", index,
                      ", but its entries' layer writes no keys for an indexer");
    }
    ++index;
  }
}

}  // namespace

Architecture ReadCompressed(Settings& settings, const Kinds& kinds) {
  Compression compression;
  for (int layer = 0; layer < std::ssize(kinds); ++layer) {
    if (kinds[layer] == kCsa) {
      compression.csa_layers.push_back(layer);
    } else if (kinds[layer] == kHca) {
      compression.hca_layers.push_back(layer);
    } else if (kinds[layer] != kSliding) {
      settings.Refuse("layer_types", "other layers beside compressed ones, needs sliding ones");
    }
  }
  compression.csa_ratio = RatioOf(settings,
                                  {"compress_rate_csa", "compress_rates.compress_rate_csa",
                                   "compress_rates.compressed_sparse_attention"},
                                  compression.csa_ratio);
  compression.hca_ratio = RatioOf(settings,
                                  {"compress_rate_hca", "compress_rates.compress_rate_hca",
                                   "compress_rates.heavily_compressed_attention"},
                                  compression.hca_ratio);
  Architecture model = WindowInEach(settings, kinds.size());
  model.compression = std::move(compression);
  return model;
}

Architecture ReadSharedEntries(Settings& settings, bool draft_layers) {
  constexpr std::string_view kKey = "compress_ratios";
  const int64_t main_layers = settings.Size("num_hidden_layers", 0, kMaxLayers);
  const int64_t drafts = draft_layers ? settings.Count("num_mtp_modules", 0, kMaxLayers) : 0;
  if (!settings.Has(kKey)) {
    settings.Refuse(kKey, "nothing beside kv_source_layer_ids, needs one for each of ", main_layers,
                    " layers");
  }
  const std::span ratios = settings.List(kKey, main_layers);
  std::vector<SharingLayer> sharing(main_layers + drafts);
  for (size_t layer = 0; layer < std::min(sharing.size(), ratios.size()); ++layer) {
    sharing[layer].ratio = settings.Number(kKey, ratios[layer], 0, 2);
  }
  MarkSources(settings, "kv_source_layer_ids", &SharingLayer::writes, sharing);
  MarkSources(settings, "index_source_layer_ids", &SharingLayer::indexes, sharing);
  CheckSharing(settings, sharing);
  settings.Find("candidate_source_layer_id");  // It narrows later choices, and keeps nothing.
  Architecture model = WindowInEach(settings, sharing.size());
  model.sharing = std::move(sharing);
  return model;
}

}  // namespace kvcache::config
