// Enqueues attention's kernels, a round of tokens at a time.

#include "attention/gpu.h"

#include "attention/choice.h"
#include "attention/latent/plan.h"
#include "cuda/runtime.h"
#include "rows/plan.h"

namespace kvcache::internal::attention {
namespace {

#if KVCACHE_HAS_CUDA

int LaunchAttend(const SourceRound& work, const std::optional<Stage>& stage, cuda::Queue queue) {
  if (!stage.has_value()) return LaunchGeneralAttend(work, queue);
  const std::optional<Format> tuned = TunedAs(work.source.keys.coding.format);
#define KVCACHE_LINE(codec_type, format, ...) \
  if (tuned == (format)) return LaunchTunedAttend<codec::codec_type>({work, *stage}, queue);
  KVCACHE_TUNED_ATTENTION(KVCACHE_LINE)
#undef KVCACHE_LINE
  __builtin_unreachable();
}

int LaunchLatentRounds(latent::LatentRound round, const Launch& launch, char* workspace) {
  static_assert(sizeof(latent::Workspace) <= kWorkspaceBytesPerSource);
  const uint32_t tokens = round.job.queries.tokens;
  round.workspace = reinterpret_cast<latent::Workspace*>(workspace);
  int error = 0;
  for (; round.first_token < tokens && error == 0; round.first_token += kMostRoundTokens) {
    round.tokens = std::min(kMostRoundTokens, tokens - round.first_token);
    const bool last = round.first_token + round.tokens == tokens;
    error = latent::LaunchAttend(round, BeforeOwnKernel(launch));
    if (error == 0)
      error = latent::LaunchFinish(round, last ? QueueOf(launch) : BeforeOwnKernel(launch));
  }
  return error;
}

int LaunchRounds(const AttentionJob& job, const Launch& launch, char* workspace) {
  const QueryJob& queries = job.queries;
  const cuda::Card card = cuda::CurrentCard();
  if (const auto round = latent::ChooseLatent(job, card);
      round.has_value() && latent::CanAttend()) {
    return LaunchLatentRounds(*round, launch, workspace);
  }
  std::array<AttendChoice, kMostSources> choices;
  uint32_t round_tokens = kMostRoundTokens;
  for (uint32_t s = 0; s < job.source_count; ++s) {
    choices[s] = ChooseAttend(queries, job.sources[s], card);
    round_tokens = std::min(round_tokens, choices[s].round_tokens);
  }

  for (uint32_t first = 0; first < queries.tokens; first += round_tokens) {
    const uint32_t tokens = std::min(round_tokens, queries.tokens - first);
    FinishRound finish{.source_count = job.source_count,
                       .by_tokens = codec::Divider(tokens),
                       .sinks = job.sinks,
                       .out = job.out,
                       .faults = queries.faults};
    std::array<SourceRound, kMostSources> works;
    for (uint32_t s = 0; s < job.source_count; ++s) {
      const SourceJob& source = job.sources[s];
      SourceRound& work =
          works[s] = {queries, source, {choices[s].tiling, first, tokens, queries.heads}};
      char* next = workspace + s * kWorkspaceBytesPerSource;
      VisitArrays(source, work.round, [&]<class T>(T*& array, int64_t count) {
        array = reinterpret_cast<T*>(next);
        next += RoundUp(count * int64_t{sizeof(T)}, 16);
      });
      finish.sources[s] = {work.round, source.values.coding.rotator, source.values.channels};
    }
    finish.shape = ChooseFinish(finish);
    int error = LaunchPrepare(works.data(), job.source_count, BeforeOwnKernel(launch));
    for (uint32_t s = 0; s < job.source_count && error == 0; ++s) {
      error = LaunchAttend(works[s], choices[s].stage, BeforeOwnKernel(launch));
    }
    const bool last = first + tokens == queries.tokens;
    if (error == 0) error = LaunchFinish(finish, last ? QueueOf(launch) : BeforeOwnKernel(launch));
    if (error != 0) return error;
  }
  return 0;
}

#else

int LaunchRounds(const AttentionJob&, const Launch&, char*) { return 0; }

#endif

}  // namespace

absl::Status AttendOnGpu(const AttentionJob& job, Device device, const Launch& launch,
                         char* workspace) {
  return cuda::Run(device, [&] { return LaunchRounds(job, launch, workspace); });
}

}  // namespace kvcache::internal::attention
