#include <unistd.h>

#include <chrono>
#include <filesystem>
#include <fstream>

#include "absl/strings/str_cat.h"
#include "chart.h"
#include "commands/commands.h"
#include "commands/contents.h"
#include "commands/stored_cache.h"

namespace kvcache::tools {
namespace {

// A trace has no tokens, so each hash id is spelled in three, repeated. They depend on the id
// alone, because a store may hold another trace's prefixes.
class Prompts {
 public:
  // Valid until the next call. No logits are needed, so all of it may hit.
  Prompt Of(const Request& request) {
    tokens_.resize(request.input_length);
    for (int64_t start = 0; start < request.input_length; start += kTokensPerHash) {
      const uint64_t bits = request.hash_ids[start / kTokensPerHash] * 0x9E3779B97F4A7C15;
      const Token spelling[] = {static_cast<Token>(bits >> 33),
                                static_cast<Token>(bits >> 2 & INT32_MAX),
                                static_cast<Token>(bits & 3)};
      const int64_t count = std::min(kTokensPerHash, request.input_length - start);
      for (int64_t i = 0; i < count; ++i) tokens_[start + i] = spelling[i % 3];
    }
    return {.tokens = tokens_, .max_hit = request.input_length};
  }

 private:
  std::vector<Token> tokens_;
};

struct Outcome {
  Counters counters;
  int64_t checked_bytes = 0;
  int64_t store_hit_tokens = 0;  // Among the counters' hit_tokens.
  std::vector<Metric> store_metrics{};

  double ShareOfPrompts(int64_t tokens) const {
    return static_cast<double>(tokens) /
           static_cast<double>(std::max<int64_t>(counters.prompt_tokens, 1));
  }
};

// Requests run one at a time, in order. `step(request, sequence)` runs what did not hit.
template <class Pool, class Step>
absl::Status RunAll(const std::vector<Request>& requests, Pool& pool, Progress& progress,
                    const Step& step) {
  Prompts prompts;
  for (const Request& request : requests) {
    KVCACHE_ASSIGN_OR_RETURN(const SequenceId sequence, pool.AddSequence(prompts.Of(request)));
    KVCACHE_ASSIGN_OR_RETURN(const StepId id, step(request, sequence));
    KVCACHE_RETURN_IF_ERROR(pool.Commit(id));
    KVCACHE_RETURN_IF_ERROR(pool.Release(sequence));
    progress.Advance(1);
  }
  return absl::OkStatus();
}

absl::StatusOr<Outcome> RunMetadata(const std::vector<Request>& requests, const CacheConfig& config,
                                    Progress& progress) {
  KVCACHE_ASSIGN_OR_RETURN(PageAllocator allocator,
                           PageAllocator::Create({{config.groups[0].pool()}}, config.allocator));
  const auto step = [&](const Request& request, SequenceId sequence) -> absl::StatusOr<StepId> {
    KVCACHE_ASSIGN_OR_RETURN(const int64_t hit, allocator.Length(sequence));
    const int64_t whole = request.input_length - request.input_length % allocator.block_tokens();
    KVCACHE_ASSIGN_OR_RETURN(const StepPlan* plan, allocator.Reserve({{{sequence, whole - hit}}}));
    return plan->id;
  };
  KVCACHE_RETURN_IF_ERROR(RunAll(requests, allocator, progress, step));
  KVCACHE_RETURN_IF_ERROR(allocator.Audit());
  return Outcome{allocator.counters()};
}

// Each request is read back whole, so a hit on the wrong page shows as wrong bytes.
absl::StatusOr<Outcome> RunBytes(const std::vector<Request>& requests, const CacheConfig& config,
                                 const std::shared_ptr<RecordStore>& store, Progress& progress) {
  KVCACHE_ASSIGN_OR_RETURN(Cache cache, Cache::Create(config));
  KVCACHE_ASSIGN_OR_RETURN(
      const Contents contents,
      Contents::Create(config.groups[0].keys, config.max_sequence_tokens, config.device));
  int64_t checked_bytes = 0;
  const auto step = [&](const Request& request, SequenceId sequence) -> absl::StatusOr<StepId> {
    KVCACHE_ASSIGN_OR_RETURN(const int64_t hit, cache.allocator().Length(sequence));
    KVCACHE_ASSIGN_OR_RETURN(const Batch batch,
                             cache.Reserve({{sequence, request.tokens() - hit}}));
    KVCACHE_RETURN_IF_ERROR(contents.Store(cache, request, batch.slots()));
    KVCACHE_ASSIGN_OR_RETURN(const int64_t bytes, contents.Check(cache, request, batch));
    checked_bytes += bytes;
    return batch.step;
  };
  Outcome outcome;
  if (store == nullptr) {
    KVCACHE_RETURN_IF_ERROR(RunAll(requests, cache, progress, step));
    outcome = {cache.allocator().counters(), checked_bytes};
  } else {
    KVCACHE_ASSIGN_OR_RETURN(StoredCache stored, StoredCache::Create(cache, store));
    KVCACHE_RETURN_IF_ERROR(RunAll(requests, stored, progress, step));
    outcome = {stored.counters(), checked_bytes, stored.store_hit_tokens(), stored.Metrics()};
  }
  KVCACHE_RETURN_IF_ERROR(cache.faults().Check());
  KVCACHE_RETURN_IF_ERROR(cache.allocator().Audit());
  return outcome;
}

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

}  // namespace

absl::StatusOr<Report> Replay(const ReplayOptions& options) {
  KVCACHE_ASSIGN_OR_RETURN(const PageLayout layout, PageLayout::Create(options.layout));
  KVCACHE_ASSIGN_OR_RETURN(const EvictionFactory eviction, ParseEviction(options.eviction));
  if (options.store.has_value() && options.metadata_only) {
    return absl::InvalidArgumentError("--store: a store keeps bytes, so leave out --metadata-only");
  }
  if (!options.plot.empty()) KVCACHE_RETURN_IF_ERROR(CheckPlotPath(options));
  KVCACHE_ASSIGN_OR_RETURN(File file, File::Open(options.path));
  KVCACHE_ASSIGN_OR_RETURN(const std::vector<Request> requests, ReadTrace(file));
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
  const CacheConfig config{.groups = {{.keys = layout.spec(),
                                       .num_pages = options.pages,
                                       .host_pages = options.host_pages}},
                           .device = options.device,
                           .max_batch_sequences = 1,
                           .max_batch_tokens = needed * rows,
                           .max_sequence_tokens = needed * rows,
                           .allocator = {.eviction = eviction}};
  std::shared_ptr<RecordStore> store;
  if (options.store.has_value()) {
    KVCACHE_ASSIGN_OR_RETURN(store, OpenStore(*options.store));
  }

  const auto start = std::chrono::steady_clock::now();
  std::string back_end = "the allocator alone";
  if (!options.metadata_only) {
    KVCACHE_ASSIGN_OR_RETURN(back_end, BackEndName(options.device));
  }
  KVCACHE_ASSIGN_OR_RETURN(const Outcome outcome, [&] {
    Progress progress("replay", std::ssize(requests));
    return options.metadata_only ? RunMetadata(requests, config, progress)
                                 : RunBytes(requests, config, store, progress);
  }());
  const double seconds =
      std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();

  const Counters& counters = outcome.counters;
  int64_t output_tokens = 0;
  for (const Request& request : requests) output_tokens += request.output_length;
  Json json{{"device", back_end},
            {"pages", options.pages},
            {"host_pages", options.host_pages},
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
  const bool tiers = options.host_pages > 0 || store != nullptr;
  add_rate("hit_rate", "hit rate", counters.hit_tokens, true);
  add_rate("device_hit_rate", "  on the device",
           counters.hit_tokens - counters.host_hit_tokens - outcome.store_hit_tokens, tiers);
  add_rate("host_hit_rate", "  from the host", counters.host_hit_tokens, options.host_pages > 0);
  add_rate("store_hit_rate", "  from the store", outcome.store_hit_tokens, store != nullptr);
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
    KVCACHE_ASSIGN_OR_RETURN(json["plot"], Plot(requests, config, needed, options.plot));
  }
  return Report{
      absl::StrFormat("Replayed %s through %d pages with %s eviction, on %s, in %.1f s.\n%s",
                      Escaped(options.path), options.pages, options.eviction, back_end, seconds,
                      Table(table)),
      json};
}

}  // namespace kvcache::tools
