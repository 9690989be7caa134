#pragma once

// Layers that use another layer's keys, or its indexer's choice.

#include <span>

#include "model/config.h"
#include "model/config/kinds.h"
#include "model/config/settings.h"

namespace kvcache::config {

// Takes from each of the main model's layers what it does not keep for itself.
void ShareAmongLayers(Settings& settings, const Kinds& kinds, std::span<Layer> layers);

}  // namespace kvcache::config
