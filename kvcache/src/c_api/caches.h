#pragma once

// The handles of allocators and caches, and the arguments that they share.

#include "c_api/convert.h"

struct kvcache_page_allocator {
  kvcache::Cache* cache = nullptr;
  std::optional<kvcache::PageAllocator> own{};
  // What the latest calls pointed their callers to.
  std::vector<kvcache_prefix_event> events{};
  std::vector<const kvcache_prefix_event*> listed_events{};
  std::vector<kvcache::PrefixKey> keys{};
  std::string text{};
  std::vector<kvcache_sequence_info> sequences{};
  std::vector<const kvcache_sequence_info*> listed_sequences{};
  // `events` point into these. They wait for the next call if there was no memory to convert them.
  std::vector<kvcache::PrefixEvent> taken{};
  bool undelivered = false;
};

struct kvcache_cache {
  kvcache::Cache cache;
  kvcache_page_allocator allocator{&cache};
  std::optional<kvcache::Batch> latest{};
};

namespace kvcache::c_api {

inline Cache& From(kvcache_cache* cache) { return Required("cache", cache).cache; }
inline const Cache& From(const kvcache_cache* cache) { return Required("cache", cache).cache; }

// A Prompt, and the copies of media that it views.
class PromptFrom {
 public:
  explicit PromptFrom(const kvcache_prompt* prompt);
  PromptFrom(const PromptFrom&) = delete;
  PromptFrom& operator=(const PromptFrom&) = delete;
  ~PromptFrom() = default;

  operator const Prompt&() const { return prompt_; }

 private:
  std::vector<Media> media_;
  Prompt prompt_;
};

// The value of the metric of that name and group.
int64_t ValueOf(std::span<const Metric> metrics, const char* name, int32_t group);
std::string PrometheusOf(std::span<const Metric> metrics, const kvcache_label* labels,
                         size_t count);

std::optional<Window> From(const kvcache_window* window);
std::optional<Recurrence> From(const kvcache_recurrence* recurrence);
CacheGroup From(const kvcache_cache_group* group);
AllocatorOptions From(const kvcache_allocator_options* options);
RecordOrigin From(const kvcache_record_origin* origin);
std::vector<Entry> From(const kvcache_entry* entries, size_t count);
std::span<const Growth> From(const kvcache_growth* batch, size_t count);

}  // namespace kvcache::c_api
