#pragma once

// The methods that a PageAllocator and a Cache both have.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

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

inline nb::list ListOf(std::span<const PrefixKey> keys) {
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

}  // namespace kvcache::python
