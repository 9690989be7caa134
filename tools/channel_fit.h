#pragma once

#include "kvcache/kvcache.h"

namespace kvcache::tools {

// float32 [heads, dim]
struct ChannelTables {
  Tensor offset;
  Tensor scale;

  Channels view() const { return {offset.view(), scale.view()}; }
};

// The tables, on `device`, that give the least squared error to the host's `rows` of
// [tokens, heads, dim] once they are rotated. It is kvcache.hf.calibrate's fit, for a model that
// depends on every token and channel alike.
absl::StatusOr<ChannelTables> FitChannels(const TensorView& rows, Device device);

}  // namespace kvcache::tools
