#include "kvcache/store_tier.h"

#include <algorithm>
#include <random>
#include <set>

#include "cache/tier_access.h"
#include "errors.h"
#include "logger.h"
#include "tiers/importer.h"
#include "tiers/saver.h"

namespace kvcache {
namespace {

using enum EntryKind;
using internal::FetchMemory;
using internal::FetchTask;
using internal::Holdings;
using internal::Importer;
using internal::Invalid;
using internal::RecordPool;
using internal::RecordSpace;
using internal::Task;
using internal::Trouble;
using internal::WorkQueue;

absl::StatusOr<int64_t> StagingBytes(const char* name, int64_t bytes, int64_t usual,
                                     const internal::RecordFormat& format) {
  const int64_t least = format.RecordBytes(kBlock) + format.RecordBytes(kCheckpoint);
  if (bytes != 0 && bytes < least) {
    return Invalid(name, ": got ", bytes, ", needs at least ", least,
                   " for one record of each kind");
  }
  return bytes != 0 ? bytes : std::max(usual, 2 * least);
}

absl::StatusOr<std::shared_ptr<const RecordSpace>> SpaceOf(const Cache& cache,
                                                           const RecordOrigin& origin) {
  KVCACHE_ASSIGN_OR_RETURN(internal::RecordFormat format, internal::FormatOf(cache, origin));
  return std::make_shared<const RecordSpace>(
      RecordSpace{std::move(format), internal::WeightsVersion(cache)});
}

}  // namespace

StoreFetch& StoreFetch::operator=(StoreFetch&& other) noexcept {
  const StoreFetch replaced(std::exchange(task_, std::move(other.task_)));
  return *this;
}

StoreFetch::~StoreFetch() { Cancel(); }

void StoreFetch::Cancel() const {
  if (task_ != nullptr) task_->End();
}

StoreFetch::Progress StoreFetch::progress() const {
  return task_ != nullptr ? task_->Progress() : Progress{.done = true};
}

StoreFetch::Progress StoreFetch::Wait() const {
  if (task_ != nullptr) task_->Wait();
  return progress();
}

bool StoreFetch::WaitFor(std::chrono::milliseconds patience) const {
  return task_ == nullptr || task_->WaitFor(patience) != Task::State::kPending;
}

struct StoreTier::State {
  ~State() {
    for (const std::shared_ptr<FetchTask>& fetch : fetches) fetch->Drop();
  }

  // After Invalidate the origin names the old weights. Reading its records would serve stale rows,
  // and writing to it would give new rows to processes that still have the old weights. So the tier
  // moves to a name that no other has.
  absl::Status FollowInvalidation() {
    if (space->weights.IsCurrent()) return absl::OkStatus();
    RecordOrigin unshared = origin;
    std::random_device random;
    for (int word = 0; word < 4; ++word) absl::StrAppend(&unshared.model, "/", random());
    KVCACHE_ASSIGN_OR_RETURN(space, SpaceOf(cache, unshared));
    saver.Restart(space);
    for (const std::shared_ptr<FetchTask>& fetch : fetches) fetch->Drop();
    logger.Log(LogLevel::kWarning,
               "the cache was invalidated, so this store tier no longer shares records; make a new "
               "one whose origin names the new weights");
    return absl::OkStatus();
  }

  absl::Status BeginCall() {
    KVCACHE_RETURN_IF_ERROR(home.Check());
    return FollowInvalidation();
  }

  // Frees the staging of finished imports, counts fetches that timed out, and logs.
  absl::Status Tidy() {
    std::erase_if(fetches, [&](const std::shared_ptr<FetchTask>& fetch) {
      const Task::State state = fetch->Poll();
      if (state == Task::State::kTimedOut) {
        link->Note(Trouble::kTimedOut, fetch->Awaited(), "a fetch passed its time-out");
      }
      return state != Task::State::kPending;
    });
    for (const std::string& message : link->TakeMessages()) logger.Log(LogLevel::kWarning, message);
    return importer.Tidy();
  }

  // A caller fetches again while there is `more`. If an import got no further, for want of pages or
  // by its max_tokens, the prompt's next fetch must end that.
  void NoteStuck(const PrefixKey& last) {
    constexpr size_t kMostPrompts = 4096;
    if (stuck.size() >= kMostPrompts) stuck.clear();
    stuck.insert(last.bytes);
  }

  Holdings Cached(std::span<const PrefixKey> keys) const {
    return Holdings::Of(cache.allocator(), space->format, keys);
  }

  Cache& cache;
  RecordOrigin origin;
  std::shared_ptr<const RecordSpace> space;
  std::shared_ptr<internal::StoreLink> link;
  internal::Logger logger;
  int64_t checkpoints_in_fetch;
  int64_t longest_hit;
  std::shared_ptr<FetchMemory> fetch_memory;
  // The threads end before the pools that they use, so pinned memory is freed by the caller's.
  std::shared_ptr<WorkQueue> fetch_work;
  internal::Saver saver;
  Importer importer;
  std::vector<std::shared_ptr<FetchTask>> fetches{};
  std::set<decltype(PrefixKey::bytes)> stuck{};
  internal::HomeProcess home{};
};

StoreTier::StoreTier(std::unique_ptr<State> state) : state_(std::move(state)) {}
StoreTier::StoreTier(StoreTier&&) noexcept = default;
StoreTier& StoreTier::operator=(StoreTier&&) noexcept = default;
StoreTier::~StoreTier() { internal::AbandonInChild(state_); }

absl::StatusOr<StoreTier> StoreTier::Create(Cache& cache, std::shared_ptr<RecordStore> store,
                                            const RecordOrigin& origin,
                                            const StoreTierOptions& options) try {
  if (store == nullptr) return Invalid("store: got a null pointer");
  KVCACHE_ASSIGN_OR_RETURN(const auto space, SpaceOf(cache, origin));
  KVCACHE_ASSIGN_OR_RETURN(
      const int64_t fetch_bytes,
      StagingBytes("fetch_bytes", options.fetch_bytes, 256 << 20, space->format));
  KVCACHE_ASSIGN_OR_RETURN(const int64_t save_bytes,
                           StagingBytes("save_bytes", options.save_bytes, 64 << 20, space->format));
  KVCACHE_ASSIGN_OR_RETURN(auto fetch_work, WorkQueue::Create(options.queue));
  // The saver bounds its own tasks.
  KVCACHE_ASSIGN_OR_RETURN(
      auto save_work, WorkQueue::Create({options.queue.threads, INT32_MAX, options.queue.timeout}));
  KVCACHE_ASSIGN_OR_RETURN(auto fetch_pool, RecordPool::Create(fetch_bytes, cache.device()));
  KVCACHE_ASSIGN_OR_RETURN(auto save_pool, RecordPool::Create(save_bytes, cache.device()));
  KVCACHE_ASSIGN_OR_RETURN(
      auto relay,
      RecordPool::Create(Importer::RelayBytes(space->format, fetch_bytes), cache.device()));

  const auto link = std::make_shared<internal::StoreLink>(std::move(store));
  // A rank may have to stop at an earlier checkpoint, where another rank's hit ends.
  const int64_t checkpoints = origin.ranks > 1 ? 4 : 1;
  const int64_t longest_hit = internal::TierAccess::LongestHit(cache);
  auto fetch_memory = std::make_shared<FetchMemory>(
      std::move(fetch_pool), longest_hit * space->format.RecordBytes(kBlock) +
                                 checkpoints * space->format.RecordBytes(kCheckpoint));
  return StoreTier(std::unique_ptr<State>(
      new State{cache, origin, space, link, internal::Logger(options.log), checkpoints, longest_hit,
                std::move(fetch_memory), std::move(fetch_work),
                internal::Saver(cache, link, space, std::move(save_pool), std::move(save_work),
                                options.queue.max_waiting),
                Importer(cache, link, std::move(relay))}));
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

absl::Status StoreTier::Save(SequenceId sequence) try {
  KVCACHE_RETURN_IF_ERROR(state_->BeginCall());
  return state_->saver.Save(sequence);
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

absl::StatusOr<int64_t> StoreTier::Poll(Stream stream) try {
  KVCACHE_RETURN_IF_ERROR(state_->BeginCall());
  KVCACHE_RETURN_IF_ERROR(state_->saver.Poll(stream));
  KVCACHE_RETURN_IF_ERROR(state_->Tidy());
  return state_->saver.unsaved();
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

absl::Status StoreTier::Flush(Stream stream) {
  while (true) {
    KVCACHE_ASSIGN_OR_RETURN(const int64_t unsaved, Poll(stream));
    if (unsaved == 0) return absl::OkStatus();
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
}

absl::StatusOr<StoreFetch> StoreTier::Fetch(const Prompt& prompt) try {
  State& state = *state_;
  const int64_t block_tokens = state.cache.allocator().block_tokens();
  KVCACHE_ASSIGN_OR_RETURN(std::vector<PrefixKey> keys, state.cache.allocator().KeysOf(prompt));
  keys.resize(internal::MostHitTokens(prompt) / block_tokens);
  KVCACHE_RETURN_IF_ERROR(state.BeginCall());
  KVCACHE_RETURN_IF_ERROR(state.Tidy());

  Holdings cached = state.Cached(keys);
  const bool complete = cached.reach().hit == cached.count;
  const bool was_stuck = !keys.empty() && state.stuck.erase(keys.back().bytes) != 0;
  const auto task = std::make_shared<FetchTask>(
      state.link, state.fetch_memory,
      FetchTask::Plan{state.space, std::move(keys), std::move(cached), block_tokens,
                      state.checkpoints_in_fetch, state.longest_hit, !was_stuck});
  if (complete) {
    task->Drop();
    return StoreFetch(task);
  }
  state.fetch_work->Submit(task);
  if (task->Poll() == Task::State::kDropped) {
    state.link->Note(Trouble::kDropped, task->Awaited(), "more than max_waiting fetches");
  }
  state.fetches.push_back(task);
  return StoreFetch(task);
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

absl::StatusOr<int64_t> StoreTier::Import(StoreFetch& fetch, std::optional<int64_t> max_tokens,
                                          Stream stream) try {
  State& state = *state_;
  if (max_tokens.value_or(0) < 0) {
    return Invalid("max_tokens: got ", max_tokens.value_or(0), ", needs 0 or more");
  }
  if (fetch.task_ == nullptr || fetch.task_->link() != state.link.get()) {
    return Invalid("fetch: needs one of this tier");
  }
  KVCACHE_RETURN_IF_ERROR(state.BeginCall());
  if (fetch.task_->Poll() == Task::State::kPending) {
    state.link->Note(Trouble::kTimedOut, fetch.task_->Awaited(), "an import came first");
  }
  std::optional<internal::Arrivals> arrivals = fetch.task_->End();
  if (!arrivals.has_value()) return Invalid("fetch: got one that has been imported or cancelled");
  if (!fetch.task_->IsCurrent()) arrivals.emplace();
  const int64_t block_tokens = state.cache.allocator().block_tokens();
  std::span<const PrefixKey> keys = fetch.task_->keys();
  keys = keys.first(std::min(std::ssize(keys), max_tokens.value_or(INT64_MAX) / block_tokens));

  const int64_t before = state.Cached(keys).reach().hit;
  KVCACHE_RETURN_IF_ERROR(state.importer.Import(state.space->format, keys, *arrivals, stream));
  const auto [unbroken, after] = state.Cached(keys).reach();
  state.link->NoteHit(std::max<int64_t>(after - before, 0) * block_tokens);
  if (fetch.task_->Progress().more && unbroken <= fetch.task_->unbroken_before()) {
    state.NoteStuck(fetch.task_->keys().back());
  }
  KVCACHE_RETURN_IF_ERROR(state.Tidy());
  return after * block_tokens;
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

std::vector<Metric> StoreTier::Metrics() const {
  std::vector<Metric> metrics = state_->link->Metrics();
  metrics.push_back(
      {"store_unsaved_records", "Records on their way to the store.", state_->saver.unsaved()});
  metrics.push_back(
      {"store_staging_bytes", "Pinned staging in use.",
       state_->fetch_memory->staging().lent_bytes() + state_->saver.pool().lent_bytes()});
  metrics.push_back({"store_overflow_bytes",
                     "Pageable memory of fetches that did not fit in staging.",
                     state_->fetch_memory->overflow_bytes()});
  return metrics;
}

}  // namespace kvcache
