// Prefix events, and their publisher.

#include <bit>

#include "c_api/allocators.h"

using namespace kvcache;
using namespace kvcache::c_api;

struct kvcache_event_publisher {
  EventPublisher publisher;
};

namespace {

// It points into the event.
kvcache_prefix_event ViewOf(const PrefixEvent& event) {
  return {
      sizeof(kvcache_prefix_event),
      event.number,
      event.stored ? 1 : 0,
      static_cast<int32_t>(event.tier),
      event.parent.has_value() ? 1 : 0,
      {static_cast<int32_t>(event.entry.kind), std::bit_cast<kvcache_prefix_key>(event.entry.key)},
      std::bit_cast<kvcache_prefix_key>(event.parent.value_or(PrefixKey{})),
      event.cleared ? 1 : 0,
      event.tokens.data(),
      event.tokens.size(),
      event.adapter.c_str()};
}

PrefixEvent EventFrom(const kvcache_prefix_event* event) {
  const kvcache_prefix_event given = Read("events", event);
  Check(internal::CheckRange("tier", given.tier, KVCACHE_TIER_DEVICE, KVCACHE_TIER_HOST));
  const auto tokens = ArrayOf("tokens", given.tokens, given.token_count);
  return {
      given.number,
      given.stored != 0,
      static_cast<Tier>(given.tier),
      From(&given.entry, 1)[0],
      given.has_parent != 0 ? std::optional(std::bit_cast<PrefixKey>(given.parent)) : std::nullopt,
      given.cleared != 0,
      {tokens.begin(), tokens.end()},
      TextOrEmpty(given.adapter)};
}

}  // namespace

kvcache_status kvcache_take_events(kvcache_page_allocator* allocator,
                                   const kvcache_prefix_event* const** events, size_t* count) {
  return Guard([&] {
    Point(events, count, std::span<const kvcache_prefix_event* const>());  // Or they would be lost.
    kvcache_page_allocator& self = Required("allocator", allocator);
    if (!self.undelivered)
      self.taken = Change(allocator, [](auto& own) { return own.TakeEvents(); });
    self.undelivered = true;
    self.events.resize(self.taken.size());
    std::ranges::transform(self.taken, self.events.begin(), ViewOf);
    Point(events, count, ListAddresses(self.events, self.listed_events));
    self.undelivered = false;
  });
}

kvcache_status kvcache_event_publisher_create(const kvcache_publisher_options* options,
                                              kvcache_event_publisher** publisher) {
  return Guard([&] {
    const kvcache_publisher_options given = ReadOrDefault("options", options);
    PublisherOptions chosen{.connect = given.connect != 0,
                            .topic = TextOrEmpty(given.topic),
                            .as_arrays = given.as_arrays != 0};
    if (given.endpoint != nullptr) chosen.endpoint = given.endpoint;
    if (given.data_parallel_rank != nullptr) chosen.data_parallel_rank = *given.data_parallel_rank;
    kvcache_event_publisher*& out = Required("publisher", publisher);
    out = new kvcache_event_publisher{Check(EventPublisher::Create(chosen))};
  });
}

void kvcache_event_publisher_destroy(kvcache_event_publisher* publisher) { delete publisher; }

kvcache_status kvcache_event_publisher_publish(kvcache_event_publisher* publisher,
                                               const kvcache_prefix_event* const* events,
                                               size_t count) {
  return Guard([&] {
    std::vector<PrefixEvent> copies;
    for (const kvcache_prefix_event* event : ArrayOf("events", events, count))
      copies.push_back(EventFrom(event));
    Check(Required("publisher", publisher).publisher.Publish(copies));
  });
}

const char* kvcache_event_publisher_endpoint(const kvcache_event_publisher* publisher) {
  return publisher != nullptr ? publisher->publisher.endpoint().c_str() : nullptr;
}
