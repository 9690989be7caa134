#pragma once

// From a model's architecture to its cache groups, and from a budget to their sizes.

#include <string>
#include <string_view>
#include <vector>

#include "kvcache/cache.h"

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
  DType state_dtype = DType::kFp32;  // That of the compressors' inputs.
  int tensor_parallel = 1;           // Each rank has its share of the heads, and at least one.
  // As in CacheGroup, for each group of a model with keys and values.
  int64_t keep_first = 0;
  int64_t keep_recent = 0;
  Format keep_format = Format::kBf16;
};

struct ModelGroup {
  // "kv", "window", "indexer", "csa", "hca", or one of the last three with "_state". V4.1 has
  // "entries_2", "entries_2_state", "indexer_2", "entries_1" and "indexer_1", by their ratio.
  std::string name;
  CacheGroup group;         // With no pages.
  std::vector<int> layers;  // The model's layer for each of the group's.
};

struct Budget {
  int64_t memory = 0;  // In bytes, for the pages on the device.
  int64_t host_memory = 0;
  // Windows, exact rows and compressor state take room for each sequence and each token of a step.
  int64_t sequences = 64;
  int64_t batch_tokens = 8192;
  int64_t checkpoint_tokens = AllocatorOptions().checkpoint_tokens;
};

struct Capacity {
  std::vector<CacheGroup> groups;
  int64_t tokens = 0;
  int64_t host_tokens = 0;
  double bytes_per_token = 0;  // With its share of the checkpoints.
  int64_t fixed_bytes = 0;     // For the budget's sequences and batch.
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

  // Where a layer of the model is in the group of that name. V4.1's layers share sites: the
  // first layer that has one writes it, and later ones only read it. A layer with entries and no
  // indexer takes the latest choice.
  absl::StatusOr<Site> SiteOf(int layer, std::string_view name) const;

  absl::StatusOr<Capacity> Fit(const Budget& budget) const;

 private:
  class GroupList;
  // A layer of the model, and a site of another's that it reads.
  struct Reader {
    int layer;
    Site site;
  };

  Model(std::vector<ModelGroup> groups, std::vector<Reader> readers)
      : groups_(std::move(groups)), readers_(std::move(readers)) {}

  std::vector<ModelGroup> groups_;
  std::vector<Reader> readers_;
};

}  // namespace kvcache
