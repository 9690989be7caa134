#include "allocator_arguments.h"
#include "bindings.h"
#include "cache.h"
#include "kvcache/offload_pool.h"
#include "stores.h"

namespace kvcache::python {
namespace {

using OwnedPool = Threaded<OffloadPool>;
using OwnedJob = ProcessBound<OffloadJob>;
using BlockKeysArg = Arg<std::vector<nb::bytes>, "keys">;
using BlocksArg = Arg<nb::bytes, "blocks">;
using HostPagesArg = Arg<nb::bytes, "pages">;

std::string_view ViewOfBytes(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

std::vector<std::string> BlockKeysOf(BlockKeysArg given) {
  std::vector<std::string> keys;
  for (const nb::bytes& key : *given) keys.emplace_back(ViewOfBytes(key));
  return keys;
}

template <absl::Status (OffloadIndex::*kChange)(BlockKeys)>
void ChangeBlocks(OffloadIndex& self, BlockKeysArg keys) {
  Check((self.*kChange)(BlockKeysOf(keys)));
}

void BindOffloadIndex(nb::module_& module) {
  nb::class_<OffloadIndex> type(module, "OffloadIndex");
  Define(
      type, "__init__",
      +[](OffloadIndex* self, Size<"num_pages"> num_pages,
          Arg<std::vector<int32_t>, "pages_per_block"> pages_per_block, Text<"eviction"> eviction) {
        new (self) OffloadIndex(Check(
            OffloadIndex::Create({*num_pages, *pages_per_block, Check(ParseEviction(*eviction))})));
      });
  Define(
      type, "find", +[](const OffloadIndex& self, Arg<nb::bytes, "key"> key) {
        return static_cast<int>(self.Find(ViewOfBytes(*key)));
      });
  Define(
      type, "hold",
      +[](OffloadIndex& self, BlockKeysArg keys) { return self.Hold(BlockKeysOf(keys)); });
  Define(
      type, "reserve",
      +[](OffloadIndex& self, GroupArg group, BlockKeysArg keys, Arg<nb::bytes, "parent"> parent) {
        const Reservation made =
            Check(self.Reserve(*group, BlockKeysOf(keys), ViewOfBytes(*parent)));
        return Fields("held"_a = made.held, "fresh"_a = made.fresh);
      });
  Define(
      type, "pages_of", +[](const OffloadIndex& self, BlockKeysArg keys) {
        return Check(self.PagesOf(BlockKeysOf(keys)));
      });
  Define(type, "commit", ChangeBlocks<&OffloadIndex::Commit>);
  Define(type, "abort", ChangeBlocks<&OffloadIndex::Abort>);
  Define(type, "release", ChangeBlocks<&OffloadIndex::Release>);
  type.def("drop_cached", &OffloadIndex::DropCached);
  type.def("metrics", [](const OffloadIndex& self) { return ValuesOf(self.Metrics()); });
  Define(
      type, "prometheus", +[](const OffloadIndex& self, Object<"labels"> labels) {
        return PrometheusOf(self.Metrics(), *labels);
      });
}

// `groups` is lists of kvcache.offload.EngineLayer, which nothing else refers to.
void CreatePool(OwnedPool* self, Object<"groups"> groups, Object<"options"> fields) {
  Arrays arrays;
  std::vector<EngineGroup> viewed;
  for (const nb::handle group : *groups) {
    EngineGroup& layers = viewed.emplace_back();
    for (const nb::handle layer : group) {
      EngineLayer& added = layers.emplace_back(arrays.Out("pages", FieldOf(layer, "pages")));
      const nb::object layout = FieldOf(layer, "layout");
      if (!layout.is_none()) added.layout = LayoutOf(layout).spec();
    }
  }
  OffloadPoolOptions options;
  options.bytes = Field<int64_t>(*fields, "bytes");
  options.queue = QueueOptionsOf(*fields);
  options.log = LogToPython;
  if (const auto name = Field<std::optional<std::string>>(*fields, "compress")) {
    const absl::StatusOr<Format> format = ParseFormat(*name);
    Check(Renamed(format.status(), "format", "compress"));
    options.compress = *format;
  }
  std::vector<nb::object> kept{nb::borrow(*groups)};
  if (const nb::object store = FieldOf(*fields, "store"); !store.is_none()) {
    const StoreHandle& opened = StoreOf(store);
    options.store = opened.store;
    options.origin = OriginOf(FieldOf(*fields, "origin"));
    kept.push_back(opened.serve);
  }
  // Pinning many gigabytes takes seconds.
  absl::StatusOr<OffloadPool> pool = [&] {
    const ReleasedGil released;
    return OffloadPool::Create(viewed, options);
  }();
  Check(Renamed(pool.status(), "bytes", "size"));
  new (self) OwnedPool(*std::move(pool), std::move(kept));
}

template <decltype(&OffloadPool::Offload) kMove>
void MoveBlocks(OwnedPool& self, GroupArg group, BlocksArg blocks, HostPagesArg pages,
                StreamArg stream) {
  const OwnedPool::Opened pool = self.Open();
  Check((pool.operator->()->*kMove)(*group, ItemsOf<int32_t>(blocks), ItemsOf<int32_t>(pages),
                                    StreamOf(stream)));
}

template <decltype(&OffloadPool::Fetch) kStart>
OwnedJob MoveRecords(OwnedPool& self, GroupArg group, BlockKeysArg keys, HostPagesArg pages) {
  const OwnedPool::Opened pool = self.Open();
  return OwnedJob(
      Check((pool.operator->()->*kStart)(*group, BlockKeysOf(keys), ItemsOf<int32_t>(pages))));
}

void BindOffloadPool(nb::module_& module) {
  nb::class_<OwnedJob> job(module, "OffloadJob");
  job.def("done", [](const OwnedJob& self) { return self.Get().Done(); });
  job.def("wait", [](const OwnedJob& self) {
    const OffloadJob& native = self.Get();
    if (!native.Done()) {
      WaitInterruptibly([&](std::chrono::milliseconds slice) { return native.WaitFor(slice); });
    }
    const std::span<const uint8_t> flags = native.Wait();
    return nb::bytes(flags.data(), flags.size());
  });

  nb::class_<OwnedPool> type = ThreadedClass<OffloadPool>(module, "OffloadPool");
  Define(type, "__init__", CreatePool);
  type.def("shape", [](OwnedPool& self) {
    const OwnedPool::Opened pool = self.Open();
    const auto listed = [](auto values) { return std::vector(values.begin(), values.end()); };
    return Fields("num_pages"_a = pool->num_pages(), "page_bytes"_a = pool->page_bytes(),
                  "pages_per_block"_a = listed(pool->pages_per_block()),
                  "block_bytes"_a = listed(pool->block_bytes()));
  });
  Define(type, "offload", MoveBlocks<&OffloadPool::Offload>);
  Define(type, "onload", MoveBlocks<&OffloadPool::Onload>);
  Define(
      type, "find", +[](OwnedPool& self, GroupArg group, BlockKeysArg keys) {
        return OwnedJob(Check(self.Open()->Find(*group, BlockKeysOf(keys))));
      });
  Define(type, "fetch", MoveRecords<&OffloadPool::Fetch>);
  Define(type, "save", MoveRecords<&OffloadPool::Save>);
  type.def("metrics", [](OwnedPool& self) { return ValuesOf(self.Open()->Metrics()); });
  Define(
      type, "prometheus", +[](OwnedPool& self, Object<"labels"> labels) {
        return PrometheusOf(self.Open()->Metrics(), *labels);
      });
}

}  // namespace

void BindOffload(nb::module_& module) {
  BindOffloadIndex(module);
  BindOffloadPool(module);
}

}  // namespace kvcache::python
