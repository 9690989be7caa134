#pragma once

#include <memory>
#include <set>

#include "allocator/program.h"

namespace kvcache::test {

// Pages with real contents, and two streams that put work off for as long as the allocator's
// contract lets them. It knows page tables only from what the plans say has changed.
class LazyDevice {
 public:
  LazyDevice(std::vector<PoolSpec> pools, uint64_t seed);

  void Enqueue(const StepPlan& plan, const std::vector<Past>& pasts);
  void Enqueue(const Transfers& transfers, const PageAllocator& allocator,
               std::span<const Entry> entries);
  // As the last of an open step's work.
  void Enqueue(StepId step, const RowMoves& moves);
  // An aborted step may never run.
  void Ended(StepId step, bool aborted);

  // As they would be once both streams were done.
  void CheckRows(const PageAllocator& allocator, SequenceId sequence, const Past& past);

 private:
  using Page = std::vector<uint32_t>;

  struct Member {
    StepPlan::Sequence planned;
    Past past;
    std::vector<Pages> tables;
    std::vector<int64_t> written_from;
  };
  struct Step {
    StepPlan plan;  // Its tables' pointers are stale.
    std::vector<Member> members;
    std::set<std::pair<size_t, PageId>> touched;
    bool runs_kernels = true;
    bool aborted = false;
    RowMoves moves{};
  };
  struct Copies {
    Transfers transfers;
    std::vector<Entry> entries;
    std::vector<int64_t> entry_pages;
    StepId after;
  };
  struct Machine {
    std::vector<std::vector<Page>> device;
    std::vector<std::vector<Page>> host;
    std::deque<std::shared_ptr<const Step>> steps;
    std::deque<std::shared_ptr<const Copies>> copies;
  };

  void Advance(Machine& machine, bool to_the_end);
  void Run(Machine& machine, const Step& step) const;
  void Run(Machine& machine, const Copies& copies);
  void Read(const Machine& machine, size_t group, const Pages& table, const Past& past,
            int64_t length) const;
  void MoveRows(Machine& machine, const RowMoves& moves) const;
  void UpdateStates(Machine& machine, const Step& step, size_t group) const;
  void NoteSlots(Step& step, size_t group) const;
  void RefuseIfOpen(size_t group, PageId page) const;

  std::vector<PoolSpec> pools_;
  std::mt19937_64 random_;
  Machine machine_;
  std::optional<Machine> finished_;
  std::map<std::pair<SequenceId, size_t>, Pages> mirrors_;
  std::map<StepId, std::shared_ptr<Step>> open_;
  StepId last_ended_{};
  std::map<std::tuple<EntryName, size_t, int64_t>, Page> store_;
};

}  // namespace kvcache::test
