#pragma once

// From a model's architecture to its cache groups.

#include <string>
#include <string_view>
#include <vector>

#include "kvcache/capacity.h"

namespace kvcache {

// The state of a compressor, as a group's window.
constexpr Window StateWindowOf(int64_t ratio, bool overlap) {
  return {.tokens = overlap ? ratio : 0, .stride = ratio, .tail_only = true};
}

// With no format, it is what FlashMLA and DeepGEMM read for DeepSeek's models, and else fp8.
struct ModelOptions {
  std::optional<Format> format{};
  std::optional<Format> value_format{};   // These two default to `format`.
  std::optional<Format> window_format{};  // Of a sliding window's keys.
  std::optional<Format> indexer_format{};
  DType state_dtype = DType::kFp32;  // That of the compressors' inputs, and of recurrent matrices.
  int tensor_parallel = 1;           // Each rank has its share of the heads, and at least one.
  // As in CacheGroup, for each group of a model with keys and values.
  int64_t keep_first = 0;
  int64_t keep_recent = 0;
  Format keep_format = Format::kBf16;
  // Of the groups that have a row for each token. Recurrent state has snapshots as far apart.
  int64_t rows_per_page = 64;
  // Also the layers that predict drafts (MTP), numbered on from the model's last.
  bool draft_layers = false;
  bool state_in_place = false;  // As in Recurrence.
};

struct ModelGroup {
  // "kv", "window", "recurrent", "indexer", "csa", "hca", or one of the last three with "_state".
  // V4.1 has "entries_2", "entries_2_state", "indexer_2", "entries_1" and "indexer_1", by their
  // ratio. Where layers of one kind differ in shape, several groups have the same name.
  std::string name;
  CacheGroup group;         // With no pages.
  std::vector<int> layers;  // The model's layer for each of the group's.
};

class KVCACHE_API Model {
 public:
  static constexpr int64_t kMaxConfigBytes = int64_t{1} << 24;

  // "llama-3-8b" (or "gqa"), "deepseek-v3.2", "deepseek-v4-flash", "deepseek-v4-pro" or
  // "deepseek-v4.1-flash", in any case. "deepseek-" may be left out. Any other name is kNotFound.
  static absl::StatusOr<Model> Preset(std::string_view name, const ModelOptions& options = {});

  // The bytes of a Hugging Face config.json, in UTF-8 or UTF-16.
  static absl::StatusOr<Model> FromConfig(std::string_view json, const ModelOptions& options = {});

  const std::vector<ModelGroup>& groups() const { return groups_; }

  // What the reader had to guess, and which keys it did not understand, as sentences. None for an
  // architecture that it knows.
  const std::vector<std::string>& assumptions() const { return assumptions_; }

  // Where a layer of the model is in the group of that name. V4.1's layers share sites: the
  // first layer that has one writes it, and later ones only read it. A layer with entries and no
  // indexer takes the latest choice.
  absl::StatusOr<Site> SiteOf(int layer, std::string_view name) const;

  // kvcache::Fit on the model's groups.
  absl::StatusOr<Capacity> Fit(const Budget& budget) const;

 private:
  class GroupList;
  // A layer of the model, and a site of another's that it reads.
  struct Reader {
    int layer;
    Site site;
  };

  Model(std::vector<ModelGroup> groups, std::vector<Reader> readers,
        std::vector<std::string> assumptions)
      : groups_(std::move(groups)),
        readers_(std::move(readers)),
        assumptions_(std::move(assumptions)) {}

  std::vector<ModelGroup> groups_;
  std::vector<Reader> readers_;
  std::vector<std::string> assumptions_;
};

}  // namespace kvcache
