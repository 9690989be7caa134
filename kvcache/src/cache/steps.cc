// The methods of Cache that open and end steps, and the order that they give the device's work.

#include "cache/state.h"

namespace kvcache {

absl::Status Cache::State::Enqueue(const StepPlan& plan, int32_t* staging, int64_t move_words,
                                   Stream stream, Loads loads) {
  // The batch tensors and recycled pages may still be in use on another stream.
  if (ended_on != stream) KVCACHE_RETURN_IF_ERROR(ended->MakeWait(stream));
  if (!open.empty() && open.back().stream != stream) {
    KVCACHE_RETURN_IF_ERROR(handover.Record(open.back().stream));
    KVCACHE_RETURN_IF_ERROR(handover.MakeWait(stream));
  }
  const bool by_layer = loads == Loads::kByLayer && mover->CanWaitByLayer(plan.loads);
  KVCACHE_RETURN_IF_ERROR(mover->MakeWait(std::max(plan.after, by_layer ? 0 : plan.loads), stream));
  KVCACHE_ASSIGN_OR_RETURN(const internal::Event* end,
                           batch.Begin(plan, map, staging + move_words, {stream, &faults}));
  open.push_back({plan.id, stream, by_layer ? plan.loads : 0, end, staging});
  return absl::OkStatus();
}

template <class Plan>
absl::StatusOr<Batch> Cache::State::BeginStep(std::span<const Growth> growths, Stream stream,
                                              Loads loads, const Plan& make_plan) try {
  const internal::TraceRange range("Reserve");
  KVCACHE_RETURN_IF_ERROR(broken);
  KVCACHE_ASSIGN_OR_RETURN(const int64_t tokens, batch.CountTokens(growths));
  KVCACHE_RETURN_IF_ERROR(internal::RefuseCapture(device, stream, "Reserve"));
  absl::StatusOr<Batch> tensors = batch.View(std::ssize(growths), tokens);
  if (!tensors.ok()) return tensors;
  const absl::StatusOr<const StepPlan*> planned = make_plan();
  if (!planned.ok()) {
    Log(LogLevel::kDebug, planned.status());
    return planned.status();
  }
  const StepPlan& plan = **planned;
  KVCACHE_RETURN_IF_ERROR(StartTransfers());
  // Only the plan tells how much staging it needs.
  const int64_t move_words = internal::BranchMover::WordsFor(plan);
  const absl::StatusOr<int32_t*> staging = batch.TakeStaging(plan, map, move_words);
  if (absl::IsUnavailable(staging.status())) {
    KVCACHE_RETURN_IF_ERROR(allocator.Cancel(plan.id));
    return staging.status();
  }
  KVCACHE_RETURN_IF_ERROR(CarryOut([&] {
    return staging.ok() ? Enqueue(plan, *staging, move_words, stream, loads) : staging.status();
  }));
  tensors->step = plan.id;
  batch.Describe(*tensors);
  return tensors;
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

template <class Call>
absl::Status Cache::State::EndStep(const char* name, StepId id, const Call& call,
                                   LastWork last_work) {
  const internal::TraceRange range(name);
  KVCACHE_RETURN_IF_ERROR(broken);
  const auto place = std::ranges::find(open, id, &OpenStep::id);
  if (place == open.end()) return call();  // The allocator refuses a step that is not open.
  const OpenStep step = *place;
  KVCACHE_RETURN_IF_ERROR(internal::RefuseCapture(device, step.stream, name));
  KVCACHE_RETURN_IF_ERROR(call());
  open.erase(place);
  return CarryOut([&] {
    KVCACHE_RETURN_IF_ERROR(mover->MakeWait(step.by_layer, step.stream));
    if (last_work.has_value()) KVCACHE_RETURN_IF_ERROR((*last_work)(step));
    if (ended_on != step.stream) KVCACHE_RETURN_IF_ERROR(ended->MakeWait(step.stream));
    ended_on = step.stream;
    ended = step.end;
    return batch.End(step.end, step.stream);
  });
}

absl::StatusOr<Batch> Cache::Reserve(std::span<const Growth> batch, Stream stream, Loads loads) {
  return state_->BeginStep(batch, stream, loads, [&] {
    return state_->allocator.Reserve(batch, state_->batch.max_length());
  });
}

absl::StatusOr<Batch> Cache::ReserveTrees(std::span<const Growth> batch,
                                          std::span<const int32_t> parents, Stream stream,
                                          Loads loads) {
  return state_->BeginStep(batch, stream, loads, [&] {
    return state_->allocator.ReserveTrees(batch, parents, state_->batch.max_length());
  });
}

absl::StatusOr<std::vector<PageNeed>> Cache::DryRun(std::span<const Growth> batch) {
  KVCACHE_RETURN_IF_ERROR(state_->broken);
  KVCACHE_RETURN_IF_ERROR(state_->batch.CountTokens(batch).status());
  return state_->allocator.DryRun(batch, state_->batch.max_length());
}

absl::Status Cache::AwaitLayer(Site site, Stream stream) const {
  KVCACHE_RETURN_IF_ERROR(LayerAt(site).status());
  if (state_->open.empty() || state_->open.back().by_layer == 0) return absl::OkStatus();
  KVCACHE_RETURN_IF_ERROR(internal::RefuseCapture(state_->device, stream, "AwaitLayer"));
  return state_->mover->MakeWaitForLayer(site, stream);
}

absl::Status Cache::CommitNodes(StepId step, std::span<const int32_t> nodes, int64_t width) {
  const RowMoves* moves = nullptr;
  const auto commit = [&]() -> absl::Status {
    KVCACHE_ASSIGN_OR_RETURN(moves, state_->allocator.CommitNodes(step, nodes, width));
    return absl::OkStatus();
  };
  const auto move_rows = [&](const State::OpenStep& open) {
    return state_->branches.Run(*moves, open.move_staging, open.stream);
  };
  return state_->EndStep("CommitNodes", step, commit, move_rows);
}

absl::Status Cache::Commit(StepId step, std::span<const int64_t> accepted) {
  return state_->EndStep("Commit", step, [&] { return state_->allocator.Commit(step, accepted); });
}

absl::Status Cache::Abort(StepId step) {
  return state_->EndStep("Abort", step, [&] { return state_->allocator.Abort(step); });
}

absl::Status Cache::Cancel(StepId step) {
  return state_->EndStep("Cancel", step, [&] { return state_->allocator.Cancel(step); });
}

absl::StatusOr<Batch> Cache::PaddedBatch(int64_t sequences, int64_t tokens, bool trees) const try {
  KVCACHE_ASSIGN_OR_RETURN(Batch padded, state_->batch.View(sequences, tokens));
  padded.has_trees = trees;
  return padded;
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

}  // namespace kvcache
