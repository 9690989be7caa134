#pragma once

// What allocators, caches and their tiers are given.

#include "call.h"

namespace kvcache::python {

using SequenceArg = Arg<uint64_t, "sequence">;
using GroupArg = Arg<int, "group">;

// The `window` of a PoolSpec or a CacheGroup.
std::optional<Window> WindowOf(nb::handle group);
// Their `recurrence`.
std::optional<Recurrence> RecurrenceOf(nb::handle group);
AllocatorOptions OptionsOf(nb::handle options);

// {sequence: tokens}, or (sequence, tokens) pairs. Either may have drafts after the tokens.
std::vector<Growth> GrowthsOf(nb::handle batch);

// A view of what kvcache._prefix.fields_of gives, which must outlive it.
class PromptOf {
 public:
  explicit PromptOf(nb::handle fields);
  PromptOf(const PromptOf&) = delete;
  PromptOf& operator=(const PromptOf&) = delete;
  ~PromptOf() = default;

  operator const Prompt&() const { return prompt_; }
  const Prompt* operator->() const { return &prompt_; }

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

}  // namespace kvcache::python
