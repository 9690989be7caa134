#include "c_api/caches.h"
#include "c_api/record_stores.h"

using namespace kvcache;
using namespace kvcache::c_api;

struct kvcache_store_tier {
  StoreTier tier;
  std::string text{};
};

struct kvcache_store_fetch {
  StoreFetch fetch;
};

namespace {

StoreTierOptions OptionsFrom(const kvcache_store_tier_options* options) {
  const kvcache_store_tier_options given = ReadOrDefault("options", options);
  StoreTierOptions result{given.fetch_bytes, given.save_bytes, From(given.queue)};
  result.log = LogFrom(given.log, given.log_context);
  return result;
}

void WriteProgress(kvcache_fetch_progress* out, const StoreFetch::Progress& progress) {
  Write("progress", out, {0, progress.tokens, progress.done ? 1 : 0, progress.more ? 1 : 0});
}

}  // namespace

kvcache_status kvcache_store_tier_create(kvcache_cache* cache, const kvcache_record_store* store,
                                         const kvcache_record_origin* origin,
                                         const kvcache_store_tier_options* options,
                                         kvcache_store_tier** tier) {
  return Guard([&] {
    kvcache_store_tier*& out = Required("tier", tier);
    out = new kvcache_store_tier{Check(StoreTier::Create(
        From(cache), Required("store", store).store, From(origin), OptionsFrom(options)))};
  });
}

void kvcache_store_tier_destroy(kvcache_store_tier* tier) { delete tier; }

kvcache_status kvcache_store_tier_save(kvcache_store_tier* tier, uint64_t sequence) {
  return Guard([&] { Check(Required("tier", tier).tier.Save(SequenceId{sequence})); });
}

kvcache_status kvcache_store_tier_poll(kvcache_store_tier* tier, void* stream, int64_t* unsaved) {
  return Guard([&] {
    const int64_t left = Check(Required("tier", tier).tier.Poll(static_cast<Stream>(stream)));
    if (unsaved != nullptr) *unsaved = left;
  });
}

kvcache_status kvcache_store_tier_flush(kvcache_store_tier* tier, void* stream) {
  return Guard([&] { Check(Required("tier", tier).tier.Flush(static_cast<Stream>(stream))); });
}

kvcache_status kvcache_store_tier_fetch(kvcache_store_tier* tier, const kvcache_prompt* prompt,
                                        kvcache_store_fetch** fetch) {
  return Guard([&] {
    kvcache_store_fetch*& out = Required("fetch", fetch);
    out = new kvcache_store_fetch{Check(Required("tier", tier).tier.Fetch(PromptFrom(prompt)))};
  });
}

kvcache_status kvcache_store_tier_import_fetched(kvcache_store_tier* tier,
                                                 kvcache_store_fetch* fetch,
                                                 const int64_t* max_tokens, void* stream,
                                                 int64_t* hit) {
  return Guard([&] {
    const int64_t tokens = Check(Required("tier", tier)
                                     .tier.Import(Required("fetch", fetch).fetch,
                                                  max_tokens != nullptr ? *max_tokens : INT64_MAX,
                                                  static_cast<Stream>(stream)));
    if (hit != nullptr) *hit = tokens;
  });
}

kvcache_status kvcache_store_tier_metric(const kvcache_store_tier* tier, const char* name,
                                         int64_t* value) {
  return Guard(
      [&] { Required("value", value) = ValueOf(Required("tier", tier).tier.Metrics(), name, -1); });
}

kvcache_status kvcache_store_tier_prometheus(kvcache_store_tier* tier, const char** text) {
  return kvcache_store_tier_prometheus_with_labels(tier, nullptr, 0, text);
}

kvcache_status kvcache_store_tier_prometheus_with_labels(kvcache_store_tier* tier,
                                                         const kvcache_label* labels, size_t count,
                                                         const char** text) {
  return Guard([&] {
    kvcache_store_tier& self = Required("tier", tier);
    self.text = PrometheusOf(self.tier.Metrics(), labels, count);
    Required("text", text) = self.text.c_str();
  });
}

kvcache_status kvcache_store_fetch_progress(const kvcache_store_fetch* fetch,
                                            kvcache_fetch_progress* progress) {
  return Guard([&] { WriteProgress(progress, Required("fetch", fetch).fetch.progress()); });
}

kvcache_status kvcache_store_fetch_wait(const kvcache_store_fetch* fetch,
                                        kvcache_fetch_progress* progress) {
  return Guard([&] { WriteProgress(progress, Required("fetch", fetch).fetch.Wait()); });
}

void kvcache_store_fetch_destroy(kvcache_store_fetch* fetch) { delete fetch; }
