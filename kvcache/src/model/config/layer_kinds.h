#pragma once

// The kind of each layer: from the config's own list if it has one, or from its family's pattern.

#include "model/config/families.h"

namespace kvcache::config {

// The main model's, of which there is at least one.
Kinds KindsOf(Settings& settings, const Family& family);

// For a layer with keys of its own, which must be the settings' overrides.
void SettleOwnWindow(Settings& settings, const Json& overrides, char& kind);

// Those of the layers that predict drafts, which follow `layers` others. `own` is an object that
// describes them, or null. One that no list gives is of kind `unlisted`.
Kinds DraftKindsOf(Settings& settings, const Family& family, const Json* own, int64_t layers,
                   char unlisted);

}  // namespace kvcache::config
