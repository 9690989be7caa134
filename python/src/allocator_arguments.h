#pragma once

// What allocators, caches and their tiers are given.

#include <tuple>

#include "call.h"

namespace kvcache::python {

using WindowTuple = std::optional<std::tuple<int64_t, int64_t, bool>>;
using OptionsTuple = std::tuple<std::string, int64_t, int64_t>;

std::optional<Window> WindowOf(const WindowTuple& window);
AllocatorOptions OptionsOf(const OptionsTuple& options);

// {sequence: tokens}, or (sequence, tokens) pairs. Either may have drafts after the tokens.
std::vector<Growth> GrowthsOf(nb::handle batch);

// A view of what kvcache._prefix.pack gives, which must outlive it.
class PromptOf {
 public:
  explicit PromptOf(const nb::tuple& packed);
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
std::vector<Entry> EntriesOf(nb::handle entries);
nb::bytes BytesOf(const PrefixKey& key);

}  // namespace kvcache::python
