#include "model/config.h"

#include "fuzz.h"

namespace kvcache::fuzz {

void Fuzz(const std::string& bytes) {
  using internal::Architecture;
  using internal::LayerKind;
  const absl::StatusOr<Architecture> model = internal::ReadConfig(bytes);
  if (!Accepted(model)) return;
  // What Model divides by, or makes a group of.
  Require(!model->layers.empty() && model->heads > 0 && model->dim > 0 && model->csa_ratio > 0 &&
          model->hca_ratio > 0);
  const bool compressed = model->family == Architecture::Family::kCompressed;
  for (const LayerKind kind : model->layers) {
    Require(kind == LayerKind::kFull ? !compressed : model->window > 0);
    Require(compressed || kind == LayerKind::kFull || kind == LayerKind::kSliding);
  }

  // A multimodal model's caches are those of its text model.
  const absl::StatusOr<Architecture> inner =
      internal::ReadConfig("{\"text_config\":" + bytes + "}");
  if (!inner.ok() || bytes.find("text_config") != std::string::npos) return;
  Require(inner->layers == model->layers && inner->heads == model->heads &&
          inner->dim == model->dim && inner->window == model->window);
}

}  // namespace kvcache::fuzz
