#include "kvcache/store_tier.h"

#include "allocator_arguments.h"
#include "cache.h"
#include "stores.h"

namespace kvcache::python {
namespace {

using OwnedTier = Threaded<StoreTier>;
using OwnedFetch = ProcessBound<StoreFetch>;

void CreateTier(OwnedTier* self, Object<"cache"> cache, Object<"store"> store,
                Object<"origin"> origin, Object<"options"> fields) {
  const StoreTierOptions options{Field<int64_t>(*fields, "fetch_bytes"),
                                 Field<int64_t>(*fields, "save_bytes"), QueueOptionsOf(*fields),
                                 LogToPython};
  const StoreHandle& opened = StoreOf(*store);
  StoreTier tier =
      Check(StoreTier::Create(CacheOf(*cache), opened.store, OriginOf(*origin), options));
  new (self) OwnedTier(std::move(tier), {(*cache).attr("_native"), opened.serve});
}

}  // namespace

void BindStoreTier(nb::module_& module) {
  nb::class_<OwnedFetch> fetch(module, "Fetch");
  fetch.def("cancel", [](const OwnedFetch& self) { self.Get().Cancel(); });
  Define(
      fetch, "progress", +[](const OwnedFetch& self, Arg<bool, "wait"> wait) {
        const StoreFetch& native = self.Get();
        if (*wait) {
          WaitInterruptibly([&](std::chrono::milliseconds slice) { return native.WaitFor(slice); });
        }
        const StoreFetch::Progress progress = native.progress();
        return Fields("done"_a = progress.done, "tokens"_a = progress.tokens,
                      "more"_a = progress.more);
      });

  nb::class_<OwnedTier> type = ThreadedClass<StoreTier>(module, "Tier");
  Define(type, "__init__", CreateTier);
  Define(
      type, "save",
      +[](OwnedTier& self, SequenceArg id) { Check(self.Open()->Save(SequenceId{*id})); });
  Define(
      type, "poll", +[](OwnedTier& self, StreamArg stream) {
        return Check(self.Open()->Poll(StreamOf(stream)));
      });
  Define(
      type, "fetch", +[](OwnedTier& self, Object<"prompt"> prompt) {
        return OwnedFetch(Check(self.Open()->Fetch(PromptOf(*prompt))));
      });
  Define(
      type, "import_fetched",
      +[](OwnedTier& self, Object<"fetch"> fetched,
          Arg<std::optional<int64_t>, "max_tokens"> max_tokens, StreamArg stream) {
        StoreFetch& native = Native<OwnedFetch>("fetch", *fetched, "a StoreFetch").Get();
        return Check(self.Open()->Import(native, *max_tokens, StreamOf(stream)));
      });
  type.def("metrics", [](OwnedTier& self) { return ValuesOf(self.Open()->Metrics()); });
  Define(
      type, "prometheus", +[](OwnedTier& self, Object<"labels"> labels) {
        return PrometheusOf(self.Open()->Metrics(), *labels);
      });
}

}  // namespace kvcache::python
