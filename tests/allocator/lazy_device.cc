#include "allocator/lazy_device.h"

namespace kvcache::test {
namespace {

constexpr uint32_t kGarbage = 0xFFFFFFFF;

}  // namespace

LazyDevice::LazyDevice(std::vector<PoolSpec> pools, uint64_t seed)
    : pools_(std::move(pools)), random_(seed) {
  for (const PoolSpec& pool : pools_) {
    machine_.device.emplace_back(pool.num_pages, Page(pool.rows_per_page, kGarbage));
    machine_.host.emplace_back(pool.host_pages, Page(pool.rows_per_page, kGarbage));
  }
}

void LazyDevice::RefuseIfOpen(size_t group, PageId page) const {
  for (const auto& [id, step] : open_) {
    if (step->touched.contains({group, page}))
      FAIL("page " << page << " is reused under an open step");
  }
}

void LazyDevice::NoteSlots(Step& step, size_t group) const {
  const StepPlan::Group& planned = step.plan.groups[group];
  const bool in_place = pools_[group].recurrence.value_or(Recurrence{}).in_place;
  if (!in_place && !planned.copy_to.empty()) FAIL("a state is copied");
  for (size_t i = 0; i < step.members.size(); ++i) {
    const Pages& written = step.members[i].tables[group];
    if (in_place && !written.empty() && written[0] != planned.reads[i]) FAIL("it is not in place");
    for (const PageId page : written) {
      if (page == 0) FAIL("slot 0 is given out");
      if (page != planned.reads[i]) RefuseIfOpen(group, page);
      step.touched.insert({group, page});
    }
    step.touched.insert({group, planned.reads[i]});
  }
}

void LazyDevice::Enqueue(const StepPlan& plan, const std::vector<Past>& pasts) {
  auto step = std::make_shared<Step>(Step{plan, {}, {}, !pasts.empty()});
  for (size_t i = 0; i < plan.sequences.size(); ++i) {
    Member& member = step->members.emplace_back(
        Member{plan.sequences[i], pasts.empty() ? Past() : pasts[i], {}, {}});
    for (size_t group = 0; group < pools_.size(); ++group) {
      const StepPlan::Table& table = plan.groups[group].tables[i];
      member.written_from.push_back(table.written_from);
      if (pools_[group].recurrence.has_value()) {
        member.tables.emplace_back(table.pages, table.pages + table.end);
        continue;
      }
      Pages& mirror = mirrors_[{member.planned.id, group}];
      mirror.resize(kLongest, -2);
      std::copy(table.pages + table.changed, table.pages + table.end,
                mirror.begin() + table.changed);
      Pages& pages = member.tables.emplace_back(mirror.begin(), mirror.begin() + table.end);
      const int64_t page_rows = pools_[group].rows_per_page;
      for (int64_t entry = 0; entry < table.first; ++entry) {
        const bool kept = entry * page_rows < pools_[group].window.value_or(Window{}).keep_first;
        pages[entry] = kept ? table.pages[entry] : -1;
      }
      if (!std::equal(pages.begin(), pages.end(), table.pages)) FAIL("a plan left out a change");
      for (int64_t row = 0; row < table.end * page_rows; ++row) {
        if (IsNeeded(pools_[group], row, member.planned.start)) {
          step->touched.insert({group, pages[row / page_rows]});
        }
      }
    }
  }
  for (size_t group = 0; group < pools_.size(); ++group) {
    for (const PageId page : plan.groups[group].clears) RefuseIfOpen(group, page);
    for (const PageId page : plan.groups[group].copy_to) RefuseIfOpen(group, page);
    for (const PageId page : plan.groups[group].copy_from) step->touched.insert({group, page});
    if (pools_[group].recurrence.has_value()) NoteSlots(*step, group);
  }
  machine_.steps.push_back(open_[plan.id] = step);
  Advance(machine_, false);
}

void LazyDevice::Enqueue(const Transfers& transfers, const PageAllocator& allocator,
                         std::span<const Entry> entries) {
  if (transfers.ticket == 0) return;
  Copies copies{transfers, {entries.begin(), entries.end()}, {}, last_ended_};
  for (size_t group = 0; group < pools_.size(); ++group) {
    copies.entry_pages.push_back(Must(allocator.PagesInEntry(static_cast<int>(group))));
    for (const Transfers::Move& move : transfers.groups[group].onloads)
      RefuseIfOpen(group, move.device);
    for (const Transfers::Move& move : transfers.groups[group].imports)
      RefuseIfOpen(group, move.device);
  }
  machine_.copies.push_back(std::make_shared<Copies>(std::move(copies)));
  Advance(machine_, false);
}

void LazyDevice::Enqueue(StepId step, const RowMoves& moves) {
  open_.at(step)->moves = moves;
  if (std::ranges::count(machine_.steps, open_.at(step)) == 0) MoveRows(machine_, moves);
}

void LazyDevice::MoveRows(Machine& machine, const RowMoves& moves) const {
  for (size_t group = 0; group < moves.groups.size(); ++group) {
    const auto row = [&, rows = pools_[group].rows_per_page](int64_t slot) -> uint32_t& {
      return machine.device[group].at(slot / rows)[slot % rows];
    };
    const auto& [from, to] = moves.groups[group];
    for (size_t i = 0; i < from.size(); ++i) row(to[i]) = row(from[i]);
  }
}

void LazyDevice::Ended(StepId step, bool aborted) {
  open_.at(step)->aborted = aborted;
  open_.erase(step);
  last_ended_ = std::max(last_ended_, step);
  if (aborted && random_() % 2 == 0) {
    std::erase_if(machine_.steps, [&](const auto& queued) { return queued->plan.id == step; });
  }
  Advance(machine_, false);
}

void LazyDevice::Advance(Machine& machine, bool to_the_end) {
  if (!to_the_end) finished_.reset();
  while (to_the_end || random_() % 3 == 0 || machine.steps.size() + machine.copies.size() > 12) {
    const Step* step = machine.steps.empty() ? nullptr : machine.steps.front().get();
    const Copies* copies = machine.copies.empty() ? nullptr : machine.copies.front().get();
    if (step == nullptr && copies == nullptr) return;
    const bool step_ready =
        step != nullptr && (copies == nullptr || copies->transfers.ticket >
                                                     std::max(step->plan.after, step->plan.loads));
    const bool copies_ready =
        copies != nullptr && (step == nullptr || step->plan.id > copies->after);
    if (!step_ready && !copies_ready) FAIL("the two streams wait for each other");
    if (step_ready && (!copies_ready || random_() % 2 == 0)) {
      Run(machine, *step);
      machine.steps.pop_front();
    } else {
      Run(machine, *copies);
      machine.copies.pop_front();
    }
  }
}

void LazyDevice::Read(const Machine& machine, size_t group, const Pages& table, const Past& past,
                      int64_t length) const {
  const PoolSpec& pool = pools_[group];
  for (int64_t row = 0; row < length / pool.ratio; ++row) {
    if (!IsNeeded(pool, row, length)) continue;
    const PageId page = table.at(row / pool.rows_per_page);
    if (page < 0 ||
        machine.device[group][page][row % pool.rows_per_page] != ValueOf(past, pool, row)) {
      FAIL("row " << row << " of group " << group << " is wrong at length " << length
                  << ", on page " << page);
    }
  }
}

// Each new state is made from the one that was read, so a wrong one stays wrong.
void LazyDevice::UpdateStates(Machine& machine, const Step& step, size_t group) const {
  std::vector<Page>& slots = machine.device[group];
  for (size_t i = 0; i < step.members.size(); ++i) {
    const Member& member = step.members[i];
    const PageId read = step.plan.groups[group].reads[i];
    const uint32_t error =
        (read < 0 ? 0 : slots[read][0]) - StateOf(member.past, member.planned.start);
    if (error != 0 && !step.aborted) FAIL("the state is wrong at length " << member.planned.start);
    int64_t length = member.written_from[group];
    for (const PageId page : member.tables[group])
      slots[page][0] = StateOf(member.past, ++length) + error;
    if (length != member.planned.length) FAIL("a step leaves no state at its end");
  }
}

void LazyDevice::Run(Machine& machine, const Step& step) const {
  for (size_t group = 0; group < pools_.size(); ++group) {
    const PoolSpec& pool = pools_[group];
    const StepPlan::Group& planned = step.plan.groups[group];
    std::vector<Page>& pages = machine.device[group];
    for (const PageId page : planned.clears) pages[page].assign(pool.rows_per_page, 0);
    for (size_t i = 0; i < planned.copy_to.size(); ++i)
      pages[planned.copy_to[i]] = pages[planned.copy_from[i]];
    if (!step.runs_kernels) continue;
    if (pool.recurrence.has_value()) {
      UpdateStates(machine, step, group);
      continue;
    }
    for (const Member& member : step.members) {
      // As the compressor does, it works out a tail from `unsettled` alone.
      int64_t from = member.planned.start;
      if (pool.window.has_value() && pool.window->tail_only) {
        from =
            std::max(from, FirstRowNeeded(pool, member.planned.length - member.planned.unsettled));
      }
      if (from != member.written_from[group]) FAIL("a plan has the wrong first position to write");
      for (int64_t row = member.planned.start / pool.ratio;
           row < member.planned.length / pool.ratio; ++row) {
        if (row < from / pool.ratio && row >= pool.window.value_or(Window{}).keep_first) continue;
        pages.at(member.tables[group][row / pool.rows_per_page])[row % pool.rows_per_page] =
            ValueOf(member.past, pool, row);
      }
    }
    if (step.aborted) continue;  // It may follow one that never ran.
    for (const Member& member : step.members)
      Read(machine, group, member.tables[group], member.past, member.planned.start);
  }
  MoveRows(machine, step.moves);
}

void LazyDevice::Run(Machine& machine, const Copies& copies) {
  for (size_t group = 0; group < pools_.size(); ++group) {
    const Transfers::Group& moves = copies.transfers.groups[group];
    std::vector<Page>& device = machine.device[group];
    const auto place = [&](const Transfers::Move& move) {
      const int64_t pages = copies.entry_pages[group];
      return std::tuple{NameOf(copies.entries[move.far / pages]), group, move.far % pages};
    };
    // A kernel makes a list's copies in no set order.
    for (size_t i = moves.offloads.size(); i-- > 0;) {
      machine.host[group][moves.offloads[i].far] = device[moves.offloads[i].device];
    }
    for (const Transfers::Move& move : moves.exports) store_[place(move)] = device[move.device];
    for (const Transfers::Move& move : moves.onloads)
      device[move.device] = machine.host[group][move.far];
    for (const Transfers::Move& move : moves.imports) device[move.device] = store_.at(place(move));
  }
}

void LazyDevice::CheckRows(const PageAllocator& allocator, SequenceId sequence, const Past& past) {
  if (!finished_.has_value()) Advance(finished_.emplace(machine_), true);
  for (int group = 0; finished_.has_value() && group < std::ssize(pools_); ++group) {
    const Pages table = TableOf(allocator, sequence, group);
    const int64_t length = Must(allocator.Length(sequence));
    if (!pools_[group].recurrence.has_value()) {
      Read(*finished_, group, table, past, length);
    } else if (length > 0 && length == Must(allocator.ReservedLength(sequence)) &&
               finished_->device[group][table.back()][0] != StateOf(past, length)) {
      FAIL("the state is wrong at rest, at length " << length);
    }
  }
}

}  // namespace kvcache::test
