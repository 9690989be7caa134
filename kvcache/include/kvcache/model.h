#pragma once

/// @file
/// Derives a model's cache groups from its Hugging Face config.json, or from a preset. See
/// docs/models.md.

#include <string>
#include <string_view>
#include <vector>

#include "kvcache/capacity.h"

namespace kvcache {

/// Returns the `CacheGroup::window` of a group that holds a compressor's state pages, for that
/// `Compressor::ratio` and `Compressor::overlap`. It keeps just the rows that `CompressStore`
/// needs.
constexpr Window StateWindowOf(int64_t ratio, bool overlap) {
  return {.tokens = overlap ? ratio : 0, .stride = ratio, .tail_only = true};
}

/// The choices about a model's cache that its config does not make.
struct ModelOptions {
  /// The format of keys and of compressed entries. The default is the format that FlashMLA reads
  /// for DeepSeek's models, and `fp8` for any other.
  std::optional<Format> format{};
  std::optional<Format> value_format{};  ///< The format of values. The default is `format`.
  /// The format of the keys of sliding-window layers. The default is `format`.
  std::optional<Format> window_format{};
  /// The format of the keys of DeepSeek's indexer. The default is `fp8_pow2`, which DeepGEMM reads.
  std::optional<Format> indexer_format{};
  /// The dtype of the compressors' inputs, and of recurrent state matrices: fp32, bf16 or fp16.
  DType state_dtype = DType::kFp32;
  /// The number of tensor-parallel ranks, a divisor or a multiple of the KV heads. The groups are
  /// those of one rank, which has its share of the heads, and at least one.
  int tensor_parallel = 1;
  /// How many first tokens have exact rows: `CacheGroup::keep_first` for each "kv" and "window"
  /// group but a chunked one. The model must have separate keys and values.
  int64_t keep_first = 0;
  /// How many latest tokens have exact rows: `CacheGroup::keep_recent` for each "kv" and "window"
  /// group but a chunked one. The model must have separate keys and values.
  int64_t keep_recent = 0;
  Format keep_format = Format::kBf16;  ///< The format of the exact rows.
  /// The page size of the groups that have a row for each token, from 1 to 2^20. It is also the
  /// `Recurrence::snapshot_tokens` of recurrent groups.
  int64_t rows_per_page = 64;
  /// Whether to include the layers that predict drafts (multi-token prediction, MTP). They are
  /// numbered on from the model's last layer.
  bool draft_layers = false;
  /// Whether the engine's kernels update recurrent state in place: `Recurrence::in_place`.
  bool state_in_place = false;
};

/// One of a model's cache groups, with the model layers that it serves.
struct ModelGroup {
  /// What the group holds. Where layers of one kind differ in shape, several groups share a name.
  ///
  /// - "kv": rows for every token.
  /// - "window": rows of layers with a sliding window or chunked attention.
  /// - "recurrent": recurrent state.
  /// - "indexer": the keys of DeepSeek's indexer.
  /// - "csa", "hca": the entries of DeepSeek-V4's two compressors.
  /// - "csa_state", "hca_state", "indexer_state": the raw rows that wait for a compressor.
  /// - "entries_2", "entries_2_state", "indexer_2", "entries_1", "indexer_1": DeepSeek-V4.1's
  ///   groups, named by their ratio.
  std::string name;
  CacheGroup group;         ///< The group, with no pages yet. `Model::Fit` sizes its pools.
  std::vector<int> layers;  ///< For each of the group's layers, its index in the model.
};

/// The cache groups that a model's architecture needs, and where each of its layers is in them. It
/// holds no weights or pages, and never changes.
class KVCACHE_API Model {
 public:
  /// The largest config that `FromConfig` reads, 16 MiB.
  static constexpr int64_t kMaxConfigBytes = int64_t{1} << 24;

  /// Returns a built-in model: "llama-3-8b" (or "gqa"), "deepseek-v3.2", "deepseek-v4-flash",
  /// "deepseek-v4-pro" or "deepseek-v4.1-flash". Case does not matter, and "deepseek-" may be left
  /// out.
  ///
  /// Fails with `kNotFound` for any other name, and with `kInvalidArgument` if `options` does not
  /// suit the model.
  static absl::StatusOr<Model> Preset(std::string_view name, const ModelOptions& options = {});

  /// Reads a model from the contents of a Hugging Face config.json, in UTF-8 or UTF-16. Check
  /// `assumptions` for anything that had to be guessed.
  ///
  /// Fails with `kInvalidArgument` if `json` is malformed or over `kMaxConfigBytes`, if it
  /// describes a cache that the reader cannot work out, or if `options` does not suit the model.
  static absl::StatusOr<Model> FromConfig(std::string_view json, const ModelOptions& options = {});

  /// Returns the groups, in the order that `Site::group` and `Capacity::groups` follow.
  const std::vector<ModelGroup>& groups() const { return groups_; }

  /// Returns sentences that say what the config reader had to guess, and which keys it did not
  /// understand. It is empty for a known architecture with only the keys that it expects.
  const std::vector<std::string>& assumptions() const { return assumptions_; }

  /// Returns the site of the model's layer `layer` in the group called `name`, with `Part::kKeys`.
  /// Fails with `kInvalidArgument` if that layer is in no such group.
  ///
  /// Several layers may share a site, as in DeepSeek-V4.1. The first of them writes it, and the
  /// later ones only read it. A V4.1 layer that has entries but no indexer reuses the latest
  /// indexer's top k.
  absl::StatusOr<Site> SiteOf(int layer, std::string_view name) const;

  /// Sizes the pools of the model's groups for `budget`, by `kvcache::Fit`. Fails with
  /// `kInvalidArgument` if the budget is invalid or too small for one block.
  absl::StatusOr<Capacity> Fit(const Budget& budget) const;

 private:
  class GroupList;
  // A layer of the model that reads a site which another layer writes.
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
