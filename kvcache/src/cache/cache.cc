#include "kvcache/cache.h"

#include "cache/state.h"
#include "cache/tier_access.h"
#include "cache/weights_version.h"
#include "fingerprint.h"
#include "kvcache/allocator/limits.h"

namespace kvcache {

using internal::Event;
using internal::MemoryMap;
using internal::Region;

namespace {

uint64_t FingerprintOf(std::span<const CacheGroup> groups, const MemoryMap& map,
                       const internal::LayerCodings& codings) {
  std::string text = "kvcache groups 1";
  for (size_t index = 0; index < groups.size(); ++index) {
    const CacheGroup& group = groups[index];
    absl::StrAppend(&text, ";", group.layers, " ", group.ratio);
    for (const Region& region : map.groups[index])
      absl::StrAppend(&text, " ", region.layout.Fingerprint());
    // A chunk counts as a window of its size, as it did in the records of release 0.1.0.
    if (const std::optional<Window>& window = group.window) {
      absl::StrAppend(&text, " window ", window->tokens, " ", window->stride, " ",
                      window->tail_only ? 1 : 0);
      if (window->keep_first != 0) absl::StrAppend(&text, " ", window->keep_first);
    }
    if (internal::KeepsExactRows(group)) {
      absl::StrAppend(&text, " exact ", group.keep_first, " ", group.keep_recent);
    }
    if (!group.state.empty()) absl::StrAppend(&text, " state ", group.recurrence.snapshot_tokens);
    for (const auto& [dtype, shape] : group.state)
      absl::StrAppend(&text, " ", internal::Text(dtype), internal::Text(std::span(shape)));
    text += codings.FingerprintText(static_cast<int>(index), group.layers);
  }
  return internal::FingerprintOf(text);
}

}  // namespace

Cache::Cache(std::unique_ptr<State> state) : state_(std::move(state)) {}
Cache::Cache(Cache&&) noexcept = default;
Cache& Cache::operator=(Cache&&) noexcept = default;
Cache::~Cache() = default;

absl::StatusOr<int64_t> Cache::BytesNeeded(std::span<const CacheGroup> groups) try {
  KVCACHE_ASSIGN_OR_RETURN(const std::vector<CacheGroup> all, WithExactGroups(groups));
  KVCACHE_ASSIGN_OR_RETURN(const MemoryMap map, MemoryMap::Of(all, Tier::kDevice));
  return map.bytes;
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

absl::StatusOr<Cache> Cache::Create(const CacheConfig& given) try {
  CacheConfig config = given;
  KVCACHE_ASSIGN_OR_RETURN(config.groups, WithExactGroups(given.groups));
  KVCACHE_ASSIGN_OR_RETURN(MemoryMap map, MemoryMap::Of(config.groups, Tier::kDevice));
  KVCACHE_ASSIGN_OR_RETURN(MemoryMap host_map, MemoryMap::Of(config.groups, Tier::kHost));
  std::vector<PoolSpec> pools(config.groups.size());
  std::ranges::transform(config.groups, pools.begin(), &CacheGroup::pool);
  KVCACHE_RETURN_IF_ERROR(internal::CheckPools(pools, config.allocator).status());
  KVCACHE_RETURN_IF_ERROR(internal::BatchTensors::CheckLimits(config));
  KVCACHE_ASSIGN_OR_RETURN(internal::LayerCodings codings,
                           internal::LayerCodings::Create(config.groups, map, config.device));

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

  const uint64_t fingerprint = FingerprintOf(config.groups, map, codings);
  auto state = std::make_unique<State>(
      State{config.device, fingerprint, std::move(map), std::move(codings), pools,
            internal::ExactRowsOf(given.groups), std::move(own_memory), std::move(allocator),
            std::move(batch), std::move(faults), internal::Logger(config.log)});
  KVCACHE_ASSIGN_OR_RETURN(
      state->mover,
      internal::Mover::Create(config, state->map, std::move(host_map), state->allocator));
  KVCACHE_ASSIGN_OR_RETURN(state->branches, internal::BranchMover::Create(state->map, pools));
  KVCACHE_ASSIGN_OR_RETURN(state->handover, Event::Create(config.device));
  for (const CacheGroup& group : config.groups) state->recurrent.push_back(group.state);
  state->ended = &state->batch.latest_end();
  state->open.reserve(PageAllocator::kMaxOpenSteps);
  state->logger.Log(LogLevel::kInfo,
                    absl::StrCat("cache on ", Name(config.device), ": ", state->map.bytes,
                                 " bytes of pages in ", pools.size(), " group(s)"));
  return Cache(std::move(state));
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

absl::Status Cache::TakeOver(Cache& other) try {
  State& to = *state_;
  State& from = *other.state_;
  KVCACHE_RETURN_IF_ERROR(to.broken);
  KVCACHE_RETURN_IF_ERROR(from.broken);
  if (from.device != to.device || from.fingerprint != to.fingerprint) {
    return internal::Invalid(
        "other: got a cache on another device or with another fingerprint, needs the same");
  }
  absl::Status retired = internal::Invalid("cache: got one that another has taken over");
  KVCACHE_RETURN_IF_ERROR(from.ended->Wait());
  KVCACHE_RETURN_IF_ERROR(from.mover->Finish());
  KVCACHE_RETURN_IF_ERROR(to.allocator.TakeOver(from.allocator));
  from.broken = std::move(retired);
  to.offloaded_bytes = from.offloaded_bytes;
  to.onloaded_bytes = from.onloaded_bytes;
  return to.CarryOut([&] {
    KVCACHE_RETURN_IF_ERROR(to.map.CopyFrom(from.map));
    KVCACHE_RETURN_IF_ERROR(to.mover->host().CopyFrom(from.mover->host()));
    return Synchronize(to.device);
  });
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

absl::StatusOr<SequenceId> Cache::AddSequence(const Prompt& prompt) {
  return state_->WithTransfers("AddSequence",
                               [&] { return state_->allocator.AddSequence(prompt); });
}

absl::StatusOr<Match> Cache::CatchUp(SequenceId sequence) {
  return state_->WithTransfers("CatchUp", [&] { return state_->allocator.CatchUp(sequence); });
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
  return internal::TierAccess::Export(*this, Tier::kDevice, entries, payloads, stream);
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
  // Passing `media` on reloads it from the stack, which stalls a decode step's every call.
  if (media.empty()) return state_->allocator.AppendTokens(sequence, position, tokens);
  return state_->allocator.AppendTokens(sequence, position, tokens, media);
}

absl::Status Cache::AppendBatch(std::span<const SequenceId> sequences,
                                std::span<const int64_t> positions, std::span<const Token> tokens) {
  return state_->allocator.AppendBatch(sequences, positions, tokens);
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

absl::Status Cache::DropPrefixes(const PrefixOwner& owner) {
  return state_->allocator.DropPrefixes(owner);
}

absl::Status Cache::SetTime(double seconds) { return state_->allocator.SetTime(seconds); }

internal::WeightsVersion::WeightsVersion(const Cache& cache)
    : invalidations_(cache.state_->invalidations), seen_(*invalidations_) {}

absl::StatusOr<std::vector<PrefixEvent>> Cache::TakeEvents() {
  return state_->allocator.TakeEvents();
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
absl::StatusOr<int64_t> Cache::NextChunk(SequenceId sequence, int64_t tokens) const {
  return allocator().NextChunk(sequence, tokens);
}
absl::StatusOr<int64_t> Cache::FreePages(int group) const { return allocator().FreePages(group); }

std::vector<Metric> Cache::Metrics() const {
  struct InBytes {
    std::string_view pages;
    std::string_view name;
    std::string_view help;
  };
  static constexpr InBytes kInBytes[] = {
      {"pages", "bytes", "Bytes of the pages on the device."},
      {"free_pages", "free_bytes", "Bytes that a step can have."},
      {"cached_pages", "cached_bytes", "Of those, the ones that hold a prefix."},
      {"host_pages", "host_bytes", "Bytes of the host pool."},
      {"free_host_pages", "free_host_bytes", "Host bytes that no suspended sequence has."},
      {"cached_host_pages", "cached_host_bytes", "Of those, the ones that hold a prefix."}};
  const std::vector<Metric> in_pages = allocator().Metrics();
  std::vector<Metric> all = in_pages;
  for (const Metric& metric : in_pages) {
    const InBytes* twin = std::ranges::find(kInBytes, metric.name, &InBytes::pages);
    if (twin == std::end(kInBytes)) continue;
    all.push_back(
        {twin->name, twin->help, metric.value * state_->map.PageBytes(metric.group), metric.group});
  }
  all.push_back(
      {"offloaded_bytes_total", "Bytes copied to the host tier.", state_->offloaded_bytes});
  all.push_back(
      {"onloaded_bytes_total", "Bytes copied from the host tier.", state_->onloaded_bytes});
  return all;
}

uint64_t Cache::Fingerprint() const { return state_->fingerprint; }
const PageAllocator& Cache::allocator() const { return state_->allocator; }
FaultRecord& Cache::faults() const { return state_->faults; }
Device Cache::device() const { return state_->device; }

}  // namespace kvcache
