#include "bindings.h"
#include "bookkeeping.h"

namespace kvcache::python {
namespace {

// One field of every item. A step has hundreds of items, so their fields cross as whole columns.
template <class Item, class Field>
nb::list ColumnOf(const std::vector<Item>& items, const Field& field) {
  nb::list column;
  for (const Item& item : items) column.append(std::invoke(field, item));
  return column;
}

FieldDict FieldsOfPlan(const StepPlan& plan) {
  using Sequence = StepPlan::Sequence;
  using Table = StepPlan::Table;
  const auto changed_pages = [](const Table& table) {
    return std::vector(table.pages + table.changed, table.pages + table.end);
  };
  const auto first_pages = [](const Table& table) {
    return std::vector(table.pages, std::find(table.pages, table.pages + table.first, -1));
  };
  nb::list groups;
  for (const StepPlan::Group& group : plan.groups) {
    const FieldDict tables = Fields("first"_a = ColumnOf(group.tables, &Table::first),
                                    "changed"_a = ColumnOf(group.tables, &Table::changed),
                                    "changed_pages"_a = ColumnOf(group.tables, changed_pages),
                                    "rows"_a = ColumnOf(group.tables, &Table::rows),
                                    "written_from"_a = ColumnOf(group.tables, &Table::written_from),
                                    "first_pages"_a = ColumnOf(group.tables, first_pages));
    groups.append(Fields("tables"_a = tables, "clears"_a = group.clears,
                         "copy_from"_a = group.copy_from, "copy_to"_a = group.copy_to,
                         "reads"_a = group.reads));
  }
  const auto handle = [](const Sequence& sequence) { return static_cast<uint64_t>(sequence.id); };
  const FieldDict sequences =
      Fields("sequence"_a = ColumnOf(plan.sequences, handle),
             "index"_a = ColumnOf(plan.sequences, &Sequence::index),
             "start"_a = ColumnOf(plan.sequences, &Sequence::start),
             "length"_a = ColumnOf(plan.sequences, &Sequence::length),
             "unsettled"_a = ColumnOf(plan.sequences, &Sequence::unsettled));
  return Fields("step"_a = static_cast<uint64_t>(plan.id), "sequences"_a = sequences,
                "groups"_a = groups, "after"_a = plan.after, "loads"_a = plan.loads,
                "tree_mask"_a = plan.tree_mask);
}

FieldDict FieldsOfTransfers(const Transfers& transfers) {
  const auto pair = [](const Transfers::Move& move) {
    return nb::make_tuple(move.device, move.far);
  };
  nb::list groups;
  for (const Transfers::Group& group : transfers.groups) {
    groups.append(Fields(
        "offloads"_a = ColumnOf(group.offloads, pair), "exports"_a = ColumnOf(group.exports, pair),
        "onloads"_a = ColumnOf(group.onloads, pair), "imports"_a = ColumnOf(group.imports, pair)));
  }
  return Fields("ticket"_a = transfers.ticket, "groups"_a = groups);
}

// `groups` is a tuple of kvcache.PoolSpec.
void CreateAllocator(PageAllocator* self, Object<"groups"> groups, Object<"options"> options) {
  std::vector<PoolSpec> pools;
  for (const nb::handle group : *groups) {
    pools.push_back({Field<int64_t>(group, "num_pages"), Field<int64_t>(group, "rows_per_page"),
                     Field<int64_t>(group, "ratio"), WindowOf(group),
                     Field<int64_t>(group, "host_pages"), RecurrenceOf(group)});
  }
  new (self) PageAllocator(Check(PageAllocator::Create(pools, OptionsOf(*options))));
}

}  // namespace

void BindPageAllocator(nb::module_& module) {
  nb::class_<PageAllocator> type(module, "PageAllocator");
  BindChanges(type);
  BindQuestions(type);
  Define(type, "__init__", CreateAllocator);
  Define(
      type, "reserve", +[](PageAllocator& self, Object<"batch"> batch, ParentsArg parents) {
        const std::vector<Growth> growths = GrowthsOf(*batch);
        return FieldsOfPlan(*Check(parents.value.is_none()
                                       ? self.Reserve(growths)
                                       : self.ReserveTrees(growths, ItemsOf<int32_t>(parents))));
      });
  Define(
      type, "commit_nodes",
      +[](PageAllocator& self, StepArg step, NodesArg nodes, Size<"width"> width) {
        const RowMoves& moves =
            *Check(self.CommitNodes(StepId{*step}, ItemsOf<int32_t>(nodes), *width));
        return Fields("offsets"_a = moves.offsets,
                      "from_slots"_a = ColumnOf(moves.groups, &RowMoves::Group::from),
                      "to_slots"_a = ColumnOf(moves.groups, &RowMoves::Group::to));
      });
  Define(
      type, "export_entries", +[](PageAllocator& self, Object<"entries"> entries) {
        Check(self.Export(EntriesOf(*entries)));
      });
  Define(
      type, "import_entries", +[](PageAllocator& self, Object<"entries"> entries) {
        Check(self.Import(EntriesOf(*entries)));
      });
  Define(
      type, "pages_in_entry",
      +[](const PageAllocator& self, GroupArg group) { return Check(self.PagesInEntry(*group)); });
  type.def("transfers",
           [](const PageAllocator& self) { return FieldsOfTransfers(self.transfers()); });
}

}  // namespace kvcache::python
