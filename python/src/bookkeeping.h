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
  using StepArg = Arg<uint64_t, "step">;
  Define(
      type, "add_sequence", +[](Self& self, PromptArg prompt) {
        return Number(Changer(self).AddSequence(PromptOf(*prompt)));
      });
  Define(
      type, "pin",
      +[](Self& self, PromptArg prompt) { return Number(Changer(self).Pin(PromptOf(*prompt))); });
  Define(
      type, "append_tokens",
      +[](Self& self, SequenceArg id, Size<"position"> position, PromptArg prompt) {
        const PromptOf more(*prompt);
        Check(Changer(self).AppendTokens(Id{*id}, *position, more->tokens, more->media));
      });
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
          "parent"_a = event.parent.has_value() ? nb::object(BytesOf(*event.parent)) : nb::none()));
    }
    return events;
  });
}

template <class Self>
void BindQuestions(nb::class_<Self>& type) {
  using Id = SequenceId;
  Define(
      type, "lookup", +[](const Self& self, Object<"prompt"> prompt) {
        const Match match = Check(Inspector(self).Lookup(PromptOf(*prompt)));
        return Fields("tokens"_a = match.tokens, "host_tokens"_a = match.host_tokens,
                      "shared_tokens"_a = match.shared_tokens);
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
  type.def("metrics", [](const Self& self) { return ValuesOf(Inspector(self).Metrics()); });
  type.def("prometheus", [](const Self& self) { return ToPrometheus(Inspector(self).Metrics()); });
  type.def("audit", [](const Self& self) { Check(Inspector(self).Audit()); });
}

}  // namespace kvcache::python
