#pragma once

// The heads, widths and window of one layer's attention, and those of its indexer.

#include "model/config.h"
#include "model/config/settings.h"

namespace kvcache::config {

// For a kind that attends. Any keys of that layer alone must be the settings' overrides.
Rows RowsOf(Settings& settings, char kind, int64_t layer);

// None for a layer that has no indexer.
std::optional<Rows> IndexerOf(Settings& settings, char kind, const Rows& rows);

}  // namespace kvcache::config
