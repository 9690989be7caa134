#pragma once

#include <string>
#include <vector>

#include "cache/memory_map.h"
#include "kvcache/cache.h"
#include "kvcache/quant/memory.h"

namespace kvcache::internal {

bool IsGiven(const Scale& scale, const Rotation& rotation, const Channels& channels);

// The codings of a cache's layers, with its own copies of their tensors.
class LayerCodings {
 public:
  // The values are checked on the host, so a bad one is refused whatever the device.
  static absl::StatusOr<LayerCodings> Create(std::span<const CacheGroup> groups,
                                             const MemoryMap& map, Device device);

  // Null for none. The site is one of the cache's.
  const LayerCoding* At(Site site) const;

  // What a group's codings add to the fingerprint's text, which is nothing if it has none. Stored
  // records depend on it.
  std::string FingerprintText(int group, int layers) const;

 private:
  struct Kept {
    std::optional<LayerCoding> coding;
    uint64_t digest = 0;
  };

  const Kept* Find(Site site) const;
  absl::StatusOr<Kept> Keep(const LayerCoding& given, const LayoutSpec& spec, Device device);

  std::vector<std::array<std::vector<Kept>, 2>> groups_;  // By part, and then as they were given.
  std::vector<Tensor> tensors_;
};

}  // namespace kvcache::internal
