#pragma once

#include "kvcache/record_store.h"
#include "tiers/url.h"

namespace kvcache::internal {

absl::StatusOr<std::shared_ptr<RecordStore>> OpenDirectory(const Url& url);
// Only in a build with KVCACHE_HAS_VALKEY.
absl::StatusOr<std::shared_ptr<RecordStore>> OpenValkey(const Url& url);

}  // namespace kvcache::internal
