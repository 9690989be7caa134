#pragma once

// DeepSeek-V4 and V4.1, where each layer has a window of rows and may have compressed entries.

#include "model/config.h"
#include "model/config/kinds.h"
#include "model/config/settings.h"

namespace kvcache::config {

Architecture ReadCompressed(Settings& settings, const Kinds& kinds);

Architecture ReadSharedEntries(Settings& settings, bool draft_layers);

}  // namespace kvcache::config
