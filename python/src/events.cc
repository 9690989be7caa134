#include "allocator_arguments.h"
#include "bindings.h"
#include "threaded.h"

namespace kvcache::python {
namespace {

using Publisher = Threaded<EventPublisher>;

Tier TierNamed(std::string_view name) {
  for (const Tier tier : {Tier::kDevice, Tier::kHost}) {
    if (name == NameOf(tier)) return tier;
  }
  throw nb::value_error(
      ("tier: got \"" + std::string(name) + R"(", needs "device" or "host")").c_str());
}

// Of a kvcache.PrefixEvent.
PrefixEvent EventOf(nb::handle event) {
  PrefixEvent result{.number = Field<uint64_t>(event, "number"),
                     .stored = Field<bool>(event, "stored"),
                     .tier = TierNamed(Field<std::string_view>(event, "tier")),
                     .entry = EntriesOf(nb::make_tuple(FieldOf(event, "entry")), "entry")[0],
                     .cleared = Field<bool>(event, "cleared"),
                     .tokens = Field<std::vector<Token>>(event, "tokens"),
                     .adapter = std::string(BytesIn(event, "adapter"))};
  if (const nb::object parent = FieldOf(event, "parent"); !parent.is_none())
    result.parent = EntriesOf(nb::make_tuple(nb::make_tuple("block", parent)), "parent")[0].key;
  return result;
}

}  // namespace

void BindEvents(nb::module_& module) {
  nb::class_<Publisher> type = ThreadedClass<EventPublisher>(module, "Publisher");
  Define(
      type, "__init__", +[](Publisher* self, Object<"options"> given) {
        new (self) Publisher(Check(EventPublisher::Create(
            {Field<std::string>(*given, "endpoint"), Field<bool>(*given, "connect"),
             Field<std::string>(*given, "topic"),
             Field<std::optional<int64_t>>(*given, "data_parallel_rank"),
             Field<bool>(*given, "as_arrays")})));
      });
  Define(
      type, "publish", +[](Publisher& self, Object<"events"> given) {
        std::vector<PrefixEvent> events;
        for (const nb::handle event : *given) events.push_back(EventOf(event));
        Check(self.Open()->Publish(events));
      });
  type.def("endpoint", [](Publisher& self) { return self.Open()->endpoint(); });
}

}  // namespace kvcache::python
