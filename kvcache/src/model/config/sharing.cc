#include "model/config/sharing.h"

#include <algorithm>

namespace kvcache::config {
namespace {

void ReadFrom(Layer& reader, size_t source) {
  reader.rows.reset();
  reader.source = static_cast<int>(source);
}

// Each of the last layers reads the last one of its kind that has rows, as in Gemma 3n.
void ShareLastLayers(Settings& settings, const Kinds& kinds, std::span<Layer> layers) {
  const size_t owners =
      layers.size() - settings.Count("num_kv_shared_layers", 0, std::ssize(layers) - 1);
  if (owners < layers.size() && !settings.Covers("num_kv_shared_layers")) {
    settings.Assume(
        "The last num_kv_shared_layers are taken to read earlier layers' keys, as in Gemma 3n.");
  }
  for (size_t layer = owners; layer < layers.size(); ++layer) {
    const size_t source = kinds.rfind(kinds[layer], owners - 1);
    layers[layer].rows.reset();
    layers[layer].indexer.reset();
    if (source != Kinds::npos && Attends(kinds[source])) ReadFrom(layers[layer], source);
  }
}

void ShareBySource(Settings& settings, const Kinds& kinds, std::span<Layer> layers) {
  constexpr std::string_view kKey = "kv_source_layers";
  if (!settings.Covers(kKey)) return;
  const std::span sources = settings.List(kKey, std::ssize(layers));
  if (sources.empty() && settings.Covers("index_layers")) {
    // Kolibri's default, counted among its indexed layers.
    constexpr size_t kSources[] = {0, 0, 0, 3, 4, 5, 5, 5, 5, 0};
    std::vector<size_t> indexed;
    for (size_t layer = 0; layer < layers.size(); ++layer) {
      if (kinds[layer] == kIndexed) indexed.push_back(layer);
    }
    if (indexed.size() > std::size(kSources)) {
      return settings.Refuse(kKey, "nothing, needs a source for each layer");
    }
    for (size_t at = 0; at < indexed.size(); ++at) {
      if (kSources[at] != at) ReadFrom(layers[indexed[at]], indexed[kSources[at]]);
    }
  }
  for (int64_t layer = 0; layer < std::min(std::ssize(layers), std::ssize(sources)); ++layer) {
    const int64_t source = settings.Number(kKey, sources[layer], 0, layer);
    if (source == layer) continue;
    if (!layers[source].rows.has_value()) {
      return settings.Refuse(kKey, "layer ", source, ", needs one with keys of its own");
    }
    ReadFrom(layers[layer], source);
  }
}

// A list has "full" or "shared" for each layer, and a string F or S.
bool ListsAsShared(Settings& settings, std::string_view key, int64_t layer) {
  const Json& list = *settings.Find(key);
  std::string_view word;
  if (const std::string_view text = input::TextOf(list); layer < std::ssize(text)) {
    word = text.substr(layer, 1);
  } else if (const std::span items = settings.List(key, layer + 1); !items.empty()) {
    word = input::TextOf(items[layer]);
  }
  if (word == "shared" || word == "S") return true;
  if (word != "full" && word != "F") {
    settings.Refuse(key, "another word for layer ", layer, ", needs \"full\" or \"shared\"");
  }
  return false;
}

// A layer that takes an earlier one's choice of tokens needs no keys to choose by.
void ShareIndexers(Settings& settings, std::span<Layer> layers) {
  if (std::ranges::none_of(layers, [](const Layer& one) { return one.indexer.has_value(); }))
    return;
  const int64_t period = std::max<int64_t>(settings.Count("index_topk_freq", 1), 1);
  const int64_t offset = settings.Count("index_skip_topk_offset", 2);
  std::string_view list;
  for (const std::string_view key : {"index_topk_pattern", "indexer_types"}) {
    if (settings.Has(key)) list = key;
  }
  for (int64_t layer = 0; layer < std::ssize(layers); ++layer) {
    if (!layers[layer].indexer.has_value()) continue;
    if (list.empty() ? std::max<int64_t>(layer - offset + 1, 0) % period == 0
                     : !ListsAsShared(settings, list, layer)) {
      continue;
    }
    if (!settings.known()) {
      return settings.Refuse(list.empty() ? "index_topk_freq" : list,
                             "shared layers, needs a model_type that is known to have them");
    }
    layers[layer].indexer.reset();
  }
}

}  // namespace

void ShareAmongLayers(Settings& settings, const Kinds& kinds, std::span<Layer> layers) {
  ShareBySource(settings, kinds, layers);
  if (!settings.Covers("kv_source_layers")) ShareLastLayers(settings, kinds, layers);
  ShareIndexers(settings, layers);
}

}  // namespace kvcache::config
