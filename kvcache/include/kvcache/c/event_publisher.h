#ifndef KVCACHE_C_EVENT_PUBLISHER_H_
#define KVCACHE_C_EVENT_PUBLISHER_H_

/**
 * @file
 * Publishing a prefix cache's events to cache-aware routers, over ZeroMQ in vLLM's format.
 */

#include "kvcache/c/prefix.h"

/* NOLINTBEGIN(modernize-*, performance-enum-size) */
KVCACHE_C_BEGIN

/**
 * A ZeroMQ socket that sends one allocator's prefix events to routers. One thread at a time may use
 * it, and only in the process that created it.
 */
typedef struct kvcache_event_publisher kvcache_event_publisher;

/** Where and how an event publisher sends. */
typedef struct {
  size_t size; /**< The `sizeof` of this struct. */
  /**
   * A ZeroMQ address, in which a port of `*` takes a free one. Null for `tcp://127.0.0.1:5557`.
   * Events hold the tokens of prompts, and nothing authenticates readers, so open it only to a
   * network that you trust.
   */
  const char* endpoint;
  /** Flag: connects to a subscriber that binds `endpoint`. With 0 the publisher binds it. */
  int64_t connect;
  /** The topic of every message. Null is the same as "". */
  const char* topic;
  /** Points to the data-parallel rank to put in each message. Null for none. */
  const int64_t* data_parallel_rank;
  /** Flag: encodes each event as an array, as older releases of vLLM do, instead of a map. */
  int64_t as_arrays;
} kvcache_publisher_options;

/**
 * Creates a publisher, and binds or connects its socket. `options` may be null. Free it with
 * `kvcache_event_publisher_destroy`.
 *
 * It loads `libzmq.so.5`, and gives `KVCACHE_UNSUPPORTED` if that is missing. An endpoint that
 * ZeroMQ cannot use gives `KVCACHE_INVALID_ARGUMENT`.
 */
kvcache_status kvcache_event_publisher_create(const kvcache_publisher_options* options,
                                              kvcache_event_publisher** publisher);

/**
 * Frees a publisher, or does nothing for null. It waits up to a second for subscribers to get what
 * was published.
 */
void kvcache_event_publisher_destroy(kvcache_event_publisher* publisher);

/**
 * Sends all that one `kvcache_take_events` gave as one message, and never waits. The allocator
 * needs `detailed_events`. Checkpoints are left out. After a gap in the events' numbers, the
 * message says that all was cleared, so that a router knows too little and never too much. Gives
 * `KVCACHE_UNSUPPORTED` in a forked child.
 */
kvcache_status kvcache_event_publisher_publish(kvcache_event_publisher* publisher,
                                               const kvcache_prefix_event* const* events,
                                               size_t count);

/**
 * Returns the publisher's address, with the port that was chosen for a `*`, or null for a null
 * publisher. The publisher owns the string, which lives as long as it does.
 */
const char* kvcache_event_publisher_endpoint(const kvcache_event_publisher* publisher);

KVCACHE_C_END
/* NOLINTEND(modernize-*, performance-enum-size) */

#endif /* KVCACHE_C_EVENT_PUBLISHER_H_ */
