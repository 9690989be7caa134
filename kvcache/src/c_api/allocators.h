#pragma once

// How the functions that take a kvcache_page_allocator reach an allocator or a cache.

#include "c_api/caches.h"

namespace kvcache::c_api {

// The C structs that are elements of arrays have the fields of these, in order.
template <class To, class From>
const To* Alike(const From* first) {
  static_assert(sizeof(To) == sizeof(From) && alignof(To) == alignof(From));
  return reinterpret_cast<const To*>(first);
}

// For calls that leave the caller work to do, which a cache does itself in the call `instead`.
inline PageAllocator& Own(kvcache_page_allocator* allocator, const char* instead) {
  std::optional<PageAllocator>& own = Required("allocator", allocator).own;
  if (!own.has_value())
    throw Failure(internal::Invalid("allocator: got a cache's; call ", instead));
  return *own;
}

template <class Call>
auto Change(kvcache_page_allocator* handle, const Call& call) {
  kvcache_page_allocator& allocator = Required("allocator", handle);
  return Check(allocator.own.has_value() ? call(*allocator.own) : call(*allocator.cache));
}

inline const PageAllocator& Inspect(const kvcache_page_allocator* handle) {
  const kvcache_page_allocator& allocator = Required("allocator", handle);
  return allocator.own.has_value() ? *allocator.own : allocator.cache->allocator();
}

template <class Call>
kvcache_status Do(kvcache_page_allocator* allocator, const Call& call) {
  return Guard([&] { Change(allocator, call); });
}

template <class C, class T>
void Point(const C** first, size_t* count, std::span<const T> items) {
  Required("count", count) = items.size();
  Required("the output", first) = Alike<C>(items.data());
}

// Of [count, width].
inline std::span<const int32_t> RowsOf(const char* name, const int32_t* first, size_t count,
                                       size_t width) {
  const size_t larger = std::max(count, width);
  return ArrayOf(name, first, larger > INT32_MAX ? larger : count * width);
}

// Lists structs by their addresses, since their size may grow.
template <class Struct>
std::span<const Struct* const> ListAddresses(const std::vector<Struct>& items,
                                             std::vector<const Struct*>& addresses) {
  addresses.clear();
  for (const Struct& item : items) addresses.push_back(&item);
  return addresses;
}

}  // namespace kvcache::c_api
