#pragma once

#include <string>

#include "kvcache/event_publisher.h"

namespace kvcache::internal {

// The MessagePack of a KVEventBatch, or nothing if no event is for routers. `next_number` is that
// which the first event has unless some were lost.
std::string VllmBatchOf(std::span<const PrefixEvent> events, uint64_t next_number,
                        double unix_seconds, const PublisherOptions& options);

}  // namespace kvcache::internal
