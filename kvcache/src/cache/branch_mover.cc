#include "cache/branch_mover.h"

#include "cuda/runtime.h"
#include "errors.h"
#include "rounding.h"
#include "tensor_checks.h"

namespace kvcache::internal {
namespace {

static_assert(kMaxBranchMoves == PageAllocator::kMaxTreeTokens);

absl::Status AddPlanes(const Region& region, int32_t group, std::vector<BranchPlane>& planes) {
  const PageLayout& layout = region.layout;
  KVCACHE_ASSIGN_OR_RETURN(const PageView view, layout.ViewOf(region.pages.Select(0, 0)));
  for (const Plane& plane : layout.planes()) {
    const PlanePlace place = view.planes[plane.kind];
    const auto bytes = static_cast<uint32_t>(layout.plane_rows()[plane.kind].bytes());
    const auto allows = [&](uint32_t unit) { return bytes % unit == 0 && place.AlignedTo(unit); };
    const uint32_t unit = allows(16) ? 16 : allows(4) ? 4 : 1;
    const int64_t heads = layout.spec().heads;
    planes.push_back({view.data, region.pages.strides[0], view.page_stride, place,
                      view.rows_per_page, static_cast<uint32_t>(heads), unit, bytes / unit,
                      region.pages.shape[0] * heads * (bytes / unit), group});
  }
  return absl::OkStatus();
}

void RunOnCpu(const BranchJob& job) {
  std::array<PlacedMove, kMaxBranchMoves> moves{};
  for (const BranchPlane& plane : std::span(job.planes, job.plane_count)) {
    for (int32_t branch = 0; branch < job.branches; ++branch) {
      const int32_t count = job.offsets[branch + 1] - job.offsets[branch];
      for (int32_t i = 0; i < count; ++i) moves[i] = PlaceMove(job, plane, job.offsets[branch] + i);
      for (int64_t item = 0; item < plane.items; ++item) MoveItem(plane, item, moves.data(), count);
    }
  }
}

}  // namespace

absl::StatusOr<BranchMover> BranchMover::Create(const MemoryMap& map,
                                                std::span<const PoolSpec> pools) {
  std::vector<BranchPlane> planes;
  for (int32_t group = 0; group < std::ssize(pools); ++group) {
    if (pools[group].recurrence.has_value()) continue;
    for (const Region& region : map.groups[group])
      KVCACHE_RETURN_IF_ERROR(AddPlanes(region, group, planes));
  }
  BranchMover made;
  made.device_ = map.memory.device;
  if (planes.empty()) return made;
  const TensorView bytes(planes.data(), DType::kUint8,
                         {std::ssize(planes) * int64_t{sizeof(BranchPlane)}});
  KVCACHE_ASSIGN_OR_RETURN(made.planes_, Tensor::CopyOf(bytes, made.device_));
  made.job_.planes = made.planes_.data<BranchPlane>();
  made.job_.plane_count = static_cast<int32_t>(planes.size());
  made.job_.most_items = std::ranges::max(planes, {}, &BranchPlane::items).items;
  return made;
}

int64_t BranchMover::WordsFor(const StepPlan& plan) {
  if (plan.tree_mask.empty()) return 0;
  int64_t moves = 0;
  for (const StepPlan::Sequence& sequence : plan.sequences)
    moves += std::min(sequence.unsettled, kMaxBranchMoves);
  return RoundUp(2 * moves * std::ssize(plan.groups) + std::ssize(plan.sequences) + 1, 4);
}

absl::Status BranchMover::Run(const RowMoves& moves, int32_t* staging, Stream stream) const {
  BranchJob job = job_;
  job.branches = static_cast<int32_t>(moves.offsets.size()) - 1;
  job.move_count = moves.offsets.back();
  if (job.branches == 0 || job.plane_count == 0) return absl::OkStatus();
  auto* next = reinterpret_cast<StagedMove*>(staging);
  job.moves = next;
  for (const RowMoves::Group& group : moves.groups) {
    for (size_t i = 0; i < group.from.size(); ++i)
      next[i] = {static_cast<int32_t>(group.from[i]), static_cast<int32_t>(group.to[i])};
    next += job.move_count;
  }
  job.offsets = reinterpret_cast<int32_t*>(next);
  std::ranges::copy(moves.offsets, reinterpret_cast<int32_t*>(next));
  if (device_.is_cuda()) return cuda::Run(device_, [&] { return LaunchBranchJob(job, {stream}); });
  RunOnCpu(job);
  return absl::OkStatus();
}

}  // namespace kvcache::internal
