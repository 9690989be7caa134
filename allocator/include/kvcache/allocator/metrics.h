#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "kvcache/allocator/api.h"
#include "kvcache/allocator/step.h"

namespace kvcache {

// Since the allocator was made.
struct Counters {
  int64_t prompt_tokens = 0;
  int64_t hit_tokens = 0;
  int64_t host_hit_tokens = 0;  // Among hit_tokens.
  int64_t committed_steps = 0;
  int64_t aborted_steps = 0;
  int64_t out_of_pages = 0;
  int64_t copied_pages = 0;
  int64_t stored_entries = 0;
  int64_t evicted_entries = 0;
  int64_t offloaded_pages = 0;
  int64_t onloaded_pages = 0;
  int64_t dropped_events = 0;
  int64_t invalidations = 0;
  int64_t uncheckpointed_tokens = 0;  // Of prompts: in cached blocks, but past any checkpoint.
  // Of prompts that say they were preempted. The counters of prompts above leave these out.
  int64_t preempted_prompt_tokens = 0;
  int64_t preempted_hit_tokens = 0;
  int64_t moved_tokens = 0;  // Accepted drafts of a tree that changed place.
  int64_t expired_entries = 0;
  int64_t evicted_idle_milliseconds = 0;  // Summed over evicted_entries, by SetTime's clock.
};

// A live sequence or pin.
struct SequenceInfo {
  SequenceId sequence{};
  int64_t length = 0;
  int64_t reserved_length = 0;
  int64_t pages = 0;   // In all its tables, the shared ones too.
  double seconds = 0;  // Since it was added or forked, by SetTime's clock.
  bool pinned = false;
  bool suspended = false;
};

// A counter if its name ends in "_total", and else a gauge. The strings are never freed.
struct Metric {
  std::string_view name;
  std::string_view help;
  int64_t value = 0;
  int group = -1;  // Or -1 if it is not of one group.
};

// Prometheus' text format, with "kvcache_" before each name. Equal names must be adjacent.
KVCACHE_ALLOCATOR_API std::string ToPrometheus(std::span<const Metric> metrics);

// Such as {"model", "llama-3-8b"} or {"rank", "0"}.
struct Label {
  std::string_view name;
  std::string_view value;
};

// The same with these labels on every sample. Values are UTF-8. It refuses a name that Prometheus
// would, one that is there twice, and "group".
KVCACHE_ALLOCATOR_API absl::StatusOr<std::string> ToPrometheus(std::span<const Metric> metrics,
                                                               std::span<const Label> labels);

}  // namespace kvcache
