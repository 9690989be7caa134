#pragma once

// What the bindings of allocators, caches and their tiers share.

#include "call.h"

namespace kvcache::python {

// The caller's memory is declared first, so that it outlives the cache.
struct OwnedCache {
  Arrays memory;
  nb::object owner;
  Cache cache;
};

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

void BindCaches(nb::module_& module);
void BindModel(nb::module_& module);

}  // namespace kvcache::python
