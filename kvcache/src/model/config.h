#pragma once

#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace kvcache::internal {

enum class LayerKind : uint8_t { kFull, kSliding, kCsa, kHca };

// What a config.json says of a model's caches.
struct Architecture {
  enum class Family : uint8_t { kHeads, kLatent, kCompressed };

  Family family = Family::kHeads;
  std::vector<LayerKind> layers;
  int64_t heads = 1;
  int64_t dim = 0;
  int64_t value_dim = 0;
  int64_t window = 0;
  int64_t indexer_dim = 0;  // 0 for no indexer.
  int64_t csa_ratio = 4;
  int64_t hca_ratio = 128;
};

// The bytes of the file, however it was saved.
absl::StatusOr<Architecture> ReadConfig(std::string_view bytes);

}  // namespace kvcache::internal
