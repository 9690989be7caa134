// Metrics in Prometheus' text format.

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "errors.h"
#include "kvcache/allocator/metrics.h"

namespace kvcache {
namespace {

using internal::Invalid;

bool IsLabelName(std::string_view name) {
  return !name.empty() && !absl::ascii_isdigit(name[0]) && !name.starts_with("__") &&
         std::ranges::all_of(name, [](char c) { return absl::ascii_isalnum(c) || c == '_'; });
}

// `labels` is the caller's labels as text, each with a comma before it.
std::string Format(std::span<const Metric> metrics, const std::string& labels) {
  std::string text;
  std::string_view last;
  for (const Metric& metric : metrics) {
    const std::string name = "kvcache_" + std::string(metric.name);
    if (std::exchange(last, metric.name) != metric.name) {
      absl::StrAppend(&text, "# HELP ", name, " ", std::string(metric.help), "\n# TYPE ", name,
                      metric.name.ends_with("_total") ? " counter\n" : " gauge\n");
    }
    std::string own = labels;
    if (metric.group >= 0) absl::StrAppend(&own, ",group=\"", metric.group, "\"");
    if (!own.empty()) own = absl::StrCat("{", own.substr(1), "}");
    absl::StrAppend(&text, name, own, " ", metric.value, "\n");
  }
  return text;
}

}  // namespace

std::string ToPrometheus(std::span<const Metric> metrics) { return Format(metrics, ""); }

absl::StatusOr<std::string> ToPrometheus(std::span<const Metric> metrics,
                                         std::span<const Label> labels) try {
  constexpr int64_t kMaxLabels = 64;
  KVCACHE_RETURN_IF_ERROR(internal::CheckRange("labels", std::ssize(labels), 0, kMaxLabels));
  std::string text;
  for (const auto& [name, value] : labels) {
    if (!IsLabelName(name)) {
      return Invalid("labels: got the name \"", name,
                     "\", needs letters, digits and underscores, with no digit or __ first");
    }
    if (name == "group" || std::ranges::count(labels, name, &Label::name) > 1)
      return Invalid("labels: got the name \"", name, "\", which is taken; needs another");
    absl::StrAppend(&text, ",", std::string(name), "=\"",
                    absl::StrReplaceAll(std::string(value),
                                        {{"\\", R"(\\)"}, {"\"", R"(\")"}, {"\n", R"(\n)"}}),
                    "\"");
  }
  return Format(metrics, text);
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

}  // namespace kvcache
