#pragma once

// What the keys that nothing read say about the reading, judged by their names.

#include "model/config/families.h"

namespace kvcache::config {

// Refuses signs of recurrent, looped, shared or cross-attention layers that the family does not
// account for: a cache that left those out would serve hits that the model cannot use.
absl::Status RefuseSigns(const Json& object, Settings& settings, const Family& family);

// Adds to `keys` those that may bear on the cache. For a known architecture, only those whose
// names say that they do.
void CollectUnread(const Json& object, Settings& settings, std::set<std::string_view>& keys);

// The assumption that names them.
std::string NotUnderstood(const std::set<std::string_view>& keys);

// Whether a model_type says that the model is recurrent.
bool NamesRecurrence(std::string_view type);

}  // namespace kvcache::config
