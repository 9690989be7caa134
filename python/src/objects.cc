// Layouts, fault records and caches. The package wraps each in a class of its own.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "call.h"

namespace kvcache::python {
namespace {

using GroupTuple = std::tuple<nb::object, nb::object, int, int64_t>;

std::vector<CacheGroup> GroupsOf(const std::vector<GroupTuple>& tuples) {
  std::vector<CacheGroup> groups;
  for (const auto& [keys, values, layers, num_pages] : tuples) {
    groups.push_back({LayoutOf(keys).spec(), {}, layers, num_pages});
    if (!values.is_none()) groups.back().values = LayoutOf(values).spec();
  }
  return groups;
}

// The caller's memory is declared first, so that it outlives the cache.
struct OwnedCache {
  Arrays memory;
  nb::object owner;
  Cache cache;
};

void CreateCache(OwnedCache* self, const std::vector<GroupTuple>& groups, std::string_view device,
                 nb::handle memory, int64_t max_batch_sequences, int64_t max_batch_tokens,
                 int64_t max_sequence_tokens) {
  const auto log = [](LogLevel level, std::string_view message) {
    // Python's levels are 10, 20, 30 and 40. Every call that logs holds the GIL.
    nb::module_::import_("logging").attr("getLogger")("kvcache").attr("log")(
        10 * (static_cast<int>(level) + 1), "%s", message);
  };
  Arrays arrays;
  CacheConfig config{GroupsOf(groups), Check(ParseDevice(device)), {}, max_batch_sequences,
                     max_batch_tokens, max_sequence_tokens,        log};
  if (!memory.is_none()) config.memory = arrays.Out("memory", memory);
  Cache cache = Check(Cache::Create(config));
  new (self) OwnedCache{std::move(arrays), nb::borrow(memory), std::move(cache)};
}

Cache::Layer LayerOf(const OwnedCache& self, int layer, bool values, int group) {
  return Check(self.cache.LayerAt({layer, values ? Part::kValues : Part::kKeys, group}));
}

void BindLayout(nb::module_& module) {
  nb::class_<PageLayout>(module, "Layout")
      .def("__init__",
           [](PageLayout* self, std::string_view format, int64_t dim, int64_t heads,
              int64_t rows_per_page, std::string_view order) {
             new (self) PageLayout(
                 Check(PageLayout::Create({Check(ParseFormat(format)), dim, heads, rows_per_page,
                                           Check(ParseHeadOrder(order))})));
           })
      .def("to_json", &PageLayout::ToJson)
      .def("offset_of",
           [](const PageLayout& self, int64_t slot, int64_t head, std::string_view plane) {
             return Check(self.OffsetOf(slot, head, PlaneKindOf(plane)));
           });
  module.def("formats", [] {
    nb::list formats;
    for (const FormatInfo& info : kFormats) {
      formats.append(nb::make_tuple(info.name, info.traits.code_bits, info.record.tail));
    }
    return formats;
  });
  module.def("plane_rows", [](std::string_view format, int64_t dim, int block_size) {
    const auto rows = Check(PlaneRowsOf(Check(ParseFormat(format)), dim, block_size));
    nb::list planes;
    for (int i = 0; i < kPlaneKinds; ++i) {
      const PlaneRow& row = rows.items[i];
      if (row.width != 0) {
        planes.append(nb::make_tuple(Name(static_cast<PlaneKind>(i)), Name(row.dtype), row.width));
      }
    }
    return planes;
  });
  module.def("first_state_position", [](int ratio, bool overlap, int64_t length) {
    return FirstStatePosition({ratio, overlap}, length);
  });
}

void BindFaults(nb::module_& module) {
  nb::class_<FaultRecord>(module, "Faults")
      .def("__init__",
           [](FaultRecord* self, std::string_view device) {
             new (self) FaultRecord(Check(FaultRecord::Create(Check(ParseDevice(device)))));
           })
      .def("read",
           [](const FaultRecord& self, uintptr_t stream) {
             const FaultCounts counts = Check(self.Read(StreamOf(stream)));
             return nb::make_tuple(counts.bad_indices, counts.last_bad_index,
                                   counts.non_finite_values, counts.bad_scales,
                                   counts.duplicate_slots);
           })
      .def("check",
           [](const FaultRecord& self, uintptr_t stream) { Check(self.Check(StreamOf(stream))); })
      .def("reset",
           [](FaultRecord& self, uintptr_t stream) { Check(self.Reset(StreamOf(stream))); });
}

void BindCache(nb::module_& module) {
  module.def("bytes_needed", [](const std::vector<GroupTuple>& groups) {
    return Check(Cache::BytesNeeded(GroupsOf(groups)));
  });
  nb::class_<OwnedCache>(module, "Cache")
      .def("__init__", CreateCache, nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg(),
           nb::arg())
      .def("add_sequence",
           [](OwnedCache& self) { return static_cast<uint64_t>(Check(self.cache.AddSequence())); })
      .def("release", [](OwnedCache& self,
                         uint64_t sequence) { Check(self.cache.Release(SequenceId{sequence})); })
      .def("reserve",
           [](OwnedCache& self, const std::vector<std::pair<uint64_t, int64_t>>& pairs,
              uintptr_t stream) {
             std::vector<Growth> batch;
             batch.reserve(pairs.size());
             for (const auto& [sequence, tokens] : pairs) {
               batch.push_back({SequenceId{sequence}, tokens});
             }
             return Check(self.cache.Reserve(batch, StreamOf(stream))).slots().shape[0];
           })
      .def("batch",
           [](const OwnedCache& self, int64_t sequences, int64_t tokens) {
             const Batch batch = Check(self.cache.PaddedBatch(sequences, tokens));
             const nb::object owner = nb::find(self);
             nb::list groups;
             for (const Batch::Group& group : batch.groups) {
               groups.append(
                   nb::make_tuple(Export(group.slots, owner), Export(group.page_table, owner)));
             }
             return nb::make_tuple(Export(batch.lengths, owner), groups);
           })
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
      .def("length",
           [](const OwnedCache& self, uint64_t sequence) {
             return Check(self.cache.allocator().Length(SequenceId{sequence}));
           })
      .def("page_table",
           [](const OwnedCache& self, uint64_t sequence, int group) {
             const std::span<const PageId> pages =
                 Check(self.cache.allocator().PageTable(SequenceId{sequence}, group));
             return std::vector<PageId>(pages.begin(), pages.end());
           })
      .def("free_pages", [](const OwnedCache& self,
                            int group) { return Check(self.cache.allocator().FreePages(group)); })
      .def(
          "faults", [](OwnedCache& self) -> FaultRecord& { return self.cache.faults(); },
          nb::rv_policy::reference_internal);
}

}  // namespace

void BindObjects(nb::module_& module) {
  BindLayout(module);
  BindFaults(module);
  BindCache(module);
}

}  // namespace kvcache::python
