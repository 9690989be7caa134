#include "kvcache/store_tier.h"

#include "allocator_arguments.h"
#include "cache.h"
#include "stores.h"

namespace kvcache::python {
namespace {

// The cache is declared first, so that it outlives the tier.
struct OwnedTier {
  nb::object cache;
  Threaded<StoreTier> tier;
};

void CreateTier(OwnedTier* self, Object<"cache"> cache, Object<"store"> store,
                Object<"origin"> origin, Object<"options"> fields) {
  const StoreTierOptions options{Field<int64_t>(*fields, "fetch_bytes"),
                                 Field<int64_t>(*fields, "save_bytes"), QueueOptionsOf(*fields),
                                 LogToPython};
  StoreTier tier = Check(StoreTier::Create(CacheOf(*cache), nb::cast<StoreHandle&>(*store).store,
                                           OriginOf(*origin), options));
  new (self) OwnedTier{(*cache).attr("_native"), Threaded(std::move(tier))};
}

}  // namespace

void BindStoreTier(nb::module_& module) {
  nb::class_<StoreFetch> fetch(module, "Fetch");
  fetch.def("cancel", &StoreFetch::Cancel);
  Define(
      fetch, "progress", +[](const StoreFetch& self, Arg<bool, "wait"> wait) {
        if (*wait) {
          const nb::gil_scoped_release released;
          self.Wait();
        }
        const StoreFetch::Progress progress = self.progress();
        return Fields("done"_a = progress.done, "tokens"_a = progress.tokens,
                      "more"_a = progress.more);
      });

  nb::class_<OwnedTier> type(module, "Tier");
  Define(type, "__init__", CreateTier);
  Define(
      type, "save",
      +[](OwnedTier& self, SequenceArg id) { Check(self.tier.Open().Save(SequenceId{*id})); });
  Define(
      type, "poll", +[](OwnedTier& self, StreamArg stream) {
        return Check(self.tier.Open().Poll(StreamOf(stream)));
      });
  Define(
      type, "fetch", +[](OwnedTier& self, Object<"prompt"> prompt) {
        return Check(self.tier.Open().Fetch(PromptOf(*prompt)));
      });
  Define(
      type, "import_fetched",
      +[](OwnedTier& self, Object<"fetch"> fetched,
          Arg<std::optional<int64_t>, "max_tokens"> max_tokens, StreamArg stream) {
        auto& native = Native<StoreFetch>("fetch", *fetched, "a StoreFetch");
        return Check(self.tier.Open().Import(native, *max_tokens, StreamOf(stream)));
      });
  type.def("close", [](OwnedTier& self) { self.tier.Close(); });
  type.def("metrics", [](OwnedTier& self) { return ValuesOf(self.tier.Open().Metrics()); });
  Define(
      type, "prometheus", +[](OwnedTier& self, Object<"labels"> labels) {
        return PrometheusOf(self.tier.Open().Metrics(), *labels);
      });
}

}  // namespace kvcache::python
