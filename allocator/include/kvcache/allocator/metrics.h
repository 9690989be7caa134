#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "kvcache/allocator/api.h"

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

}  // namespace kvcache
