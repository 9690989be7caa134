// The operations that go row by row.

#include <algorithm>
#include <cstring>

#include "errors.h"
#include "kvcache/paged.h"
#include "paged/duplicates.h"
#include "paged/move.h"
#include "paged/select.h"
#include "rows/plan.h"
#include "rows/run.h"

namespace kvcache {
namespace internal {
namespace {

using StoreJob = EncodeJob<SlotLocator>;

template <class Locator>
absl::Status RefuseBadSlots(Device device, const RowGrid& grid, const Locator& locator) {
  return RefuseBadIndices(device, grid, locator, [&](uint32_t token, Found found) {
    return ExplainBadIndex(locator.pages, token, found);
  });
}

absl::Status CheckDuplicates(const DuplicateSearch& search, Device device, const Launch& launch) {
  if (!launch.check_duplicates || search.grid.rows == 0) return absl::OkStatus();
  if (device.is_cuda()) {
    if (launch.faults == nullptr) {
      return Invalid("faults: got none, but check_duplicates needs a record");
    }
    return cuda::Run(device,
                     [&] { return LaunchDuplicateSearch(search, BeforeOwnKernel(launch)); });
  }
  std::vector<int64_t> slots;
  for (uint32_t token = 0; token < search.grid.tokens(); ++token) {
    if (const int64_t slot = search.SlotOf(token); slot >= 0) slots.push_back(slot);
  }
  std::ranges::sort(slots);
  const auto twin = std::ranges::adjacent_find(slots);
  if (twin == slots.end()) return absl::OkStatus();
  return Invalid("slots: got ", *twin, " more than once, needs each slot once");
}

bool IsAligned(const PageView& pages, Format format, int chunks) {
  for (int i = 0; i < kPlaneKinds; ++i) {
    const auto kind = static_cast<PlaneKind>(i);
    if (!pages.planes[kind].AlignedTo(AlignmentFor(kind, InfoOf(format).traits, chunks))) {
      return false;
    }
  }
  return true;
}

absl::Status PlanStore(const PageLayout& layout, const TensorView& pages, const TensorView& slots,
                       std::string_view name, const TensorView& rows, const Launch& launch,
                       const EncodeOptions& options, StoreJob& job) {
  const LayoutSpec& spec = layout.spec();
  KVCACHE_ASSIGN_OR_RETURN(job.target.pages, layout.ViewOf(pages));
  KVCACHE_ASSIGN_OR_RETURN(job.target.slots, IndicesOf("slots", slots, pages.device));
  KVCACHE_RETURN_IF_ERROR(PlanEncode({spec.format, spec.dim},
                                     RowShapeOf(slots.sizes(), layout, pages.device), name, rows,
                                     launch, options, job));
  job.planes_aligned = IsAligned(job.target.pages, spec.format, 2);
  KVCACHE_RETURN_IF_ERROR(RefuseBadSlots(pages.device, job.grid, job.target));
  return RefuseBadPositions(pages.device, job);
}

absl::Status RunStore(std::span<const StoreJob> jobs, Device device, const Launch& launch) {
  const StoreJob& first = jobs.front();
  KVCACHE_RETURN_IF_ERROR(CheckDuplicates(
      {first.grid, first.target.slots, first.target.pages.slots, first.coding.faults}, device,
      launch));
  return RunEncode(device, launch, jobs);
}

uint32_t WidestUnit(const PageView& pages, const MovedPlane& plane) {
  const uint64_t sizes = reinterpret_cast<uintptr_t>(pages.data) | pages.page_stride | plane.bytes;
  for (const uint32_t unit : {16U, 4U}) {
    if (sizes % unit == 0 && plane.inside.AlignedTo(unit) && plane.outside.AlignedTo(unit)) {
      return unit;
    }
  }
  return 1;
}

void MoveOnCpu(const MoveJob& job, Direction direction) {
  for (uint32_t row = 0; row < job.grid.rows; ++row) {
    const RowId id = job.grid.Split(row);
    const Found found = Find(job.locator, id);
    if (job.Skips(found, direction)) continue;
    for (const MovedPlane& plane : job.planes) {
      if (plane.bytes == 0) break;
      char* outside = plane.outside.At(id);
      if (!found.is_row) {
        std::memset(outside, 0, plane.bytes);
      } else if (direction == Direction::kOutOfPages) {
        std::memmove(outside, plane.Inside(job.locator.pages, found.index, id), plane.bytes);
      } else {
        std::memmove(plane.Inside(job.locator.pages, found.index, id), outside, plane.bytes);
      }
    }
  }
}

absl::Status Move(const PageLayout& layout, const TensorView& pages, const Selection& selection,
                  const Planes& planes, Direction direction, const Launch& launch,
                  const GatherOptions& options = {}) {
  const bool into = direction == Direction::kIntoPages;
  const Device device = pages.device;
  const TokenAxes tokens = TokenAxesOf(selection);
  const RowShape shape = RowShapeOf(tokens.span(), layout, device);
  MoveJob job{.skip_padding = options.skip_padding};
  KVCACHE_ASSIGN_OR_RETURN(job.locator, LocatorOf(layout, pages, selection));
  KVCACHE_ASSIGN_OR_RETURN(job.grid, GridOf(shape));
  KVCACHE_ASSIGN_OR_RETURN(job.faults, FaultSinkOf(launch, device));
  KVCACHE_ASSIGN_OR_RETURN(const auto outside, PlanesOf(planes, shape, layout.plane_rows(),
                                                        into ? Access::kRead : Access::kWrite));
  MovedPlane* moved = job.planes;
  for (const Plane& plane : layout.planes()) {
    *moved = {job.locator.pages.planes[plane.kind], outside[plane.kind],
              static_cast<uint32_t>(layout.plane_rows()[plane.kind].bytes())};
    moved->unit = WidestUnit(job.locator.pages, *moved);
    ++moved;
  }
  Operands operands;
  into ? operands.Pool("pages", pages) : operands.Input("pages", pages);
  AddOperands(planes, into ? Access::kRead : Access::kWrite, operands);
  AddOperands(selection, operands);
  KVCACHE_RETURN_IF_ERROR(operands.CheckDisjoint());
  KVCACHE_RETURN_IF_ERROR(RefuseBadSlots(device, job.grid, job.locator));
  if (into) {
    KVCACHE_RETURN_IF_ERROR(CheckDuplicates(
        {job.grid, job.locator.chosen, job.locator.pages.slots, job.faults}, device, launch));
  }
  if (job.grid.rows == 0) return absl::OkStatus();
  if (device.is_cuda()) {
    return cuda::Run(device,
                     [&] { return LaunchMove(job, direction, ChooseMove(job), QueueOf(launch)); });
  }
  MoveOnCpu(job, direction);
  return absl::OkStatus();
}

}  // namespace
}  // namespace internal

absl::Status Store(const PageLayout& layout, const TensorView& pages, const TensorView& slots,
                   const TensorView& rows, const Launch& launch, const EncodeOptions& options) try {
  internal::StoreJob job;
  KVCACHE_RETURN_IF_ERROR(
      internal::PlanStore(layout, pages, slots, "rows", rows, launch, options, job));
  internal::Operands operands;
  AddOperands(options, operands);
  KVCACHE_RETURN_IF_ERROR(
      operands.Pool("pages", pages).Input("slots", slots).Input("rows", rows).CheckDisjoint());
  return internal::RunStore({&job, 1}, pages.device, launch);
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

absl::Status StoreKv(const StorePart& keys, const StorePart& values, const TensorView& slots,
                     const Launch& launch) try {
  std::array<internal::StoreJob, 2> jobs;
  KVCACHE_RETURN_IF_ERROR(internal::PlanStore(keys.layout, keys.pages, slots, "keys", keys.rows,
                                              launch, keys.options, jobs[0]));
  KVCACHE_RETURN_IF_ERROR(internal::PlanStore(values.layout, values.pages, slots, "values",
                                              values.rows, launch, values.options, jobs[1]));
  if (jobs[0].target.pages.slots != jobs[1].target.pages.slots) {
    return internal::Invalid("values: got pages with ", jobs[1].target.pages.slots,
                             " slots, needs the keys' ", jobs[0].target.pages.slots);
  }
  internal::Operands operands;
  operands.Pool("key_pages", keys.pages).Pool("value_pages", values.pages).Input("slots", slots);
  operands.Input("keys", keys.rows).Input("values", values.rows);
  AddOperands(keys.options, operands);
  AddOperands(values.options, operands);
  KVCACHE_RETURN_IF_ERROR(operands.CheckDisjoint());
  jobs[1].reports_indices = false;
  // Beside a part that searches, a rotation has the CPU's bytes, though it gets its own launch.
  jobs[0].exact_hadamard = jobs[1].exact_hadamard =
      jobs[0].coding.format == jobs[1].coding.format &&
      keys.options.search != values.options.search;
  return internal::RunStore(jobs, keys.pages.device, launch);
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

absl::Status StoreQuantized(const PageLayout& layout, const TensorView& pages,
                            const TensorView& slots, const Planes& planes,
                            const Launch& launch) try {
  return internal::Move(layout, pages, slots, planes, internal::Direction::kIntoPages, launch);
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

absl::Status Gather(const PageLayout& layout, const TensorView& pages, const Selection& selection,
                    const Planes& out, const Launch& launch, const GatherOptions& options) try {
  return internal::Move(layout, pages, selection, out, internal::Direction::kOutOfPages, launch,
                        options);
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

absl::Status Dequantize(const PageLayout& layout, const TensorView& pages,
                        const Selection& selection, const TensorView& out, const Launch& launch,
                        const DecodeOptions& options) try {
  const internal::TokenAxes tokens = internal::TokenAxesOf(selection);
  internal::DecodeJob<internal::SelectionLocator> job;
  KVCACHE_ASSIGN_OR_RETURN(job.source, internal::LocatorOf(layout, pages, selection));
  KVCACHE_RETURN_IF_ERROR(PlanDecode({layout.spec().format, layout.spec().dim},
                                     internal::RowShapeOf(tokens.span(), layout, pages.device), out,
                                     launch, options, job));
  internal::Operands operands;
  AddOperands(selection, operands);
  AddOperands(options, operands);
  KVCACHE_RETURN_IF_ERROR(operands.Input("pages", pages).Output("out", out).CheckDisjoint());
  KVCACHE_RETURN_IF_ERROR(internal::RefuseBadSlots(pages.device, job.grid, job.source));
  return RunDecode(pages.device, launch, job);
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

}  // namespace kvcache
