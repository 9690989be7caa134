#include <unistd.h>

#include <chrono>
#include <filesystem>
#include <fstream>

#include "absl/strings/str_cat.h"
#include "chart.h"
#include "commands/commands.h"
#include "commands/replay_runs.h"

namespace kvcache::tools {
namespace {

absl::Status CannotPlotTo(const std::string& path) {
  return absl::InvalidArgumentError(
      absl::StrCat("--plot: ", path, ": ", std::generic_category().message(errno)));
}

// The chart is written last, when a mistake in its path would cost the whole run.
absl::Status CheckPlotPath(const ReplayOptions& options) {
  namespace fs = std::filesystem;
  std::error_code error;
  if (fs::equivalent(options.plot, options.path, error) || fs::is_directory(options.plot, error)) {
    return absl::InvalidArgumentError("--plot: got a folder or the trace, needs a file to write");
  }
  const fs::path path = fs::absolute(options.plot, error);
  const fs::path written = fs::exists(path, error) ? path : path.parent_path();
  return access(written.c_str(), W_OK) == 0 ? absl::OkStatus() : CannotPlotTo(options.plot);
}

// Halves the size for as long as the longest request fits.
absl::StatusOr<Json> Plot(const std::vector<Request>& requests, CacheConfig config,
                          int64_t least_pages, const std::string& path) {
  constexpr size_t kMostSizes = 10;
  LineChart chart{
      "Pages in the cache", "Share of prompt tokens that hit", {}, {{"adaptive", {}}, {"lru", {}}}};
  std::vector<int64_t> sizes;
  for (int64_t pages = config.groups[0].num_pages;
       pages >= least_pages && sizes.size() < kMostSizes; pages /= 2) {
    sizes.insert(sizes.begin(), pages);
  }
  Progress progress("plot", std::ssize(requests) * std::ssize(sizes) * std::ssize(chart.lines));
  Json points = Json::array();
  for (const int64_t pages : sizes) {
    config.groups[0].num_pages = pages;
    chart.places.push_back(absl::StrCat(pages));
    points.push_back({{"pages", pages}});
    for (LineChart::Line& line : chart.lines) {
      KVCACHE_ASSIGN_OR_RETURN(config.allocator.eviction, ParseEviction(line.name));
      KVCACHE_ASSIGN_OR_RETURN(const Outcome outcome, RunMetadata(requests, config, progress));
      points.back()[line.name] =
          line.values.emplace_back(outcome.ShareOfPrompts(outcome.counters.hit_tokens));
    }
  }
  if (!(std::ofstream(path) << ToSvg(chart) << std::flush)) return CannotPlotTo(path);
  return points;
}

// One group of --pages, with a batch that takes the longest request whole.
absl::StatusOr<CacheConfig> OneGroup(const ReplayOptions& options, const PageLayout& layout,
                                     const std::vector<Request>& requests, const File& file) {
  const int64_t rows = layout.spec().rows_per_page;
  const auto pages_of = [&](const Request& request) {
    return options.metadata_only ? request.input_length / rows
                                 : (request.tokens() + rows - 1) / rows;
  };
  const Request& longest = *std::ranges::max_element(requests, {}, pages_of);
  const int64_t needed = std::max<int64_t>(pages_of(longest), 1);
  if (needed > options.pages) {
    return file.Error("line ", longest.line, ": the request needs ", needed,
                      " pages, and --pages is ", options.pages);
  }
  return CacheConfig{.groups = {{.keys = layout.spec(),
                                 .num_pages = options.pages,
                                 .host_pages = options.host_pages}},
                     .device = options.device,
                     .max_batch_sequences = 1,
                     .max_batch_tokens = needed * rows,
                     .max_sequence_tokens = needed * rows};
}

}  // namespace

absl::StatusOr<Report> Replay(const ReplayOptions& options) {
  KVCACHE_ASSIGN_OR_RETURN(const PageLayout layout, PageLayout::Create(options.layout));
  KVCACHE_ASSIGN_OR_RETURN(const EvictionFactory eviction, ParseEviction(options.eviction));
  if (options.store.has_value() && options.metadata_only) {
    return absl::InvalidArgumentError("--store: a store keeps bytes, so leave out --metadata-only");
  }
  if (!options.plot.empty()) KVCACHE_RETURN_IF_ERROR(CheckPlotPath(options));
  KVCACHE_ASSIGN_OR_RETURN(File file, File::Open(options.path));
  KVCACHE_ASSIGN_OR_RETURN(const std::vector<Request> requests,
                           ReadTrace(file, options.tokens_per_hash));
  std::optional<Capacity> capacity;
  CacheConfig config;
  if (options.card.model.empty()) {
    KVCACHE_ASSIGN_OR_RETURN(config, OneGroup(options, layout, requests, file));
  } else {
    KVCACHE_ASSIGN_OR_RETURN(capacity, CapacityOf(options.card));
    config.groups = capacity->groups;
  }
  config.allocator.eviction = eviction;
  const CacheGroup& first = config.groups[0];
  std::shared_ptr<RecordStore> store;
  if (options.store.has_value()) {
    KVCACHE_ASSIGN_OR_RETURN(store, OpenStore(*options.store));
  }

  const auto start = std::chrono::steady_clock::now();
  std::string back_end = "the allocator alone";
  if (!options.metadata_only && !capacity.has_value()) {
    KVCACHE_ASSIGN_OR_RETURN(back_end, BackEndName(options.device));
  }
  KVCACHE_ASSIGN_OR_RETURN(const Outcome outcome, [&] {
    Progress progress("replay", std::ssize(requests));
    if (capacity.has_value())
      return RunModel(requests, config, options.card.budget.batch_tokens, progress);
    return options.metadata_only ? RunMetadata(requests, config, progress)
                                 : RunBytes(requests, config, store, progress);
  }());
  const double seconds =
      std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();

  const Counters& counters = outcome.counters;
  int64_t output_tokens = 0;
  for (const Request& request : requests) output_tokens += request.output_length;
  Json json{{"device", back_end},
            {"pages", first.num_pages},
            {"host_pages", first.host_pages},
            {"eviction", options.eviction},
            {"requests", requests.size()},
            {"prompt_tokens", counters.prompt_tokens},
            {"output_tokens", output_tokens},
            {"checked_bytes", outcome.checked_bytes},
            {"seconds", seconds}};
  std::vector<std::vector<std::string>> table{
      {"requests", absl::StrCat(requests.size())},
      {"prompt tokens", absl::StrCat(counters.prompt_tokens)},
      {"output tokens", absl::StrCat(output_tokens)},
      {"read back and found equal", ByteSize(outcome.checked_bytes)}};
  const auto add_rate = [&](const char* key, const char* label, int64_t tokens, bool shown) {
    json[key] = outcome.ShareOfPrompts(tokens);
    if (shown) table.push_back({label, absl::StrFormat("%.3f", outcome.ShareOfPrompts(tokens))});
  };
  const bool tiers = first.host_pages > 0 || store != nullptr;
  add_rate("hit_rate", "hit rate", counters.hit_tokens, true);
  add_rate("device_hit_rate", "  on the device",
           counters.hit_tokens - counters.host_hit_tokens - outcome.store_hit_tokens, tiers);
  add_rate("host_hit_rate", "  from the host", counters.host_hit_tokens, first.host_pages > 0);
  add_rate("store_hit_rate", "  from the store", outcome.store_hit_tokens, store != nullptr);
  std::string size = absl::StrCat(options.pages, " pages");
  if (capacity.has_value()) {
    add_rate("uncheckpointed_rate", "cached, but past any checkpoint",
             counters.uncheckpointed_tokens, true);
    json.update({{"model", options.card.model}, {"capacity_tokens", capacity->tokens}});
    size = absl::StrCat(capacity->tokens, " tokens of ", Escaped(options.card.model));
  }
  if (store != nullptr) json["store"] = store->Name();
  for (const Metric& metric : outcome.store_metrics) {
    std::string name(metric.name);
    if (!name.ends_with("_total")) continue;
    name.resize(name.rfind('_'));
    json[name] = metric.value;
    std::ranges::replace(name, '_', ' ');
    if (metric.value != 0)
      table.push_back(
          {name, name.ends_with("bytes") ? ByteSize(metric.value) : absl::StrCat(metric.value)});
  }
  if (!options.plot.empty()) {
    const int64_t needed = config.max_sequence_tokens / first.keys.rows_per_page;
    KVCACHE_ASSIGN_OR_RETURN(json["plot"], Plot(requests, config, needed, options.plot));
  }
  return Report{absl::StrFormat("Replayed %s through %s with %s eviction, on %s, in %.1f s.\n%s",
                                Escaped(options.path), size, options.eviction, back_end, seconds,
                                Table(table)),
                json};
}

}  // namespace kvcache::tools
