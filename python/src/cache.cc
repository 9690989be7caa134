#include "cache.h"

#include "bindings.h"
#include "bookkeeping.h"

namespace kvcache::python {
namespace {

using GroupTuple = std::tuple<nb::object, nb::object, int, int64_t, int64_t, WindowTuple, int64_t>;

std::vector<CacheGroup> GroupsOf(const std::vector<GroupTuple>& tuples) {
  std::vector<CacheGroup> groups;
  for (const auto& [keys, values, layers, num_pages, ratio, window, host_pages] : tuples) {
    groups.push_back(
        {LayoutOf(keys).spec(), {}, layers, num_pages, ratio, WindowOf(window), host_pages});
    if (!values.is_none()) groups.back().values = LayoutOf(values).spec();
  }
  return groups;
}

void CreateCache(OwnedCache* self, const std::vector<GroupTuple>& groups, std::string_view device,
                 nb::handle memory, const std::tuple<int64_t, int64_t, int64_t>& limits,
                 const OptionsTuple& options) {
  const auto log = [](LogLevel level, std::string_view message) {
    // Python's levels are 10, 20, 30 and 40. Every call that logs holds the GIL.
    nb::module_::import_("logging").attr("getLogger")("kvcache").attr("log")(
        10 * (static_cast<int>(level) + 1), "%s", message);
  };
  Arrays arrays;
  const auto [sequences, tokens, length] = limits;
  CacheConfig config{
      GroupsOf(groups),  Check(ParseDevice(device)), {}, sequences, tokens, length, log,
      OptionsOf(options)};
  if (!memory.is_none()) config.memory = arrays.Out("memory", memory);
  Cache cache = Check(Cache::Create(config));
  new (self) OwnedCache{std::move(arrays), nb::borrow(memory), std::move(cache)};
}

Cache::Layer LayerOf(const OwnedCache& self, int layer, bool values, int group) {
  return Check(self.cache.LayerAt({layer, values ? Part::kValues : Part::kKeys, group}));
}

nb::tuple ExportBatch(const OwnedCache& self, int64_t sequences, int64_t tokens) {
  const Batch batch = Check(self.cache.PaddedBatch(sequences, tokens));
  const auto by_name = [owner = nb::find(self)](
                           std::initializer_list<std::pair<const char*, const TensorView&>> views) {
    nb::dict exported;
    for (const auto& [name, view] : views) exported[name] = Export(view, owner);
    return exported;
  };
  nb::list groups;
  for (const Batch::Group& group : batch.groups) {
    groups.append(by_name({{"slots", group.slots},
                           {"page_table", group.page_table},
                           {"rows", group.rows},
                           {"csr_offsets", group.csr_offsets},
                           {"csr_pages", group.csr_pages},
                           {"last_page_rows", group.last_page_rows}}));
  }
  return nb::make_tuple(by_name({{"lengths", batch.lengths},
                                 {"offsets", batch.offsets},
                                 {"starts", batch.starts},
                                 {"unsettled", batch.unsettled},
                                 {"positions", batch.positions}}),
                        groups, batch.max_length);
}

}  // namespace

void BindCache(nb::module_& module) {
  module.def("bytes_needed", [](const std::vector<GroupTuple>& groups) {
    return Check(Cache::BytesNeeded(GroupsOf(groups)));
  });
  nb::class_<OwnedCache> type(module, "Cache");
  BindChanges(type);
  BindQuestions(type);
  type.def("__init__", CreateCache, nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg())
      .def("reserve",
           [](OwnedCache& self, nb::handle growths, uintptr_t stream, bool by_layer) {
             const Batch batch =
                 Check(self.cache.Reserve(GrowthsOf(growths), StreamOf(stream),
                                          by_layer ? Loads::kByLayer : Loads::kBeforeStep));
             return nb::make_tuple(static_cast<uint64_t>(batch.step), batch.lengths.shape[0],
                                   batch.positions.shape[0], batch.max_length);
           })
      .def("await_layer",
           [](const OwnedCache& self, int layer, int group, uintptr_t stream) {
             Check(self.cache.AwaitLayer({.layer = layer, .group = group}, StreamOf(stream)));
           })
      .def("batch", ExportBatch)
      .def("pages",
           [](const OwnedCache& self, int layer, bool values, int group) {
             return Export(LayerOf(self, layer, values, group).pages, nb::find(self));
           })
      .def("plane",
           [](const OwnedCache& self, int layer, bool values, int group, std::string_view plane) {
             const Cache::Layer found = LayerOf(self, layer, values, group);
             return Export(Check(found.layout->PlaneOf(found.pages, PlaneKindOf(plane))),
                           nb::find(self));
           })
      .def("memory",
           [](const OwnedCache& self, bool host) {
             return Export(self.cache.memory(host ? Tier::kHost : Tier::kDevice), nb::find(self));
           })
      .def("fingerprint", [](const OwnedCache& self) { return self.cache.Fingerprint(); })
      .def(
          "payload_bytes",
          [](const OwnedCache& self, bool checkpoint) {
            return self.cache.PayloadBytes(checkpoint ? EntryKind::kCheckpoint : EntryKind::kBlock);
          })
      .def("export_payloads",
           [](OwnedCache& self, nb::handle entries, nb::handle out, uintptr_t stream) {
             Check(
                 self.cache.Export(EntriesOf(entries), Arrays().Out("out", out), StreamOf(stream)));
           })
      .def("import_payloads",
           [](OwnedCache& self, nb::handle entries, nb::handle payloads, uintptr_t stream) {
             Check(self.cache.Import(EntriesOf(entries), Arrays().In("payloads", payloads),
                                     StreamOf(stream)));
           })
      .def(
          "faults", [](OwnedCache& self) -> FaultRecord& { return self.cache.faults(); },
          nb::rv_policy::reference_internal);
}

}  // namespace kvcache::python
