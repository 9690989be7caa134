#pragma once

#include "call.h"

namespace kvcache::python {

// The caller's memory is declared first, so that it outlives the cache.
struct OwnedCache {
  Arrays memory;
  nb::object owner;
  Cache cache;
};

// Of a tuple of kvcache.CacheGroup. It leaves out the codings.
std::vector<CacheGroup> GroupsOf(nb::handle given);
// For kvcache._group.group_from. It leaves out the codings.
FieldDict FieldsOf(const CacheGroup& group);
// A field that names a format, or is None.
std::optional<Format> FormatOf(nb::handle fields, const char* name);

// To the "kvcache" logger. Every call of a cache or a tier that logs holds the GIL.
void LogToPython(LogLevel level, std::string_view message);

inline Cache& CacheOf(nb::handle cache) {
  return Native<OwnedCache>("cache", cache, "a kvcache.Cache").cache;
}

}  // namespace kvcache::python
