#include "model/config.h"

#include <algorithm>

#include "fuzz.h"

namespace kvcache::fuzz {
namespace {

// What Model divides by, indexes with, or makes a group of.
void CheckLayers(const config::Architecture& model) {
  Require(std::ranges::any_of(model.layers, [](auto& one) { return one != config::Layer{}; }));
  for (int index = 0; const config::Layer& layer : model.layers) {
    for (const std::optional<config::Rows>& rows : {layer.rows, layer.indexer}) {
      if (!rows.has_value()) continue;
      Require(rows->heads > 0 && rows->dim > 0 && rows->window.value_or(Window{1}).tokens > 0);
    }
    if (const std::optional<int> source = layer.source; source.has_value()) {
      const int writer = *source;
      Require(!layer.rows.has_value() && writer >= 0 && writer < index &&
              model.layers[writer].rows.has_value());
    }
    for (const StateTensor& tensor : layer.state) {
      Require(std::ranges::all_of(tensor.shape, [](int64_t size) { return size > 0; }));
    }
    ++index;
  }
  Require(model.sharing.empty() || model.sharing.size() == model.layers.size());
  Require((model.entry_indexer_dim > 0) ==
          (model.compression.has_value() || !model.sharing.empty()));
  if (model.compression.has_value()) {
    Require(model.compression->csa_ratio > 0 && model.compression->hca_ratio > 0);
  }
}

}  // namespace

void Fuzz(const std::string& bytes) {
  const absl::StatusOr<config::Architecture> drafted =
      config::Read(bytes, {.tensor_parallel = 2, .draft_layers = true});
  if (Accepted(drafted)) CheckLayers(*drafted);
  const absl::StatusOr<config::Architecture> model = config::Read(bytes, {});
  if (!Accepted(model)) return;
  CheckLayers(*model);

  // A multimodal model's caches are those of its text model.
  const absl::StatusOr<config::Architecture> inner =
      config::Read("{\"text_config\":" + bytes + "}", {});
  Require(!inner.ok() ||
          (inner->layers == model->layers && inner->assumptions == model->assumptions));
}

}  // namespace kvcache::fuzz
