#include "bindings.h"
#include "bookkeeping.h"

namespace kvcache::python {
namespace {

using PoolTuple = std::tuple<int64_t, int64_t, int64_t, WindowTuple, int64_t>;

nb::tuple TupleOf(const StepPlan& plan) {
  nb::list sequences;
  for (const StepPlan::Sequence& sequence : plan.sequences) {
    sequences.append(nb::make_tuple(static_cast<uint64_t>(sequence.id), sequence.index,
                                    sequence.start, sequence.length, sequence.unsettled));
  }
  nb::list groups;
  for (const StepPlan::Group& group : plan.groups) {
    nb::list tables;
    for (const StepPlan::Table& table : group.tables) {
      tables.append(
          nb::make_tuple(table.first, table.changed,
                         std::vector(table.pages + table.changed, table.pages + table.end),
                         table.rows, table.written_from));
    }
    groups.append(nb::make_tuple(tables, group.clears, group.copy_from, group.copy_to));
  }
  return nb::make_tuple(static_cast<uint64_t>(plan.id), sequences, groups, plan.after, plan.loads);
}

nb::tuple TupleOf(const Transfers& transfers) {
  const auto pairs = [](const std::vector<Transfers::Move>& moves) {
    nb::list list;
    for (const Transfers::Move& move : moves) list.append(nb::make_tuple(move.device, move.far));
    return list;
  };
  nb::list groups;
  for (const Transfers::Group& group : transfers.groups) {
    groups.append(nb::make_tuple(pairs(group.offloads), pairs(group.exports), pairs(group.onloads),
                                 pairs(group.imports)));
  }
  return nb::make_tuple(transfers.ticket, groups);
}

}  // namespace

void BindPageAllocator(nb::module_& module) {
  nb::class_<PageAllocator> type(module, "PageAllocator");
  BindChanges(type);
  BindQuestions(type);
  type.def("__init__",
           [](PageAllocator* self, const std::vector<PoolTuple>& tuples,
              const OptionsTuple& options) {
             std::vector<PoolSpec> pools;
             pools.reserve(tuples.size());
             for (const auto& [num_pages, rows_per_page, ratio, window, host_pages] : tuples) {
               pools.push_back({num_pages, rows_per_page, ratio, WindowOf(window), host_pages});
             }
             new (self) PageAllocator(Check(PageAllocator::Create(pools, OptionsOf(options))));
           })
      .def("reserve",
           [](PageAllocator& self, nb::handle batch) {
             return TupleOf(*Check(self.Reserve(GrowthsOf(batch))));
           })
      .def("export_entries",
           [](PageAllocator& self, nb::handle entries) { Check(self.Export(EntriesOf(entries))); })
      .def("import_entries",
           [](PageAllocator& self, nb::handle entries) { Check(self.Import(EntriesOf(entries))); })
      .def("pages_in_entry",
           [](const PageAllocator& self, int group) { return Check(self.PagesInEntry(group)); })
      .def("transfers", [](const PageAllocator& self) { return TupleOf(self.transfers()); });
}

}  // namespace kvcache::python
