#pragma once

#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace kvcache::internal {

enum class LayerKind : uint8_t { kFull, kSliding, kCsa, kHca };

// In DeepSeek-V4.1 every layer has a window, and most also read entries that an earlier one wrote.
struct SharingLayer {
  int64_t ratio = 0;     // 0 for none.
  bool writes = false;   // If not, it reads the entries of the latest layer that does.
  bool indexes = false;  // If not, it takes the choice of the latest layer that does.
};

// What a config.json says of a model's caches.
struct Architecture {
  enum class Family : uint8_t { kHeads, kLatent, kCompressed, kSharedEntries };

  Family family = Family::kHeads;
  std::vector<LayerKind> layers;
  int64_t heads = 1;
  int64_t dim = 0;
  int64_t value_dim = 0;
  int64_t window = 0;
  int64_t indexer_dim = 0;  // 0 for no indexer.
  int64_t csa_ratio = 4;
  int64_t hca_ratio = 128;
  std::vector<SharingLayer> sharing{};  // For each layer of kSharedEntries.
};

// The bytes of the file, however it was saved.
absl::StatusOr<Architecture> ReadConfig(std::string_view bytes);

}  // namespace kvcache::internal
