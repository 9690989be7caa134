// Steps and transfers, of allocators and caches.

#include "c_api/allocators.h"

using namespace kvcache;
using namespace kvcache::c_api;

namespace {

// A reordering of the C++ fields would otherwise change the C ABI unseen.
#define KVCACHE_SAME_PLACE(C, Cpp, field) static_assert(offsetof(C, field) == offsetof(Cpp, field))
KVCACHE_SAME_PLACE(kvcache_growth, Growth, tokens);
KVCACHE_SAME_PLACE(kvcache_growth, Growth, drafts);
KVCACHE_SAME_PLACE(kvcache_planned_sequence, StepPlan::Sequence, index);
KVCACHE_SAME_PLACE(kvcache_planned_sequence, StepPlan::Sequence, start);
KVCACHE_SAME_PLACE(kvcache_planned_sequence, StepPlan::Sequence, length);
KVCACHE_SAME_PLACE(kvcache_planned_sequence, StepPlan::Sequence, unsettled);
KVCACHE_SAME_PLACE(kvcache_planned_table, StepPlan::Table, first);
KVCACHE_SAME_PLACE(kvcache_planned_table, StepPlan::Table, end);
KVCACHE_SAME_PLACE(kvcache_planned_table, StepPlan::Table, changed);
KVCACHE_SAME_PLACE(kvcache_planned_table, StepPlan::Table, rows);
KVCACHE_SAME_PLACE(kvcache_planned_table, StepPlan::Table, written_from);
KVCACHE_SAME_PLACE(kvcache_page_need, PageNeed, shortfall);
KVCACHE_SAME_PLACE(kvcache_move, Transfers::Move, far);
#undef KVCACHE_SAME_PLACE

size_t GroupsOf(const PageAllocator& allocator) { return allocator.transfers().groups.size(); }

// Checks an output for each group, since no failure may follow the call that fills them.
template <class Struct>
std::span<Struct* const> OutputsFor(const PageAllocator& allocator, const char* name,
                                    Struct* const* given) {
  const auto outputs = ArrayOf(name, given, GroupsOf(allocator));
  for (Struct* out : outputs) Write(name, out, {});
  return outputs;
}

template <class Call>
kvcache_status Plan(kvcache_page_allocator* allocator, const char* instead,
                    kvcache_step_plan* const* plans, const Call& call) {
  return Guard([&] {
    PageAllocator& own = Own(allocator, instead);
    const auto outputs = OutputsFor(own, "plans", plans);
    const StepPlan& plan = *Check(call(own));
    for (size_t index = 0; index < outputs.size(); ++index) {
      const StepPlan::Group& group = plan.groups[index];
      Write("plans", outputs[index],
            {0, static_cast<uint64_t>(plan.id), plan.after, plan.loads, plan.sequences.size(),
             Alike<kvcache_planned_sequence>(plan.sequences.data()),
             Alike<kvcache_planned_table>(group.tables.data()), group.clears.size(),
             group.clears.data(), group.copy_to.size(), group.copy_from.data(),
             group.copy_to.data(), group.reads.empty() ? nullptr : group.reads.data(),
             plan.tree_mask.empty() ? nullptr : plan.tree_mask.data()});
    }
  });
}

}  // namespace

std::span<const Growth> c_api::From(const kvcache_growth* batch, size_t count) {
  return ArrayOf("batch", Alike<Growth>(batch), count);
}

kvcache_status kvcache_reserve(kvcache_page_allocator* allocator, const kvcache_growth* batch,
                               size_t count, kvcache_step_plan* const* plans) {
  return Plan(allocator, "kvcache_cache_reserve", plans,
              [&](PageAllocator& own) { return own.Reserve(From(batch, count)); });
}

kvcache_status kvcache_reserve_trees(kvcache_page_allocator* allocator, const kvcache_growth* batch,
                                     size_t count, const int32_t* parents, size_t parent_count,
                                     kvcache_step_plan* const* plans) {
  return Plan(allocator, "kvcache_cache_reserve_trees", plans, [&](PageAllocator& own) {
    return own.ReserveTrees(From(batch, count), ArrayOf("parents", parents, parent_count));
  });
}

kvcache_status kvcache_dry_run(kvcache_page_allocator* allocator, const kvcache_growth* batch,
                               size_t count, kvcache_page_need* needs, size_t group_count) {
  return Guard([&] {
    if (const size_t groups = GroupsOf(Inspect(allocator)); group_count != groups)
      throw Failure(internal::Invalid("group_count: got ", group_count, ", needs ", groups));
    const std::vector<PageNeed> found =
        Change(allocator, [&](auto& self) { return self.DryRun(From(batch, count)); });
    std::copy_n(Alike<kvcache_page_need>(found.data()), group_count, &Required("needs", needs));
  });
}

kvcache_status kvcache_commit_nodes(kvcache_page_allocator* allocator, uint64_t step,
                                    const int32_t* nodes, size_t count, size_t width,
                                    kvcache_row_moves* const* moves) {
  return Guard([&] {
    const auto accepted = RowsOf("nodes", nodes, count, width);
    const auto row = static_cast<int64_t>(width);
    if (Cache* cache = Required("allocator", allocator).cache; cache != nullptr && moves == nullptr)
      return Check(cache->CommitNodes(StepId{step}, accepted, row));
    PageAllocator& own = Own(allocator, "it with null moves");
    const auto outputs = OutputsFor(own, "moves", moves);
    const RowMoves& all = *Check(own.CommitNodes(StepId{step}, accepted, row));
    for (size_t index = 0; index < outputs.size(); ++index) {
      const auto& [from, to] = all.groups[index];
      Write("moves", outputs[index],
            {0, all.offsets.size() - 1, all.offsets.data(), from.size(), from.data(), to.data()});
    }
  });
}

kvcache_status kvcache_commit(kvcache_page_allocator* allocator, uint64_t step,
                              const int64_t* accepted, size_t count) {
  return Do(allocator, [&](auto& self) {
    return self.Commit(StepId{step}, ArrayOf("accepted", accepted, count));
  });
}

kvcache_status kvcache_abort(kvcache_page_allocator* allocator, uint64_t step) {
  return Do(allocator, [&](auto& self) { return self.Abort(StepId{step}); });
}

kvcache_status kvcache_cancel(kvcache_page_allocator* allocator, uint64_t step) {
  return Do(allocator, [&](auto& self) { return self.Cancel(StepId{step}); });
}

kvcache_status kvcache_next_chunk(const kvcache_page_allocator* allocator, uint64_t sequence,
                                  int64_t tokens, int64_t* chunk) {
  return Guard([&] {
    Required("chunk", chunk) = Check(Inspect(allocator).NextChunk(SequenceId{sequence}, tokens));
  });
}

kvcache_status kvcache_latest_transfers(const kvcache_page_allocator* allocator, int32_t group,
                                        kvcache_transfers* transfers) {
  return Guard([&] {
    Check(Inspect(allocator).FreePages(group));
    const Transfers& all = Inspect(allocator).transfers();
    const Transfers::Group& moves = all.groups[group];
    Write("transfers", transfers,
          {0, all.ticket, moves.offloads.size(), Alike<kvcache_move>(moves.offloads.data()),
           moves.exports.size(), Alike<kvcache_move>(moves.exports.data()), moves.onloads.size(),
           Alike<kvcache_move>(moves.onloads.data()), moves.imports.size(),
           Alike<kvcache_move>(moves.imports.data())});
  });
}

kvcache_status kvcache_export_entries(kvcache_page_allocator* allocator,
                                      const kvcache_entry* entries, size_t count) {
  return Guard(
      [&] { Check(Own(allocator, "kvcache_cache_export_payloads").Export(From(entries, count))); });
}

kvcache_status kvcache_import_entries(kvcache_page_allocator* allocator,
                                      const kvcache_entry* entries, size_t count) {
  return Guard(
      [&] { Check(Own(allocator, "kvcache_cache_import_payloads").Import(From(entries, count))); });
}

kvcache_status kvcache_pages_in_entry(const kvcache_page_allocator* allocator, int32_t group,
                                      int64_t* pages) {
  return Guard([&] { Required("pages", pages) = Check(Inspect(allocator).PagesInEntry(group)); });
}
