#pragma once

// What allocators, caches and their tiers are given.

#include "call.h"

namespace kvcache::python {

using SequenceArg = Arg<uint64_t, "sequence">;
using StepArg = Arg<uint64_t, "step">;
using TokensArg = Arg<nb::bytes, "tokens">;
using ParentsArg = Arg<nb::bytes, "parents">;  // Or None.
using NodesArg = Arg<nb::bytes, "nodes">;
using GroupArg = Arg<int, "group">;

// The `window` of a PoolSpec or a CacheGroup.
std::optional<Window> WindowOf(nb::handle group);
// Their `recurrence`.
std::optional<Recurrence> RecurrenceOf(nb::handle group);
AllocatorOptions OptionsOf(nb::handle options);

// A field that is bytes.
std::string_view BytesIn(nb::handle fields, const char* name);

// A view of the bytes of an array of such items, which the package has checked.
template <class T, ArgName kName>
std::span<const T> ItemsOf(Arg<nb::bytes, kName> given) {
  const nb::bytes bytes = *given;
  return {static_cast<const T*>(bytes.data()), bytes.size() / sizeof(T)};
}

// {sequence: tokens}, or (sequence, tokens) pairs. Either may have drafts after the tokens. Or the
// bytes of int64 [sequences, 3].
std::vector<Growth> GrowthsOf(nb::handle batch);
// Of (position, digest) pairs.
std::vector<Media> MediaOf(nb::handle pairs);

// A view of what kvcache._prefix.fields_of gives, which must outlive it.
class PromptOf {
 public:
  explicit PromptOf(nb::handle fields);
  PromptOf(const PromptOf&) = delete;
  PromptOf& operator=(const PromptOf&) = delete;
  ~PromptOf() = default;

  operator const Prompt&() const { return prompt_; }

 private:
  std::vector<Media> media_;
  Prompt prompt_;
};

// Of a list of kvcache.Entry.
std::vector<Entry> EntriesOf(nb::handle entries, const char* name = "entries");
FieldDict FieldsOf(const Entry& entry);
const char* NameOf(Tier tier);
nb::bytes BytesOf(const PrefixKey& key);
// By name. A metric of each group is a list.
FieldDict ValuesOf(std::span<const Metric> metrics);
// `labels` is a list of (name, value).
std::string PrometheusOf(std::span<const Metric> metrics, nb::handle labels);

}  // namespace kvcache::python
