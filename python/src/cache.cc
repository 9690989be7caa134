#include "cache.h"

#include "bindings.h"
#include "bookkeeping.h"

namespace kvcache::python {
namespace {

using LayerArg = Arg<int, "layer">;
using ValuesArg = Arg<bool, "values">;

// Of a tuple of kvcache.StateTensor.
std::vector<StateTensor> StateOf(nb::handle given) {
  std::vector<StateTensor> state;
  for (const nb::handle tensor : given) {
    state.push_back({Check(ParseDType(Field<std::string_view>(tensor, "dtype"))),
                     Field<std::vector<int64_t>>(tensor, "shape")});
  }
  return state;
}

// The fields of the groups that a cache adds for these groups' exact rows.
std::vector<FieldDict> ExactGroupsOf(Object<"groups"> groups) {
  const std::vector<CacheGroup> given = GroupsOf(*groups);
  const std::vector<CacheGroup> all = Check(WithExactGroups(given));
  std::vector<FieldDict> added;
  for (const CacheGroup& group : std::span(all).subspan(given.size()))
    added.push_back(FieldsOf(group));
  return added;
}

// Of a list of the fields of kvcache.LayerCoding.
std::vector<LayerCoding> CodingsOf(Call& call, nb::handle given) {
  std::vector<LayerCoding> codings;
  for (const nb::handle one : given)
    codings.push_back(call.DecodeOptionsOf(nb::cast<nb::dict>(one)));
  return codings;
}

// `codings` has a pair of lists for each group: those of its keys and of its values.
void CreateCache(OwnedCache* self, Object<"groups"> groups, Object<"codings"> codings,
                 Text<"device"> device, Object<"memory"> memory, Object<"options"> options) {
  Arrays arrays;
  CacheConfig config{.groups = GroupsOf(*groups),
                     .device = Check(ParseDevice(*device)),
                     .max_batch_sequences = Field<int64_t>(*options, "max_batch_sequences"),
                     .max_batch_tokens = Field<int64_t>(*options, "max_batch_tokens"),
                     .max_sequence_tokens = Field<int64_t>(*options, "max_sequence_tokens"),
                     .log = LogToPython,
                     .allocator = OptionsOf(*options)};
  if (!(*memory).is_none()) config.memory = arrays.Out("memory", *memory);
  Call tables;
  for (size_t i = 0; i < config.groups.size(); ++i) {
    config.groups[i].key_coding = CodingsOf(tables, (*codings)[i][0]);
    config.groups[i].value_coding = CodingsOf(tables, (*codings)[i][1]);
  }
  Check(tables.AwaitCurrentStream());
  Cache cache = Check(Cache::Create(config));
  new (self) OwnedCache{std::move(arrays), nb::borrow(*memory), std::move(cache)};
}

// For kvcache._batch.Extent.
FieldDict ExtentOf(const Batch& batch) {
  nb::list total_rows;
  for (const Batch::Group& group : batch.groups) total_rows.append(group.total_rows);
  return Fields("step"_a = static_cast<uint64_t>(batch.step),
                "sequences"_a = batch.lengths.shape[0], "tokens"_a = batch.positions.shape[0],
                "max_length"_a = batch.max_length, "total_rows"_a = total_rows,
                "has_trees"_a = batch.has_trees);
}

FieldDict Reserve(OwnedCache& self, Object<"batch"> given, ParentsArg parents, StreamArg stream,
                  Arg<bool, "by_layer"> by_layer) {
  const Loads loads = *by_layer ? Loads::kByLayer : Loads::kBeforeStep;
  const std::vector<Growth> growths = GrowthsOf(*given);
  const Batch batch =
      Check(parents.value.is_none() ? self.cache.Reserve(growths, StreamOf(stream), loads)
                                    : self.cache.ReserveTrees(growths, ItemsOf<int32_t>(parents),
                                                              StreamOf(stream), loads));
  return ExtentOf(batch);
}

Cache::Layer LayerOf(const OwnedCache& self, LayerArg layer, ValuesArg values, GroupArg group) {
  return Check(self.cache.LayerAt({*layer, *values ? Part::kValues : Part::kKeys, *group}));
}

// The fields that the layer's coding has, or none.
FieldDict ExportCoding(const OwnedCache& self, LayerArg layer, ValuesArg values, GroupArg group) {
  FieldDict fields;
  const LayerCoding* coding = LayerOf(self, layer, values, group).coding;
  if (coding == nullptr) return fields;
  const auto add = [&](const char* name, const std::optional<TensorView>& tensor) {
    if (tensor.has_value()) fields[name] = Export(*tensor, nb::find(self));
  };
  if (const auto* number = std::get_if<double>(&coding->scale)) fields["scale"] = *number;
  if (const auto* tensor = std::get_if<TensorView>(&coding->scale)) add("scale", *tensor);
  if (coding->rotation.size != 0) fields["rotation"] = coding->rotation.size;
  add("rotation", coding->rotation.matrix);
  add("channel_offset", coding->channels.offset);
  add("channel_scale", coding->channels.scale);
  return fields;
}

FieldDict ExportBatch(const OwnedCache& self, Size<"sequences"> sequences, Size<"tokens"> tokens) {
  const Batch batch = Check(self.cache.PaddedBatch(*sequences, *tokens));
  const auto array = [owner = nb::find(self)](const TensorView& view) {
    return Export(view, owner);
  };
  nb::list groups;
  for (const Batch::Group& group : batch.groups) {
    groups.append(Fields(
        "slots"_a = array(group.slots), "page_table"_a = array(group.page_table),
        "rows"_a = array(group.rows), "csr_offsets"_a = array(group.csr_offsets),
        "csr_pages"_a = array(group.csr_pages), "last_page_rows"_a = array(group.last_page_rows),
        "read_slots"_a = array(group.read_slots), "write_slots"_a = array(group.write_slots),
        "row_offsets"_a = array(group.row_offsets)));
  }
  return Fields("shared"_a = Fields(
                    "lengths"_a = array(batch.lengths), "offsets"_a = array(batch.offsets),
                    "starts"_a = array(batch.starts), "unsettled"_a = array(batch.unsettled),
                    "positions"_a = array(batch.positions), "tree_mask"_a = array(batch.tree_mask)),
                "groups"_a = groups);
}

}  // namespace

std::vector<CacheGroup> GroupsOf(nb::handle given) {
  std::vector<CacheGroup> groups;
  for (const nb::handle group : given) {
    groups.push_back({.keys = LayoutOf(FieldOf(group, "keys"), "keys").spec(),
                      .layers = Field<int>(group, "layers"),
                      .num_pages = Field<int64_t>(group, "num_pages"),
                      .ratio = Field<int64_t>(group, "ratio"),
                      .window = WindowOf(group),
                      .host_pages = Field<int64_t>(group, "host_pages"),
                      .keep_first = Field<int64_t>(group, "keep_first"),
                      .keep_recent = Field<int64_t>(group, "keep_recent"),
                      .keep_format = FormatOf(group, "keep_format").value_or(Format::kBf16),
                      .keep_pages = Field<int64_t>(group, "keep_pages"),
                      .keep_host_pages = Field<int64_t>(group, "keep_host_pages"),
                      .state = StateOf(FieldOf(group, "state")),
                      .recurrence = RecurrenceOf(group).value_or(Recurrence{})});
    if (const nb::object values = FieldOf(group, "values"); !values.is_none()) {
      groups.back().values = LayoutOf(values, "values").spec();
    }
  }
  return groups;
}

FieldDict FieldsOf(const CacheGroup& group) {
  nb::object values = nb::none();
  nb::object window = nb::none();
  if (group.values.has_value()) values = FieldsOf(*group.values);
  if (group.window.has_value()) {
    window = Fields("tokens"_a = group.window->tokens, "stride"_a = group.window->stride,
                    "tail_only"_a = group.window->tail_only,
                    "keep_first"_a = group.window->keep_first, "chunked"_a = group.window->chunked);
  }
  nb::list state;
  nb::object recurrence = nb::none();
  for (const auto& [dtype, shape] : group.state)
    state.append(Fields("shape"_a = shape, "dtype"_a = Name(dtype)));
  if (!group.state.empty()) {
    recurrence = Fields("snapshot_tokens"_a = group.recurrence.snapshot_tokens,
                        "in_place"_a = group.recurrence.in_place);
  }
  return Fields("keys"_a = FieldsOf(group.keys), "values"_a = values, "layers"_a = group.layers,
                "num_pages"_a = group.num_pages, "ratio"_a = group.ratio, "window"_a = window,
                "host_pages"_a = group.host_pages, "keep_first"_a = group.keep_first,
                "keep_recent"_a = group.keep_recent, "keep_format"_a = Name(group.keep_format),
                "keep_pages"_a = group.keep_pages, "keep_host_pages"_a = group.keep_host_pages,
                "state"_a = state, "recurrence"_a = recurrence);
}

std::optional<Format> FormatOf(nb::handle fields, const char* name) {
  const auto given = Field<std::optional<std::string>>(fields, name);
  if (!given.has_value()) return std::nullopt;
  const absl::StatusOr<Format> parsed = ParseFormat(*given);
  Check(Renamed(parsed.status(), "format", name));
  return *parsed;
}

void LogToPython(LogLevel level, std::string_view message) try {
  const nb::object logger =
      CallPython(nb::module_::import_("logging").attr("getLogger"), "kvcache");
  // Python's levels are 10, 20, 30 and 40.
  CallPython(logger.attr("log"), 10 * (static_cast<int>(level) + 1), "%s", message);
} catch (const nb::python_error& error) {
  // No exception leaves a log callback, so Ctrl-C is raised again after the call.
  if (error.matches(PyExc_KeyboardInterrupt)) PyErr_SetInterrupt();
}

void BindCache(nb::module_& module) {
  Define(
      module, "bytes_needed",
      +[](Object<"groups"> groups) { return Check(Cache::BytesNeeded(GroupsOf(*groups))); });
  Define(module, "exact_groups", ExactGroupsOf);
  Define(
      module, "state_page",
      +[](Object<"state"> state) { return FieldsOf(Check(StatePageOf(StateOf(*state)))); });
  nb::class_<OwnedCache> type(module, "Cache");
  BindChanges(type);
  BindQuestions(type);
  Define(type, "__init__", CreateCache);
  Define(type, "reserve", Reserve);
  Define(
      type, "commit_nodes",
      +[](OwnedCache& self, StepArg step, NodesArg nodes, Size<"width"> width) {
        Check(self.cache.CommitNodes(StepId{*step}, ItemsOf<int32_t>(nodes), *width));
      });
  Define(type, "batch", ExportBatch);
  Define(
      type, "padded_extent",
      +[](const OwnedCache& self, Size<"sequences"> sequences, Size<"tokens"> tokens,
          Arg<bool, "trees"> trees) {
        return ExtentOf(Check(self.cache.PaddedBatch(*sequences, *tokens, *trees)));
      });
  Define(type, "coding", ExportCoding);
  Define(
      type, "exact_slots", +[](const OwnedCache& self, GroupArg group, Object<"slots"> slots) {
        return Export(Check(self.cache.ExactSlotsOf(*group, Arrays().In("slots", *slots))),
                      nb::find(self));
      });
  type.def("attention_workspace", [](const OwnedCache& self) {
    return Export(Check(self.cache.AttentionWorkspace()), nb::find(self));
  });
  Define(
      type, "await_layer",
      +[](const OwnedCache& self, LayerArg layer, GroupArg group, StreamArg stream) {
        Check(self.cache.AwaitLayer({.layer = *layer, .group = *group}, StreamOf(stream)));
      });
  Define(
      type, "pages", +[](const OwnedCache& self, LayerArg layer, ValuesArg values, GroupArg group) {
        return Export(LayerOf(self, layer, values, group).pages, nb::find(self));
      });
  Define(
      type, "state",
      +[](const OwnedCache& self, LayerArg layer, GroupArg group, Arg<int, "tensor"> tensor) {
        return Export(Check(self.cache.StateAt({.layer = *layer, .group = *group}, *tensor)),
                      nb::find(self));
      });
  Define(
      type, "plane",
      +[](const OwnedCache& self, LayerArg layer, ValuesArg values, GroupArg group,
          Text<"plane"> plane) {
        const Cache::Layer found = LayerOf(self, layer, values, group);
        return Export(Check(found.layout->PlaneOf(found.pages, PlaneKindOf(*plane))),
                      nb::find(self));
      });
  Define(
      type, "memory", +[](const OwnedCache& self, Arg<bool, "host"> host) {
        return Export(self.cache.memory(*host ? Tier::kHost : Tier::kDevice), nb::find(self));
      });
  Define(
      type, "payload_bytes", +[](const OwnedCache& self, Arg<bool, "checkpoint"> checkpoint) {
        return self.cache.PayloadBytes(*checkpoint ? EntryKind::kCheckpoint : EntryKind::kBlock);
      });
  Define(
      type, "export_payloads",
      +[](OwnedCache& self, Object<"entries"> entries, Object<"out"> out, StreamArg stream) {
        Check(Renamed(
            self.cache.Export(EntriesOf(*entries), Arrays().Out("out", *out), StreamOf(stream)),
            "payloads", "out"));
      });
  Define(
      type, "import_payloads",
      +[](OwnedCache& self, Object<"entries"> entries, Object<"payloads"> payloads,
          StreamArg stream) {
        Check(self.cache.Import(EntriesOf(*entries), Arrays().In("payloads", *payloads),
                                StreamOf(stream)));
      });
  type.def("fingerprint", [](const OwnedCache& self) { return self.cache.Fingerprint(); });
  type.def(
      "faults", [](OwnedCache& self) -> FaultRecord& { return self.cache.faults(); },
      nb::rv_policy::reference_internal);
}

}  // namespace kvcache::python
