// Metrics, and the list of sequences.

#include "c_api/allocators.h"

using namespace kvcache;
using namespace kvcache::c_api;

namespace {

std::vector<Metric> MetricsOf(const kvcache_page_allocator* handle) {
  const kvcache_page_allocator& allocator = Required("allocator", handle);
  return allocator.own.has_value() ? allocator.own->Metrics() : allocator.cache->Metrics();
}

}  // namespace

int64_t c_api::ValueOf(std::span<const Metric> metrics, const char* name, int32_t group) {
  const std::string_view wanted = &Required("name", name);
  for (const Metric& metric : metrics) {
    if (metric.name == wanted && metric.group == group) return metric.value;
  }
  throw Failure(internal::Error(absl::StatusCode::kNotFound, "name: got \"", wanted,
                                "\" with group ", group,
                                ", needs one that the Prometheus text lists"));
}

std::string c_api::PrometheusOf(std::span<const Metric> metrics, const kvcache_label* labels,
                                size_t count) {
  std::vector<Label> views;
  for (const kvcache_label& label : ArrayOf("labels", labels, count))
    views.push_back({&Required("name", label.name), &Required("value", label.value)});
  return Check(ToPrometheus(metrics, views));
}

kvcache_status kvcache_metric(const kvcache_page_allocator* allocator, const char* name,
                              int32_t group, int64_t* value) {
  return Guard([&] { Required("value", value) = ValueOf(MetricsOf(allocator), name, group); });
}

kvcache_status kvcache_prometheus(kvcache_page_allocator* allocator, const char** text) {
  return kvcache_prometheus_with_labels(allocator, nullptr, 0, text);
}

kvcache_status kvcache_prometheus_with_labels(kvcache_page_allocator* allocator,
                                              const kvcache_label* labels, size_t count,
                                              const char** text) {
  return Guard([&] {
    Required("allocator", allocator).text = PrometheusOf(MetricsOf(allocator), labels, count);
    Required("text", text) = allocator->text.c_str();
  });
}

kvcache_status kvcache_sequences(kvcache_page_allocator* allocator,
                                 const kvcache_sequence_info* const** sequences, size_t* count) {
  return Guard([&] {
    std::vector<kvcache_sequence_info>& live = Required("allocator", allocator).sequences;
    live.clear();
    for (const SequenceInfo& one : Check(Inspect(allocator).Sequences())) {
      live.push_back({sizeof(kvcache_sequence_info), static_cast<uint64_t>(one.sequence),
                      one.length, one.reserved_length, one.pages, one.seconds, one.pinned ? 1 : 0,
                      one.suspended ? 1 : 0});
    }
    Point(sequences, count, ListAddresses(live, allocator->listed_sequences));
  });
}
