#include "cache/state_page.h"

#include "cache/exact_rows.h"
#include "errors.h"
#include "rounding.h"

namespace kvcache {
namespace {

using internal::Invalid;

constexpr int64_t kMaxStateTensors = 16;
// A cache line of the GPU. It is part of the format of a checkpoint's payload.
constexpr int64_t kStateAlignment = 128;

// Past the largest page, it stops counting.
int64_t AlignedBytesOf(const StateTensor& tensor) {
  constexpr int64_t kTooMany = PageLayout::kMaxPageBytes + 1;
  int64_t bytes = SizeOf(tensor.dtype);
  for (const int64_t size : tensor.shape)
    bytes = std::min(bytes * std::min(size, kTooMany), kTooMany);
  return internal::RoundUp(bytes, kStateAlignment);
}

}  // namespace

absl::StatusOr<LayoutSpec> StatePageOf(std::span<const StateTensor> state) try {
  if (state.empty() || std::ssize(state) > kMaxStateTensors) {
    return Invalid("state: got ", state.size(), " tensors, needs 1 to ", kMaxStateTensors);
  }
  int64_t bytes = 0;
  for (const StateTensor& tensor : state) {
    if (tensor.dtype > DType::kE8m0) return Invalid("state: got a dtype that is no DType");
    if (tensor.shape.size() >= kMaxRank ||
        std::ranges::any_of(tensor.shape, [](int64_t size) { return size < 1; })) {
      return Invalid("state: got a shape of ", internal::Text(std::span(tensor.shape)),
                     ", needs at most ", kMaxRank - 1, " sizes, each 1 or more");
    }
    bytes += AlignedBytesOf(tensor);
  }
  if (bytes > PageLayout::kMaxPageBytes) {
    return Invalid("state: got over 1 GiB in a layer, needs at most that");
  }
  return LayoutSpec{Format::kFp32, kStateAlignment / SizeOf(DType::kFp32), bytes / kStateAlignment,
                    1};
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

absl::Status internal::CompleteRecurrentGroup(CacheGroup& group) {
  KVCACHE_ASSIGN_OR_RETURN(const LayoutSpec page, StatePageOf(group.state));
  if ((group.keys != LayoutSpec{} && group.keys != page) || group.values.has_value() ||
      !group.key_coding.empty() || !group.value_coding.empty() || KeepsExactRows(group)) {
    return Invalid(
        "state: got one beside keys, values, a coding or exact rows; needs a group of its own");
  }
  group.keys = page;
  return absl::OkStatus();
}

TensorView internal::StateTensorIn(const TensorView& pages, std::span<const StateTensor> state,
                                   size_t index) {
  char* data = static_cast<char*>(pages.data);
  for (const StateTensor& before : state.first(index)) data += AlignedBytesOf(before);
  const auto& [dtype, shape] = state[index];
  std::array<int64_t, kMaxRank> sizes{pages.shape[0]};
  std::ranges::copy(shape, sizes.begin() + 1);
  TensorView view(data, dtype, std::span(sizes).first(shape.size() + 1), pages.device);
  view.strides[0] = pages.strides[0] / SizeOf(dtype);
  return view;
}

}  // namespace kvcache
