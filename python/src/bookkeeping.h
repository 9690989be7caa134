#pragma once

// The methods that a PageAllocator and a Cache both have.

#include "allocator_arguments.h"
#include "cache.h"

namespace kvcache::python {

inline PageAllocator& Changer(PageAllocator& self) { return self; }
inline Cache& Changer(OwnedCache& self) { return self.cache; }
inline const PageAllocator& Inspector(const PageAllocator& self) { return self; }
const PageAllocator& Inspector(PageAllocator&&) = delete;
inline const PageAllocator& Inspector(const OwnedCache& self) { return self.cache.allocator(); }

inline std::vector<Metric> MetricsOf(const PageAllocator& self) { return self.Metrics(); }
inline std::vector<Metric> MetricsOf(const OwnedCache& self) { return self.cache.Metrics(); }

inline FieldDict FieldsOf(const Match& match) {
  return Fields("tokens"_a = match.tokens, "host_tokens"_a = match.host_tokens,
                "shared_tokens"_a = match.shared_tokens, "pending_tokens"_a = match.pending_tokens);
}

inline uint64_t Number(absl::StatusOr<SequenceId> sequence) {
  return static_cast<uint64_t>(Check(std::move(sequence)));
}

inline std::vector<nb::bytes> ListOf(std::span<const PrefixKey> keys) {
  std::vector<nb::bytes> list;
  for (const PrefixKey& key : keys) list.push_back(BytesOf(key));
  return list;
}

template <class Self>
void BindChanges(nb::class_<Self>& type) {
  using Id = SequenceId;
  using PromptArg = Object<"prompt">;
  Define(
      type, "add_sequence", +[](Self& self, PromptArg prompt) {
        return Number(Changer(self).AddSequence(PromptOf(*prompt)));
      });
  Define(
      type, "pin",
      +[](Self& self, PromptArg prompt) { return Number(Changer(self).Pin(PromptOf(*prompt))); });
  Define(
      type, "append_tokens",
      +[](Self& self, SequenceArg id, Size<"position"> position, TokensArg tokens,
          Object<"media"> media) {
        Check(Changer(self).AppendTokens(Id{*id}, *position, ItemsOf<Token>(tokens),
                                         MediaOf(*media)));
      });
  Define(
      type, "append_batch",
      +[](Self& self, Arg<nb::bytes, "sequences"> ids, Arg<nb::bytes, "positions"> positions,
          TokensArg tokens) {
        Check(Changer(self).AppendBatch(ItemsOf<Id>(ids), ItemsOf<int64_t>(positions),
                                        ItemsOf<Token>(tokens)));
      });
  Define(
      type, "catch_up",
      +[](Self& self, SequenceArg id) { return FieldsOf(Check(Changer(self).CatchUp(Id{*id}))); });
  Define(
      type, "dry_run", +[](Self& self, Object<"batch"> batch) {
        std::vector<FieldDict> needs;
        for (const auto& [pages, shortfall] : Check(Changer(self).DryRun(GrowthsOf(*batch))))
          needs.push_back(Fields("pages"_a = pages, "shortfall"_a = shortfall));
        return needs;
      });
  Define(
      type, "drop_prefixes", +[](Self& self, Object<"owner"> given) {
        PrefixOwner owner;
        if (!FieldOf(*given, "salt").is_none()) owner.salt = BytesIn(*given, "salt");
        if (!FieldOf(*given, "adapter").is_none()) owner.adapter = BytesIn(*given, "adapter");
        Check(Changer(self).DropPrefixes(owner));
      });
  Define(
      type, "set_time",
      +[](Self& self, Arg<double, "seconds"> seconds) { Check(Changer(self).SetTime(*seconds)); });
  Define(
      type, "fork", +[](Self& self, SequenceArg id, Arg<std::optional<int64_t>, "length"> length) {
        return Number(Changer(self).Fork(Id{*id}, *length));
      });
  Define(
      type, "truncate", +[](Self& self, SequenceArg id, Size<"length"> length) {
        Check(Changer(self).Truncate(Id{*id}, *length));
      });
  Define(
      type, "release", +[](Self& self, SequenceArg id) { Check(Changer(self).Release(Id{*id})); });
  Define(
      type, "suspend", +[](Self& self, SequenceArg id) { Check(Changer(self).Suspend(Id{*id})); });
  Define(type, "resume", +[](Self& self, SequenceArg id) { Check(Changer(self).Resume(Id{*id})); });
  Define(
      type, "commit",
      +[](Self& self, StepArg step, Arg<std::vector<int64_t>, "accepted"> accepted) {
        Check(Changer(self).Commit(StepId{*step}, *accepted));
      });
  Define(
      type, "abort", +[](Self& self, StepArg step) { Check(Changer(self).Abort(StepId{*step})); });
  Define(
      type, "cancel",
      +[](Self& self, StepArg step) { Check(Changer(self).Cancel(StepId{*step})); });
  type.def("take_over",
           [](Self& self, Self& other) { Check(Changer(self).TakeOver(Changer(other))); });
  type.def("drop_cached", [](Self& self) { Changer(self).DropCached(); });
  type.def("invalidate", [](Self& self) { Changer(self).Invalidate(); });
  type.def("take_events", [](Self& self) {
    std::vector<FieldDict> events;
    for (const PrefixEvent& event : Check(Changer(self).TakeEvents())) {
      events.push_back(Fields(
          "number"_a = event.number, "stored"_a = event.stored, "tier"_a = NameOf(event.tier),
          "entry"_a = FieldsOf(event.entry),
          "parent"_a = event.parent.has_value() ? nb::object(BytesOf(*event.parent)) : nb::none(),
          "cleared"_a = event.cleared, "tokens"_a = event.tokens,
          "adapter"_a = nb::bytes(event.adapter.data(), event.adapter.size())));
    }
    return events;
  });
}

template <class Self>
void BindQuestions(nb::class_<Self>& type) {
  using Id = SequenceId;
  Define(
      type, "lookup", +[](const Self& self, Object<"prompt"> prompt) {
        return FieldsOf(Check(Inspector(self).Lookup(PromptOf(*prompt))));
      });
  Define(
      type, "keys_of", +[](const Self& self, Object<"prompt"> prompt) {
        return ListOf(Check(Inspector(self).KeysOf(PromptOf(*prompt))));
      });
  Define(
      type, "published_keys", +[](const Self& self, SequenceArg id) {
        return ListOf(Check(Inspector(self).PublishedKeys(Id{*id})));
      });
  Define(
      type, "find", +[](const Self& self, Object<"entry"> entry) -> std::optional<std::string> {
        const std::optional<Tier> tier =
            Inspector(self).Find(EntriesOf(nb::make_tuple(*entry), "entry")[0]);
        if (!tier.has_value()) return std::nullopt;
        return NameOf(*tier);
      });
  Define(
      type, "length",
      +[](const Self& self, SequenceArg id) { return Check(Inspector(self).Length(Id{*id})); });
  Define(
      type, "reserved_length", +[](const Self& self, SequenceArg id) {
        return Check(Inspector(self).ReservedLength(Id{*id}));
      });
  Define(
      type, "next_chunk", +[](const Self& self, SequenceArg id, Size<"tokens"> tokens) {
        return Check(Inspector(self).NextChunk(Id{*id}, *tokens));
      });
  Define(
      type, "page_table", +[](const Self& self, SequenceArg id, GroupArg group) {
        const std::span<const PageId> pages = Check(Inspector(self).PageTable(Id{*id}, *group));
        return std::vector<PageId>(pages.begin(), pages.end());
      });
  Define(
      type, "free_pages",
      +[](const Self& self, GroupArg group) { return Check(Inspector(self).FreePages(*group)); });
  type.def("block_tokens", [](const Self& self) { return Inspector(self).block_tokens(); });
  type.def("metrics", [](const Self& self) { return ValuesOf(MetricsOf(self)); });
  Define(
      type, "prometheus", +[](const Self& self, Object<"labels"> labels) {
        return PrometheusOf(MetricsOf(self), *labels);
      });
  type.def("sequences", [](const Self& self) {
    std::vector<FieldDict> live;
    for (const SequenceInfo& one : Check(Inspector(self).Sequences())) {
      live.push_back(Fields("sequence"_a = static_cast<uint64_t>(one.sequence),
                            "length"_a = one.length, "reserved_length"_a = one.reserved_length,
                            "pages"_a = one.pages, "seconds"_a = one.seconds,
                            "pinned"_a = one.pinned, "suspended"_a = one.suspended));
    }
    return live;
  });
  type.def("audit", [](const Self& self) { Check(Inspector(self).Audit()); });
}

}  // namespace kvcache::python
