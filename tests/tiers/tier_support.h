#pragma once

#include "tiers/support.h"

namespace kvcache::test {

// One process's cache and tier.
struct Node {
  struct Options {
    Kind kind = Kind::kPlain;
    Device device{};
    int64_t tokens = 4096;
    int64_t host_pages = 0;
    RecordOrigin origin{"model"};
    int64_t staged_blocks = 64;  // Each pool has room for these, and for a checkpoint.
    QueueOptions queue{.timeout = std::chrono::minutes(5)};
  };

  Node(const std::shared_ptr<RecordStore>& store, const Options& options)
      : kind(options.kind),
        cache(CacheOf(kind, options.device, options.tokens, options.host_pages)),
        tier(Must(StoreTier::Create(
            cache, store, options.origin,
            {StagingFor(options), StagingFor(options), options.queue,
             [this](LogLevel, std::string_view message) { logged.emplace_back(message); }}))) {}

  int64_t StagingFor(const Options& options) const {
    return options.staged_blocks * (kRecordHeaderBytes + cache.PayloadBytes(EntryKind::kBlock)) +
           (options.origin.ranks > 1 ? 16 : 1) *
               (kRecordHeaderBytes + cache.PayloadBytes(EntryKind::kCheckpoint));
  }

  void StartSave(const Prompt& prompt) {
    const SequenceId sequence = Prefill(cache, prompt);
    Must(tier.Save(sequence));
    Must(cache.Release(sequence));
  }

  void Save(const Prompt& prompt) {
    StartSave(prompt);
    Must(tier.Flush());
  }

  int64_t Load(const Prompt& prompt) {
    StoreFetch fetch = Must(tier.Fetch(prompt));
    fetch.Wait();
    return Must(tier.Import(fetch));
  }

  Entry EntryAt(const Prompt& prompt, int block, EntryKind of = EntryKind::kBlock) const {
    return {of, Must(cache.allocator().KeysOf(prompt)).at(block)};
  }

  void Expect(const Prompt& prompt, int64_t tokens) { CheckHit(cache, kind, prompt, tokens); }
  int64_t operator[](const std::string& metric) const { return MetricOf(tier, metric); }

  // No memory and no page is still held.
  void ExpectNoLeak() {
    Until([&] {
      return Must(tier.Poll()) == 0 && (*this)["staging_bytes"] == 0 &&
             (*this)["overflow_bytes"] == 0;
    });
    Must(cache.allocator().Audit());
    for (int group = 0; cache.LayerAt({.group = group}).ok(); ++group) {
      CHECK(Must(cache.allocator().FreePages(group)) ==
            Must(cache.LayerAt({.group = group})).pages.shape[0]);
    }
  }

  Kind kind;
  std::vector<std::string> logged;
  Cache cache;
  StoreTier tier;
};

}  // namespace kvcache::test
