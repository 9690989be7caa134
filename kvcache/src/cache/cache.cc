#include "kvcache/cache.h"

#include "cache/batch_tensors.h"
#include "cache/mover.h"
#include "cache/trace_range.h"
#include "cache/weights_version.h"
#include "errors.h"
#include "fingerprint.h"
#include "kvcache/allocator/limits.h"
#include "logger.h"

namespace kvcache {

using internal::Event;
using internal::Invalid;
using internal::MemoryMap;
using internal::Region;
using internal::TraceRange;

struct Cache::State {
  struct OpenStep {
    StepId id;
    Stream stream;
    Ticket by_layer;  // The loads that it has not waited for.
    const Event* end;
  };

  Device device;
  uint64_t fingerprint;
  MemoryMap map;
  Tensor own_memory;
  PageAllocator allocator;
  internal::BatchTensors batch;
  FaultRecord faults;
  internal::Logger logger;
  std::unique_ptr<internal::Mover> mover{};

  // The allocator's count, for the threads of store tiers.
  std::shared_ptr<std::atomic<uint64_t>> invalidations = std::make_shared<std::atomic<uint64_t>>();
  std::vector<OpenStep> open{};
  Event handover{};
  // After the work of every step that has ended, on the stream of the last of them.
  const Event* ended = nullptr;
  Stream ended_on = nullptr;
  // Once the device has refused planned work, pages may not hold what the allocator believes.
  absl::Status broken{};

  Launch WithFaults(Launch launch) {
    if (launch.faults == nullptr) launch.faults = &faults;
    return launch;
  }

  void Log(LogLevel level, const absl::Status& status) const {
    logger.Log(level, {status.message().data(), status.message().size()});
  }

  // The allocator has already changed, so `work` must need no memory that can run out.
  template <class Work>
  absl::Status CarryOut(const Work& work) {
    broken = work();
    if (broken.ok()) return broken;
    broken = internal::Error(absl::StatusCode::kInternal,
                             "the cache can serve no more, after: ", broken.message());
    Log(LogLevel::kError, broken);
    return broken;
  }

  // Makes an allocator call that may need transfers, and starts them.
  template <class Call>
  auto WithTransfers(const char* name, const Call& call,
                     const internal::Mover::Payloads* payloads = nullptr) -> decltype(call()) {
    const TraceRange range(name);
    KVCACHE_RETURN_IF_ERROR(broken);
    auto result = call();
    if (!result.ok()) return result;
    KVCACHE_RETURN_IF_ERROR(
        CarryOut([&] { return mover->Run(allocator.transfers(), *ended, payloads); }));
    return result;
  }

  absl::Status Enqueue(const StepPlan& plan, int32_t* staging, Stream stream, Loads loads) {
    // The batch tensors and recycled pages may still be in use on another stream.
    if (ended_on != stream) KVCACHE_RETURN_IF_ERROR(ended->MakeWait(stream));
    if (!open.empty() && open.back().stream != stream) {
      KVCACHE_RETURN_IF_ERROR(handover.Record(open.back().stream));
      KVCACHE_RETURN_IF_ERROR(handover.MakeWait(stream));
    }
    const bool by_layer = loads == Loads::kByLayer && mover->CanWaitByLayer(plan.loads);
    KVCACHE_RETURN_IF_ERROR(
        mover->MakeWait(std::max(plan.after, by_layer ? 0 : plan.loads), stream));
    KVCACHE_ASSIGN_OR_RETURN(const Event* end, batch.Begin(plan, map, staging, {stream, &faults}));
    open.push_back({plan.id, stream, by_layer ? plan.loads : 0, end});
    return absl::OkStatus();
  }

  template <class Call>
  absl::Status EndStep(const char* name, StepId id, const Call& call) {
    const TraceRange range(name);
    KVCACHE_RETURN_IF_ERROR(broken);
    const auto place = std::ranges::find(open, id, &OpenStep::id);
    if (place == open.end()) return call();  // The allocator refuses a step that is not open.
    const OpenStep step = *place;
    KVCACHE_RETURN_IF_ERROR(internal::RefuseCapture(device, step.stream, name));
    KVCACHE_RETURN_IF_ERROR(call());
    open.erase(place);
    return CarryOut([&] {
      KVCACHE_RETURN_IF_ERROR(mover->MakeWait(step.by_layer, step.stream));
      if (ended_on != step.stream) KVCACHE_RETURN_IF_ERROR(ended->MakeWait(step.stream));
      ended_on = step.stream;
      ended = step.end;
      return batch.End(step.end, step.stream);
    });
  }

  template <class Call>
  absl::Status MovePayloads(const char* name, std::span<const Entry> entries,
                            const internal::Mover::Payloads& payloads, const Call& call) {
    KVCACHE_RETURN_IF_ERROR(mover->CheckPayloads(entries, payloads.rows));
    KVCACHE_RETURN_IF_ERROR(internal::RefuseCapture(device, payloads.stream, name));
    KVCACHE_RETURN_IF_ERROR(mover->MakeRoomFor(entries));
    return WithTransfers(name, call, &payloads);
  }
};

namespace {

uint64_t FingerprintOf(std::span<const CacheGroup> groups, const MemoryMap& map) {
  std::string text = "kvcache groups 1";
  for (size_t index = 0; index < groups.size(); ++index) {
    const CacheGroup& group = groups[index];
    absl::StrAppend(&text, ";", group.layers, " ", group.ratio);
    for (const Region& region : map.groups[index])
      absl::StrAppend(&text, " ", region.layout.Fingerprint());
    if (const std::optional<Window>& window = group.window) {
      absl::StrAppend(&text, " window ", window->tokens, " ", window->stride, " ",
                      window->tail_only ? 1 : 0);
    }
  }
  return internal::FingerprintOf(text);
}

}  // namespace

Cache::Cache(std::unique_ptr<State> state) : state_(std::move(state)) {}
Cache::Cache(Cache&&) noexcept = default;
Cache& Cache::operator=(Cache&&) noexcept = default;
Cache::~Cache() = default;

absl::StatusOr<int64_t> Cache::BytesNeeded(std::span<const CacheGroup> groups) try {
  KVCACHE_ASSIGN_OR_RETURN(const MemoryMap map, MemoryMap::Of(groups, Tier::kDevice));
  return map.bytes;
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

absl::StatusOr<Cache> Cache::Create(const CacheConfig& config) try {
  KVCACHE_ASSIGN_OR_RETURN(MemoryMap map, MemoryMap::Of(config.groups, Tier::kDevice));
  KVCACHE_ASSIGN_OR_RETURN(MemoryMap host_map, MemoryMap::Of(config.groups, Tier::kHost));
  std::vector<PoolSpec> pools(config.groups.size());
  std::ranges::transform(config.groups, pools.begin(), &CacheGroup::pool);
  KVCACHE_RETURN_IF_ERROR(internal::CheckPools(pools, config.allocator).status());
  KVCACHE_RETURN_IF_ERROR(internal::BatchTensors::CheckLimits(config));

  // Every limit holds, so now the large allocations may start.
  Tensor own_memory;
  if (config.memory.has_value()) {
    KVCACHE_RETURN_IF_ERROR(internal::CheckMemory(*config.memory, config.device, map.bytes));
  } else {
    KVCACHE_ASSIGN_OR_RETURN(own_memory, Tensor::Zeros(DType::kUint8, {map.bytes}, config.device));
  }
  map.PlaceIn(config.memory.value_or(own_memory.view()));
  KVCACHE_ASSIGN_OR_RETURN(PageAllocator allocator, PageAllocator::Create(pools, config.allocator));
  KVCACHE_ASSIGN_OR_RETURN(internal::BatchTensors batch, internal::BatchTensors::Create(config));
  KVCACHE_ASSIGN_OR_RETURN(FaultRecord faults, FaultRecord::Create(config.device));

  const uint64_t fingerprint = FingerprintOf(config.groups, map);
  auto state = std::make_unique<State>(
      State{config.device, fingerprint, std::move(map), std::move(own_memory), std::move(allocator),
            std::move(batch), std::move(faults), internal::Logger(config.log)});
  KVCACHE_ASSIGN_OR_RETURN(
      state->mover,
      internal::Mover::Create(config, state->map, std::move(host_map), state->allocator));
  KVCACHE_ASSIGN_OR_RETURN(state->handover, Event::Create(config.device));
  state->ended = &state->batch.latest_end();
  state->open.reserve(PageAllocator::kMaxOpenSteps);
  state->logger.Log(LogLevel::kInfo,
                    absl::StrCat("cache on ", Name(config.device), ": ", state->map.bytes,
                                 " bytes of pages in ", pools.size(), " group(s)"));
  return Cache(std::move(state));
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

absl::StatusOr<SequenceId> Cache::AddSequence(const Prompt& prompt) {
  return state_->WithTransfers("AddSequence",
                               [&] { return state_->allocator.AddSequence(prompt); });
}

absl::StatusOr<SequenceId> Cache::Pin(const Prompt& prompt) {
  return state_->WithTransfers("Pin", [&] { return state_->allocator.Pin(prompt); });
}

absl::Status Cache::Suspend(SequenceId sequence) {
  return state_->WithTransfers("Suspend", [&] { return state_->allocator.Suspend(sequence); });
}

absl::Status Cache::Resume(SequenceId sequence) {
  return state_->WithTransfers("Resume", [&] { return state_->allocator.Resume(sequence); });
}

absl::Status Cache::Export(std::span<const Entry> entries, const TensorView& payloads,
                           Stream stream) try {
  return state_->MovePayloads("Export", entries, {payloads, stream},
                              [&] { return state_->allocator.Export(entries); });
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

absl::Status Cache::Import(std::span<const Entry> entries, const TensorView& payloads,
                           Stream stream) try {
  return state_->MovePayloads("Import", entries, {payloads, stream},
                              [&] { return state_->allocator.Import(entries); });
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

absl::Status Cache::AppendTokens(SequenceId sequence, int64_t position,
                                 std::span<const Token> tokens, std::span<const Media> media) {
  return state_->allocator.AppendTokens(sequence, position, tokens, media);
}

absl::StatusOr<SequenceId> Cache::Fork(SequenceId sequence, std::optional<int64_t> length) {
  return state_->allocator.Fork(sequence, length);
}

absl::Status Cache::Truncate(SequenceId sequence, int64_t length) {
  return state_->allocator.Truncate(sequence, length);
}

absl::Status Cache::Release(SequenceId sequence) { return state_->allocator.Release(sequence); }
void Cache::DropCached() { state_->allocator.DropCached(); }

void Cache::Invalidate() {
  ++*state_->invalidations;
  state_->allocator.Invalidate();
}

internal::WeightsVersion::WeightsVersion(const Cache& cache)
    : invalidations_(cache.state_->invalidations), seen_(*invalidations_) {}

absl::StatusOr<std::vector<PrefixEvent>> Cache::TakeEvents() {
  return state_->allocator.TakeEvents();
}

absl::StatusOr<Batch> Cache::Reserve(std::span<const Growth> batch, Stream stream,
                                     Loads loads) try {
  State& state = *state_;
  const TraceRange range("Reserve");
  KVCACHE_RETURN_IF_ERROR(state.broken);
  KVCACHE_ASSIGN_OR_RETURN(const int64_t tokens, state.batch.CountTokens(batch));
  KVCACHE_RETURN_IF_ERROR(internal::RefuseCapture(state.device, stream, "Reserve"));
  KVCACHE_ASSIGN_OR_RETURN(Batch tensors, state.batch.View(std::ssize(batch), tokens));
  const absl::StatusOr<const StepPlan*> planned =
      state.allocator.Reserve(batch, state.batch.max_length());
  if (!planned.ok()) {
    state.Log(LogLevel::kDebug, planned.status());
    return planned.status();
  }
  const StepPlan& plan = **planned;
  KVCACHE_RETURN_IF_ERROR(
      state.CarryOut([&] { return state.mover->Run(state.allocator.transfers(), *state.ended); }));
  // Only the plan tells how much staging it needs.
  const absl::StatusOr<int32_t*> staging = state.batch.TakeStaging(plan, state.map);
  if (absl::IsUnavailable(staging.status())) {
    KVCACHE_RETURN_IF_ERROR(state.allocator.Abort(plan.id));
    return staging.status();
  }
  KVCACHE_RETURN_IF_ERROR(state.CarryOut([&] {
    return staging.ok() ? state.Enqueue(plan, *staging, stream, loads) : staging.status();
  }));
  tensors.step = plan.id;
  tensors.max_length = state.batch.longest();
  return tensors;
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

absl::Status Cache::AwaitLayer(Site site, Stream stream) const {
  KVCACHE_RETURN_IF_ERROR(LayerAt(site).status());
  if (state_->open.empty() || state_->open.back().by_layer == 0) return absl::OkStatus();
  KVCACHE_RETURN_IF_ERROR(internal::RefuseCapture(state_->device, stream, "AwaitLayer"));
  return state_->mover->MakeWaitForLayer(site, stream);
}

absl::Status Cache::Commit(StepId step, std::span<const int64_t> accepted) {
  return state_->EndStep("Commit", step, [&] { return state_->allocator.Commit(step, accepted); });
}

absl::Status Cache::Abort(StepId step) {
  return state_->EndStep("Abort", step, [&] { return state_->allocator.Abort(step); });
}

absl::StatusOr<Batch> Cache::PaddedBatch(int64_t sequences, int64_t tokens) const try {
  return state_->batch.View(sequences, tokens);
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

absl::Status Cache::Store(Site site, const TensorView& slots, const TensorView& rows,
                          const Launch& launch, const EncodeOptions& options) const {
  KVCACHE_ASSIGN_OR_RETURN(const Layer layer, LayerAt(site));
  return kvcache::Store(*layer.layout, layer.pages, slots, rows, state_->WithFaults(launch),
                        options);
}

absl::Status Cache::StoreKv(Site site, const TensorView& slots, const TensorView& keys,
                            const TensorView& values, const Launch& launch,
                            const EncodeOptions& key_options,
                            const EncodeOptions& value_options) const {
  KVCACHE_ASSIGN_OR_RETURN(const Layer key_layer, LayerAt({site.layer, Part::kKeys, site.group}));
  KVCACHE_ASSIGN_OR_RETURN(const Layer value_layer,
                           LayerAt({site.layer, Part::kValues, site.group}));
  return kvcache::StoreKv({*key_layer.layout, key_layer.pages, keys, key_options},
                          {*value_layer.layout, value_layer.pages, values, value_options}, slots,
                          state_->WithFaults(launch));
}

absl::Status Cache::Gather(Site site, const Selection& selection, const Planes& out,
                           const Launch& launch) const {
  KVCACHE_ASSIGN_OR_RETURN(const Layer layer, LayerAt(site));
  return kvcache::Gather(*layer.layout, layer.pages, selection, out, state_->WithFaults(launch));
}

absl::Status Cache::Dequantize(Site site, const Selection& selection, const TensorView& out,
                               const Launch& launch, const DecodeOptions& options) const {
  KVCACHE_ASSIGN_OR_RETURN(const Layer layer, LayerAt(site));
  return kvcache::Dequantize(*layer.layout, layer.pages, selection, out, state_->WithFaults(launch),
                             options);
}

absl::StatusOr<Cache::Layer> Cache::LayerAt(Site site) const {
  const auto& groups = state_->map.groups;
  if (static_cast<size_t>(site.group) >= groups.size()) {
    return Invalid("group: got ", site.group, ", needs one under ", groups.size());
  }
  if (static_cast<size_t>(site.part) >= groups[site.group].size()) {
    return Invalid("part: got values, but group ", site.group, " has only keys");
  }
  const Region& region = groups[site.group][static_cast<size_t>(site.part)];
  if (site.layer < 0 || site.layer >= region.pages.shape[0]) {
    return Invalid("layer: got ", site.layer, ", needs 0 to ", region.pages.shape[0] - 1);
  }
  return Layer{&region.layout, region.pages.Select(0, site.layer)};
}

TensorView Cache::memory(Tier tier) const {
  return tier == Tier::kDevice ? state_->map.memory : state_->mover->host().memory;
}

int64_t Cache::PayloadBytes(EntryKind kind) const {
  return kind <= EntryKind::kCheckpoint ? state_->mover->PayloadBytes(kind) : 0;
}

absl::StatusOr<Match> Cache::Lookup(const Prompt& prompt) const {
  return allocator().Lookup(prompt);
}
absl::StatusOr<int64_t> Cache::Length(SequenceId sequence) const {
  return allocator().Length(sequence);
}
absl::StatusOr<int64_t> Cache::ReservedLength(SequenceId sequence) const {
  return allocator().ReservedLength(sequence);
}
absl::StatusOr<int64_t> Cache::FreePages(int group) const { return allocator().FreePages(group); }

uint64_t Cache::Fingerprint() const { return state_->fingerprint; }
const PageAllocator& Cache::allocator() const { return state_->allocator; }
FaultRecord& Cache::faults() const { return state_->faults; }
Device Cache::device() const { return state_->device; }

}  // namespace kvcache
