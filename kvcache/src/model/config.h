#pragma once

// What a config.json says of a model's caches.

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kvcache/model.h"

namespace kvcache::config {

// What a layer keeps for each token, over all ranks.
struct Rows {
  int64_t heads = 1;
  int64_t dim = 0;
  int64_t value_dim = 0;  // 0 where one row serves as both key and value.
  std::optional<Window> window{};

  friend bool operator==(const Rows&, const Rows&) = default;
};

struct Layer {
  std::optional<Rows> rows{};
  std::optional<int> source{};  // An earlier layer, whose rows it reads in place of its own.
  std::optional<Rows> indexer{};
  std::vector<StateTensor> state{};  // One rank's share.

  friend bool operator==(const Layer&, const Layer&) = default;
};

// DeepSeek-V4's compressed entries, beside each layer's window.
struct Compression {
  int64_t csa_ratio = 4;
  int64_t hca_ratio = 128;
  std::vector<int> csa_layers{};
  std::vector<int> hca_layers{};
};

// In DeepSeek-V4.1 every layer has a window, and most also read entries that an earlier one wrote.
struct SharingLayer {
  int64_t ratio = 0;     // 0 for none.
  bool writes = false;   // If not, it reads the entries of the latest layer that does.
  bool indexes = false;  // If not, it takes the choice of the latest layer that does.
};

struct Architecture {
  std::vector<Layer> layers{};  // At least one has a cache.
  std::optional<Compression> compression{};
  std::vector<SharingLayer> sharing{};  // For each layer, or for none.
  int64_t entry_indexer_dim = 0;        // With either of those two.
  std::vector<std::string> assumptions{};
};

// The bytes of the file, however it was saved. Of the options it takes `draft_layers`,
// `state_dtype` and `tensor_parallel`, which must be 1 or more.
absl::StatusOr<Architecture> Read(std::string_view bytes, const ModelOptions& options);

}  // namespace kvcache::config
