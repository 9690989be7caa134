#pragma once

#include "c_api/convert.h"

struct kvcache_record_store {
  std::shared_ptr<kvcache::RecordStore> store;
};

namespace kvcache::c_api {

QueueOptions From(const kvcache_queue_options* options);

}  // namespace kvcache::c_api
