// Allocators and caches. The package wraps each in a class of its own.

#include "cache.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstring>

namespace kvcache::python {
namespace {

using WindowTuple = std::optional<std::tuple<int64_t, int64_t, bool>>;
using GroupTuple = std::tuple<nb::object, nb::object, int, int64_t, int64_t, WindowTuple, int64_t>;
using PoolTuple = std::tuple<int64_t, int64_t, int64_t, WindowTuple, int64_t>;
using OptionsTuple = std::tuple<std::string, int64_t, int64_t>;

std::string_view ViewOf(const char* name, nb::handle value) {
  const auto bytes = Cast<nb::bytes>(name, value, "bytes");
  return {bytes.c_str(), bytes.size()};
}

std::optional<Window> WindowOf(const WindowTuple& window) {
  if (!window.has_value()) return std::nullopt;
  return Window{std::get<0>(*window), std::get<1>(*window), std::get<2>(*window)};
}

std::vector<CacheGroup> GroupsOf(const std::vector<GroupTuple>& tuples) {
  std::vector<CacheGroup> groups;
  for (const auto& [keys, values, layers, num_pages, ratio, window, host_pages] : tuples) {
    groups.push_back(
        {LayoutOf(keys).spec(), {}, layers, num_pages, ratio, WindowOf(window), host_pages});
    if (!values.is_none()) groups.back().values = LayoutOf(values).spec();
  }
  return groups;
}

AllocatorOptions OptionsOf(const OptionsTuple& options) {
  return {Check(ParseEviction(std::get<0>(options))), std::get<1>(options), std::get<2>(options)};
}

// {sequence: tokens}, or (sequence, tokens) pairs. Either may have drafts after the tokens.
std::vector<Growth> GrowthsOf(nb::handle batch) {
  std::vector<Growth> growths;
  const auto add = [&](nb::handle sequence, nb::handle tokens, nb::handle drafts) {
    growths.push_back({SequenceId{Cast<uint64_t>("sequence", sequence, "a sequence's handle")},
                       Cast<int64_t>("tokens", tokens, "an int"),
                       drafts.is_valid() ? Cast<int64_t>("drafts", drafts, "an int") : 0});
  };
  const auto size_of = [](nb::handle value) {
    return nb::isinstance<nb::tuple>(value) || nb::isinstance<nb::list>(value) ? nb::len(value) : 0;
  };
  if (nb::isinstance<nb::dict>(batch)) {
    for (const auto& [sequence, value] : nb::borrow<nb::dict>(batch)) {
      if (size_of(value) == 2) {
        add(sequence, value[0], value[1]);
      } else {
        add(sequence, value, {});
      }
    }
    return growths;
  }
  if (!nb::isinstance<nb::tuple>(batch) && !nb::isinstance<nb::list>(batch)) {
    WrongType("batch", batch, "a dict or a list of pairs");
  }
  for (const nb::handle item : batch) {
    const size_t size = size_of(item);
    if (size != 2 && size != 3)
      WrongType("batch", item, "(sequence, tokens) or (sequence, tokens, drafts)");
    add(item[0], item[1], size == 3 ? nb::object(item[2]) : nb::object());
  }
  return growths;
}

PageAllocator& Changer(PageAllocator& self) { return self; }
Cache& Changer(OwnedCache& self) { return self.cache; }
const PageAllocator& Inspector(const PageAllocator& self) { return self; }
const PageAllocator& Inspector(PageAllocator&&) = delete;
const PageAllocator& Inspector(const OwnedCache& self) { return self.cache.allocator(); }

uint64_t Number(absl::StatusOr<SequenceId> sequence) {
  return static_cast<uint64_t>(Check(std::move(sequence)));
}

nb::list ListOf(std::span<const PrefixKey> keys) {
  nb::list list;
  for (const PrefixKey& key : keys) list.append(BytesOf(key));
  return list;
}

template <class Self>
void BindChanges(nb::class_<Self>& type) {
  using Id = SequenceId;
  type.def("add_sequence",
           [](Self& self, const nb::tuple& prompt) {
             return Number(Changer(self).AddSequence(PromptOf(prompt)));
           })
      .def("pin",
           [](Self& self, const nb::tuple& prompt) {
             return Number(Changer(self).Pin(PromptOf(prompt)));
           })
      .def("append_tokens",
           [](Self& self, uint64_t id, int64_t position, const nb::tuple& packed) {
             const PromptOf more(packed);
             Check(Changer(self).AppendTokens(Id{id}, position, more->tokens, more->media));
           })
      .def(
          "fork",
          [](Self& self, uint64_t id, std::optional<int64_t> length) {
            return Number(Changer(self).Fork(Id{id}, length));
          },
          nb::arg(), nb::arg().none())
      .def("truncate", [](Self& self, uint64_t id,
                          int64_t length) { Check(Changer(self).Truncate(Id{id}, length)); })
      .def("release", [](Self& self, uint64_t id) { Check(Changer(self).Release(Id{id})); })
      .def("suspend", [](Self& self, uint64_t id) { Check(Changer(self).Suspend(Id{id})); })
      .def("resume", [](Self& self, uint64_t id) { Check(Changer(self).Resume(Id{id})); })
      .def("commit",
           [](Self& self, uint64_t step, const std::vector<int64_t>& accepted) {
             Check(Changer(self).Commit(StepId{step}, accepted));
           })
      .def("abort", [](Self& self, uint64_t step) { Check(Changer(self).Abort(StepId{step})); })
      .def("drop_cached", [](Self& self) { Changer(self).DropCached(); })
      .def("take_events", [](Self& self) {
        nb::list events;
        for (const PrefixEvent& event : Check(Changer(self).TakeEvents())) {
          events.append(nb::make_tuple(
              event.number, event.stored, static_cast<int>(event.tier),
              static_cast<int>(event.entry.kind), BytesOf(event.entry.key),
              event.parent.has_value() ? nb::object(BytesOf(*event.parent)) : nb::none()));
        }
        return events;
      });
}

template <class Self>
void BindQuestions(nb::class_<Self>& type) {
  using Id = SequenceId;
  type.def("lookup",
           [](const Self& self, const nb::tuple& prompt) {
             const Match match = Check(Inspector(self).Lookup(PromptOf(prompt)));
             return nb::make_tuple(match.tokens, match.host_tokens, match.shared_tokens);
           })
      .def("keys_of",
           [](const Self& self, const nb::tuple& prompt) {
             return ListOf(Check(Inspector(self).KeysOf(PromptOf(prompt))));
           })
      .def("published_keys",
           [](const Self& self, uint64_t id) {
             return ListOf(Check(Inspector(self).PublishedKeys(Id{id})));
           })
      .def("find",
           [](const Self& self, nb::handle entry) {
             const std::optional<Tier> tier =
                 Inspector(self).Find(EntriesOf(nb::make_tuple(entry))[0]);
             return tier.has_value() ? static_cast<int>(*tier) : -1;
           })
      .def("block_tokens", [](const Self& self) { return Inspector(self).block_tokens(); })
      .def("length",
           [](const Self& self, uint64_t id) { return Check(Inspector(self).Length(Id{id})); })
      .def("reserved_length",
           [](const Self& self, uint64_t id) {
             return Check(Inspector(self).ReservedLength(Id{id}));
           })
      .def("page_table",
           [](const Self& self, uint64_t id, int group) {
             const std::span<const PageId> pages = Check(Inspector(self).PageTable(Id{id}, group));
             return std::vector<PageId>(pages.begin(), pages.end());
           })
      .def("free_pages",
           [](const Self& self, int group) { return Check(Inspector(self).FreePages(group)); })
      .def("metrics",
           [](const Self& self) {
             nb::list metrics;
             for (const Metric& metric : Inspector(self).Metrics())
               metrics.append(nb::make_tuple(metric.name, metric.group, metric.value));
             return metrics;
           })
      .def("prometheus", [](const Self& self) { return ToPrometheus(Inspector(self).Metrics()); })
      .def("audit", [](const Self& self) { Check(Inspector(self).Audit()); });
}

nb::tuple TupleOf(const StepPlan& plan) {
  nb::list sequences;
  for (const StepPlan::Sequence& sequence : plan.sequences) {
    sequences.append(nb::make_tuple(static_cast<uint64_t>(sequence.id), sequence.start,
                                    sequence.length, sequence.unsettled));
  }
  nb::list groups;
  for (const StepPlan::Group& group : plan.groups) {
    nb::list tables;
    for (const StepPlan::Table& table : group.tables) {
      tables.append(
          nb::make_tuple(table.first, table.changed,
                         std::vector(table.pages + table.changed, table.pages + table.end),
                         table.rows, table.written_from));
    }
    groups.append(nb::make_tuple(tables, group.clears, group.copy_from, group.copy_to));
  }
  return nb::make_tuple(static_cast<uint64_t>(plan.id), sequences, groups, plan.after, plan.loads);
}

void BindAllocator(nb::module_& module) {
  nb::class_<PageAllocator> type(module, "Allocator");
  BindChanges(type);
  BindQuestions(type);
  type.def("__init__",
           [](PageAllocator* self, const std::vector<PoolTuple>& tuples,
              const OptionsTuple& options) {
             std::vector<PoolSpec> pools;
             pools.reserve(tuples.size());
             for (const auto& [num_pages, rows_per_page, ratio, window, host_pages] : tuples) {
               pools.push_back({num_pages, rows_per_page, ratio, WindowOf(window), host_pages});
             }
             new (self) PageAllocator(Check(PageAllocator::Create(pools, OptionsOf(options))));
           })
      .def("reserve",
           [](PageAllocator& self, nb::handle batch) {
             return TupleOf(*Check(self.Reserve(GrowthsOf(batch))));
           })
      .def("transfers", [](const PageAllocator& self) {
        const auto pairs = [](const std::vector<Transfers::Move>& moves) {
          nb::list list;
          for (const Transfers::Move& move : moves)
            list.append(nb::make_tuple(move.device, move.far));
          return list;
        };
        nb::list offloads;
        nb::list onloads;
        for (const Transfers::Group& group : self.transfers().groups) {
          offloads.append(pairs(group.offloads));
          onloads.append(pairs(group.onloads));
        }
        return nb::make_tuple(self.transfers().ticket, offloads, onloads);
      });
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
                        groups);
}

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
                                   batch.positions.shape[0]);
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

}  // namespace

PromptOf::PromptOf(const nb::tuple& packed) {
  if (packed.size() != 6) WrongType("prompt", packed, "a kvcache.Prompt");
  const std::string_view tokens = ViewOf("tokens", packed[0]);
  for (const auto& [position, digest] : Cast<std::vector<std::pair<int64_t, nb::bytes>>>(
           "media", packed[4], "(position, bytes) pairs")) {
    media_.push_back({position, std::string(ViewOf("media", digest))});
  }
  prompt_ = {{reinterpret_cast<const Token*>(tokens.data()), tokens.size() / sizeof(Token)},
             ViewOf("model", packed[1]),
             ViewOf("adapter", packed[2]),
             ViewOf("salt", packed[3]),
             media_,
             Cast<std::optional<int64_t>>("max_hit", packed[5], "an int")};
}

std::vector<Entry> EntriesOf(nb::handle entries) {
  std::vector<Entry> result;
  for (const auto& [kind, key] : Cast<std::vector<std::pair<std::string, nb::bytes>>>(
           "entries", entries, "a list of kvcache.Entry")) {
    Entry& entry = result.emplace_back();
    if ((kind != "block" && kind != "checkpoint") || key.size() != entry.key.bytes.size()) {
      throw nb::value_error(
          "entries: got a bad one, needs \"block\" or \"checkpoint\" and 32 bytes");
    }
    entry.kind = kind == "block" ? EntryKind::kBlock : EntryKind::kCheckpoint;
    std::memcpy(entry.key.bytes.data(), key.data(), key.size());
  }
  return result;
}

nb::bytes BytesOf(const PrefixKey& key) { return nb::bytes(key.bytes.data(), key.bytes.size()); }

void BindCaches(nb::module_& module) {
  BindAllocator(module);
  BindCache(module);
}

}  // namespace kvcache::python
