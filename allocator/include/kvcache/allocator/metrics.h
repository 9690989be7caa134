#pragma once

/// @file
/// The allocator's counters and gauges, and their export in Prometheus' text format.

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "kvcache/allocator/api.h"
#include "kvcache/allocator/step.h"

namespace kvcache {

/// Running totals since the allocator was created. `PageAllocator::TakeOver` carries them over.
struct Counters {
  /// Tokens in the prompts of added sequences. Pins and preempted requests are left out.
  int64_t prompt_tokens = 0;
  /// Those of `prompt_tokens` that were found in the cache, on adding a sequence or on catching up.
  int64_t hit_tokens = 0;
  /// Those of `hit_tokens` that would have been missed without the host tier.
  int64_t host_hit_tokens = 0;
  /// Steps that were committed.
  int64_t committed_steps = 0;
  /// Steps that were aborted or cancelled.
  int64_t aborted_steps = 0;
  /// Calls that were refused with `kResourceExhausted`.
  int64_t out_of_pages = 0;
  /// Pages that step plans copied before a write (copy-on-write).
  int64_t copied_pages = 0;
  /// Blocks and checkpoints added to the device: published, loaded from the host tier or imported.
  int64_t stored_entries = 0;
  /// Entries evicted from either tier to make room, those that moved to the host tier included.
  int64_t evicted_entries = 0;
  /// Pages copied from the device to the host pool.
  int64_t offloaded_pages = 0;
  /// Pages copied from the host pool to the device.
  int64_t onloaded_pages = 0;
  /// Events that were lost because their queue was full.
  int64_t dropped_events = 0;
  /// Calls of `PageAllocator::Invalidate`.
  int64_t invalidations = 0;
  /// Those of `prompt_tokens` that were in cached blocks, but missed because they lay past the last
  /// checkpoint.
  int64_t uncheckpointed_tokens = 0;
  /// Tokens in the prompts that set `Prompt::preempted`.
  int64_t preempted_prompt_tokens = 0;
  /// Those of `preempted_prompt_tokens` that were found in the cache.
  int64_t preempted_hit_tokens = 0;
  /// Accepted drafts of a tree whose rows had to move to close a gap.
  int64_t moved_tokens = 0;
  /// Entries removed at the end of their `Prompt::lifetime_seconds`.
  int64_t expired_entries = 0;
  /// How long the `evicted_entries` had been idle, summed, on the clock of
  /// `PageAllocator::SetTime`.
  int64_t evicted_idle_milliseconds = 0;
};

/// Describes a sequence or a pin that has not been released.
struct SequenceInfo {
  /// The id of the sequence or pin.
  SequenceId sequence{};
  /// The length in committed tokens.
  int64_t length = 0;
  /// The length including the tokens of open steps.
  int64_t reserved_length = 0;
  /// The pages in the sequence's tables in all groups, shared pages included.
  int64_t pages = 0;
  /// The time since the sequence was added or forked, on the clock of `PageAllocator::SetTime`.
  double seconds = 0;
  /// Whether `PageAllocator::Pin` made it.
  bool pinned = false;
  /// Whether the sequence is swapped out to the host pool.
  bool suspended = false;
};

/// One sample of a counter or a gauge. The strings of the library's own metrics are never freed.
struct Metric {
  /// The name, without the `kvcache_` prefix. A counter's ends in `_total`; any other is a gauge's.
  std::string_view name;
  /// One line that describes the metric, for Prometheus' HELP.
  std::string_view help;
  /// The counter's total, or the gauge's present value.
  int64_t value = 0;
  /// The group that the sample describes, or -1 if it is not about a single group.
  int group = -1;
};

/// Formats `metrics` in Prometheus' text format, with `kvcache_` before each name and a `group`
/// label on the samples that have a group. Samples with the same name must be adjacent.
///
/// Throws `std::bad_alloc` if host memory runs out.
KVCACHE_ALLOCATOR_API std::string ToPrometheus(std::span<const Metric> metrics);

/// A Prometheus label, such as `{"model", "llama-3-8b"}` or `{"rank", "0"}`.
struct Label {
  /// ASCII letters, digits and underscores. It must not start with a digit or two underscores.
  std::string_view name;
  /// Any UTF-8 text. `ToPrometheus` escapes it.
  std::string_view value;
};

/// Formats `metrics` in Prometheus' text format, with `kvcache_` before each name and `labels` on
/// every sample. Samples with the same name must be adjacent.
///
/// Returns `kInvalidArgument` for more than 64 labels, or for a label's name that Prometheus does
/// not allow, that occurs twice or that is `group`.
KVCACHE_ALLOCATOR_API absl::StatusOr<std::string> ToPrometheus(std::span<const Metric> metrics,
                                                               std::span<const Label> labels);

}  // namespace kvcache
