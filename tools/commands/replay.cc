#include <chrono>
#include <deque>

#include "absl/strings/str_cat.h"
#include "commands/commands.h"
#include "commands/contents.h"

namespace kvcache::tools {
namespace {

struct Totals {
  int64_t prompt_tokens = 0;
  int64_t output_tokens = 0;
  int64_t reserved_tokens = 0;
  int64_t checked_bytes = 0;
  int64_t most_live = 0;
};

// Requests stay in the pool until their pages are needed, oldest first, and are checked only as
// they leave. So a page given to two owners shows as wrong bytes. `Pool` is Cache or PageAllocator.
template <class Pool, class Admit, class Check>
absl::Status Run(const std::vector<Request>& requests, Pool& pool, const Admit& admit,
                 const Check& check, Totals& totals) {
  std::deque<std::pair<const Request*, SequenceId>> live;
  const auto retire = [&]() -> absl::Status {
    const auto [request, sequence] = live.front();
    live.pop_front();
    KVCACHE_RETURN_IF_ERROR(check(*request, sequence));
    return pool.Release(sequence);
  };
  Progress progress("replay", totals.prompt_tokens + totals.output_tokens);
  for (const Request& request : requests) {
    KVCACHE_ASSIGN_OR_RETURN(const SequenceId sequence, pool.AddSequence());
    absl::Status status = admit(request, sequence);
    for (; absl::IsResourceExhausted(status) && !live.empty(); status = admit(request, sequence)) {
      KVCACHE_RETURN_IF_ERROR(retire());
    }
    KVCACHE_RETURN_IF_ERROR(status);
    live.emplace_back(&request, sequence);
    totals.reserved_tokens += request.tokens();
    totals.most_live = std::max<int64_t>(totals.most_live, std::ssize(live));
    progress.Advance(request.tokens());
  }
  while (!live.empty()) KVCACHE_RETURN_IF_ERROR(retire());
  return absl::OkStatus();
}

absl::Status RunMetadata(const std::vector<Request>& requests, const ReplayOptions& options,
                         Totals& totals) {
  KVCACHE_ASSIGN_OR_RETURN(
      PageAllocator allocator,
      PageAllocator::Create({{{options.pages, options.layout.rows_per_page}}}));
  return Run(
      requests, allocator,
      [&](const Request& request, SequenceId sequence) {
        return allocator.Reserve({{{sequence, request.tokens()}}});
      },
      [](const Request&, SequenceId) { return absl::OkStatus(); }, totals);
}

absl::Status RunBytes(const std::vector<Request>& requests, const ReplayOptions& options,
                      const LayoutSpec& spec, int64_t longest, Totals& totals) {
  KVCACHE_ASSIGN_OR_RETURN(Cache cache,
                           Cache::Create({.groups = {{.keys = spec, .num_pages = options.pages}},
                                          .device = options.device,
                                          .max_batch_sequences = 1,
                                          .max_batch_tokens = longest,
                                          .max_sequence_tokens = longest}));
  KVCACHE_ASSIGN_OR_RETURN(const Contents contents,
                           Contents::Create(spec, longest, options.device));
  const auto admit = [&](const Request& request, SequenceId sequence) -> absl::Status {
    KVCACHE_ASSIGN_OR_RETURN(const Batch batch, cache.Reserve({{sequence, request.tokens()}}));
    return contents.Store(cache, request, batch.slots());
  };
  const auto check = [&](const Request& request, SequenceId sequence) -> absl::Status {
    KVCACHE_ASSIGN_OR_RETURN(const Batch batch, cache.Reserve({{sequence, 0}}));
    KVCACHE_ASSIGN_OR_RETURN(const int64_t bytes, contents.Check(cache, request, batch));
    totals.checked_bytes += bytes;
    return absl::OkStatus();
  };
  KVCACHE_RETURN_IF_ERROR(Run(requests, cache, admit, check, totals));
  return cache.faults().Check();
}

}  // namespace

absl::StatusOr<Report> Replay(const ReplayOptions& options) {
  KVCACHE_ASSIGN_OR_RETURN(const PageLayout layout, PageLayout::Create(options.layout));
  KVCACHE_ASSIGN_OR_RETURN(File file, File::Open(options.path));
  KVCACHE_ASSIGN_OR_RETURN(const std::vector<Request> requests, ReadTrace(file));
  const Request& longest = *std::ranges::max_element(requests, {}, &Request::tokens);
  const int64_t rows = layout.spec().rows_per_page;
  if (const int64_t needed = (longest.tokens() + rows - 1) / rows; needed > options.pages) {
    return absl::InvalidArgumentError(absl::StrCat(options.path, ": line ", longest.line,
                                                   ": the request needs ", needed,
                                                   " pages, and --pages is ", options.pages));
  }
  Totals totals;
  for (const Request& request : requests) {
    totals.prompt_tokens += request.input_length;
    totals.output_tokens += request.output_length;
  }

  const auto start = std::chrono::steady_clock::now();
  std::string back_end = "the allocator alone";
  if (options.metadata_only) {
    KVCACHE_RETURN_IF_ERROR(RunMetadata(requests, options, totals));
  } else {
    KVCACHE_ASSIGN_OR_RETURN(back_end, BackEndName(options.device));
    KVCACHE_RETURN_IF_ERROR(
        RunBytes(requests, options, layout.spec(), std::max<int64_t>(longest.tokens(), 1), totals));
  }
  const double seconds =
      std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  const int64_t reused = totals.prompt_tokens + totals.output_tokens - totals.reserved_tokens;
  const double hit_rate =
      static_cast<double>(reused) / static_cast<double>(std::max<int64_t>(totals.prompt_tokens, 1));

  return Report{
      absl::StrFormat(
          "Replayed %s through %d pages, on %s, in %.1f s.\n%s", options.path, options.pages,
          back_end, seconds,
          Table({{"requests", absl::StrCat(requests.size())},
                 {"prompt tokens", absl::StrCat(totals.prompt_tokens)},
                 {"output tokens", absl::StrCat(totals.output_tokens)},
                 {"most requests held", absl::StrCat(totals.most_live)},
                 {"read back and found equal", ByteSize(totals.checked_bytes)},
                 {"hit rate (prefixes are not shared)", absl::StrFormat("%.3f", hit_rate)}})),
      {{"device", back_end},
       {"pages", options.pages},
       {"requests", requests.size()},
       {"prompt_tokens", totals.prompt_tokens},
       {"output_tokens", totals.output_tokens},
       {"checked_bytes", totals.checked_bytes},
       {"hit_rate", hit_rate},
       {"seconds", seconds}}};
}

}  // namespace kvcache::tools
