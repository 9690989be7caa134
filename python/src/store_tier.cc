#include "kvcache/store_tier.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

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

void CreateTier(OwnedTier* self, nb::handle cache, const StoreHandle& store,
                const nb::tuple& origin, const nb::tuple& staging, const nb::tuple& queue) {
  const auto log = [](LogLevel, std::string_view message) {
    // A tier logs only warnings, from calls that hold the GIL. A server's words need not be UTF-8.
    const nb::object text =
        nb::bytes(message.data(), message.size()).attr("decode")("utf-8", "replace");
    nb::module_::import_("logging").attr("getLogger")("kvcache").attr("warning")("%s", text);
  };
  const StoreTierOptions options{Cast<int64_t>("fetch_bytes", staging[0], "an int"),
                                 Cast<int64_t>("save_bytes", staging[1], "an int"),
                                 QueueOptionsOf(queue[0], queue[1], queue[2]), log};
  StoreTier tier = Check(StoreTier::Create(CacheOf(cache), store.store, OriginOf(origin), options));
  new (self) OwnedTier{cache.attr("_native"), Threaded(std::move(tier))};
}

}  // namespace

void BindStoreTier(nb::module_& module) {
  nb::class_<StoreFetch>(module, "Fetch")
      .def("cancel", &StoreFetch::Cancel)
      .def("progress", [](const StoreFetch& self, bool wait) {
        if (wait) {
          const nb::gil_scoped_release released;
          self.Wait();
        }
        const StoreFetch::Progress progress = self.progress();
        return nb::make_tuple(progress.done, progress.tokens, progress.more);
      });

  nb::class_<OwnedTier>(module, "Tier")
      .def("__init__", CreateTier)
      .def("close", [](OwnedTier& self) { self.tier.Close(); })
      .def("save", [](OwnedTier& self,
                      uint64_t sequence) { Check(self.tier.Open().Save(SequenceId{sequence})); })
      .def("poll", [](OwnedTier& self,
                      uintptr_t stream) { return Check(self.tier.Open().Poll(StreamOf(stream))); })
      .def("fetch",
           [](OwnedTier& self, const nb::tuple& prompt) {
             return Check(self.tier.Open().Fetch(PromptOf(prompt)));
           })
      .def(
          "import_fetched",
          [](OwnedTier& self, StoreFetch& fetch, nb::handle max_tokens, uintptr_t stream) {
            const auto limit = Cast<std::optional<int64_t>>("max_tokens", max_tokens, "an int");
            return Check(self.tier.Open().Import(fetch, limit, StreamOf(stream)));
          },
          nb::arg(), nb::arg().none(), nb::arg())
      .def("metrics",
           [](OwnedTier& self) {
             nb::dict metrics;
             for (const Metric& metric : self.tier.Open().Metrics())
               metrics[nb::cast(metric.name)] = metric.value;
             return metrics;
           })
      .def("prometheus", [](OwnedTier& self) { return ToPrometheus(self.tier.Open().Metrics()); });
}

}  // namespace kvcache::python
