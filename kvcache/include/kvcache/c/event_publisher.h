#ifndef KVCACHE_C_EVENT_PUBLISHER_H_
#define KVCACHE_C_EVENT_PUBLISHER_H_

/* Prefix events for routers, over ZeroMQ in vLLM's format. It needs libzmq.so.5 when it is made. */

#include "kvcache/c/prefix.h"

/* NOLINTBEGIN(modernize-*, performance-enum-size) */
KVCACHE_C_BEGIN

typedef struct kvcache_event_publisher kvcache_event_publisher;

typedef struct {
  size_t size;
  const char* endpoint; /* Null for "tcp://127.0.0.1:5557". */
  int64_t connect;      /* To a subscriber that binds. With 0 the publisher binds. */
  const char* topic;
  const int64_t* data_parallel_rank;
  int64_t as_arrays;
} kvcache_publisher_options;

kvcache_status kvcache_event_publisher_create(const kvcache_publisher_options* options,
                                              kvcache_event_publisher** publisher);
void kvcache_event_publisher_destroy(kvcache_event_publisher* publisher);
/* Sends all that one kvcache_take_events gave, and never waits. */
kvcache_status kvcache_event_publisher_publish(kvcache_event_publisher* publisher,
                                               const kvcache_prefix_event* const* events,
                                               size_t count);
/* With the port that was chosen. It stays the publisher's, and is null for a null one. */
const char* kvcache_event_publisher_endpoint(const kvcache_event_publisher* publisher);

KVCACHE_C_END
/* NOLINTEND(modernize-*, performance-enum-size) */

#endif /* KVCACHE_C_EVENT_PUBLISHER_H_ */
