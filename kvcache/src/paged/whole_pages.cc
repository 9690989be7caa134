#include "paged/whole_pages.h"

#include <cstring>

#include "cuda/runtime.h"
#include "errors.h"
#include "kvcache/paged.h"
#include "paged/pages.h"
#include "rows/plan.h"

namespace kvcache {
namespace internal {
namespace {

constexpr int64_t kMaxCopiedLayers = 65535;

int64_t LayersOf(const TensorView& pages) { return pages.rank == 3 ? pages.shape[0] : 1; }

absl::StatusOr<ChosenPages> Choose(const PageLayout& layout, std::string_view name,
                                   const TensorView& pages, std::string_view ids_name,
                                   const TensorView& ids, Device device) {
  const int rank = pages.rank == 3 ? 3 : 2;
  KVCACHE_RETURN_IF_ERROR(CheckTensor(name, pages, pages.device.is_cuda() ? device : pages.device));
  KVCACHE_RETURN_IF_ERROR(CheckPageBytes(name, pages, layout.page_bytes(), rank));
  if (LayersOf(pages) > kMaxCopiedLayers || pages.shape[rank - 2] > kMaxRows) {
    return Invalid(name, ": got ", pages, ", needs at most ", kMaxCopiedLayers, " layers of ",
                   kMaxRows, " pages");
  }
  KVCACHE_RETURN_IF_ERROR(CheckReachable(name, pages, device));
  KVCACHE_ASSIGN_OR_RETURN(const Indices indices, IndicesOf(ids_name, ids, device));
  if (ids.rank != 1 || ids.shape[0] > kMaxRows) {
    return Invalid(ids_name, ": got ", ids, ", needs one axis");
  }
  const ChosenPages chosen{static_cast<char*>(pages.data), rank == 3 ? pages.strides[0] : 0,
                           pages.strides[rank - 2], static_cast<uint32_t>(pages.shape[rank - 2]),
                           indices};
  for (uint32_t i = 0; !device.is_cuda() && i < ids.shape[0]; ++i) {
    if (const Found found = chosen.Find(i); found.is_bad()) {
      return OutOfRange(ids_name, ": got ", found.index, " at index ", i, ", needs one under ",
                        chosen.num_pages);
    }
  }
  return chosen;
}

void CopyOnCpu(const PageCopy& copy) {
  for (uint32_t i = 0; i < copy.count; ++i) {
    const Found to = copy.to.Find(i);
    const Found from = copy.clear ? to : copy.from.Find(i);
    if (!to.is_row || !from.is_row) continue;
    for (uint32_t layer = 0; layer < copy.layers; ++layer) {
      if (copy.clear) {
        std::memset(copy.to.At(layer, to.index), 0, copy.page_bytes);
      } else {
        std::memmove(copy.to.At(layer, to.index), copy.from.At(layer, from.index), copy.page_bytes);
      }
    }
  }
}

absl::Status Run(PageCopy copy, const PageLayout& layout, const TensorView& to,
                 const TensorView& ids, const Launch& launch) {
  copy.count = static_cast<uint32_t>(ids.shape[0]);
  copy.layers = static_cast<uint32_t>(LayersOf(to));
  copy.page_bytes = static_cast<uint32_t>(layout.page_bytes());
  KVCACHE_ASSIGN_OR_RETURN(copy.faults, FaultSinkOf(launch, ids.device));
  if (copy.count == 0 || copy.layers == 0) return absl::OkStatus();
  if (ids.device.is_cuda()) {
    return cuda::Run(ids.device, [&] { return LaunchPageCopy(copy, QueueOf(launch)); });
  }
  CopyOnCpu(copy);
  return absl::OkStatus();
}

}  // namespace
}  // namespace internal

absl::Status CopyPages(const PageLayout& layout, const TensorView& to, const TensorView& to_ids,
                       const TensorView& from, const TensorView& from_ids,
                       const Launch& launch) try {
  internal::PageCopy copy;
  const Device device = to.device.is_cuda() ? to.device : from.device;
  copy.with_host = to.device != from.device;
  KVCACHE_ASSIGN_OR_RETURN(copy.to, internal::Choose(layout, "to", to, "to_ids", to_ids, device));
  KVCACHE_ASSIGN_OR_RETURN(copy.from,
                           internal::Choose(layout, "from", from, "from_ids", from_ids, device));
  if (internal::LayersOf(to) != internal::LayersOf(from)) {
    return internal::Invalid("from: got ", from, ", needs as many layers as ", to);
  }
  if (to_ids.shape[0] != from_ids.shape[0]) {
    return internal::Invalid("from_ids: got ", from_ids, ", needs as many as ", to_ids);
  }
  // `from` is left out: it may be `to`, since ids say which pages are read.
  KVCACHE_RETURN_IF_ERROR(internal::Operands()
                              .Pool("to", to)
                              .Input("to_ids", to_ids)
                              .Input("from_ids", from_ids)
                              .CheckDisjoint());
  return internal::Run(copy, layout, to, to_ids, launch);
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

absl::Status ClearPages(const PageLayout& layout, const TensorView& pages,
                        const TensorView& page_ids, const Launch& launch) try {
  internal::PageCopy copy;
  copy.clear = true;
  KVCACHE_ASSIGN_OR_RETURN(
      copy.to, internal::Choose(layout, "pages", pages, "page_ids", page_ids, pages.device));
  KVCACHE_RETURN_IF_ERROR(
      internal::Operands().Pool("pages", pages).Input("page_ids", page_ids).CheckDisjoint());
  return internal::Run(copy, layout, pages, page_ids, launch);
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

}  // namespace kvcache
