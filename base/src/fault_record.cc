#include "kvcache/quant/fault_record.h"

#include <vector>

#include "absl/strings/str_join.h"
#include "errors.h"

namespace kvcache {
namespace {

constexpr int64_t kCounters = sizeof(FaultCounts) / sizeof(int64_t);

}  // namespace

absl::StatusOr<FaultRecord> FaultRecord::Create(Device device) try {
  KVCACHE_ASSIGN_OR_RETURN(Tensor counts, Tensor::Zeros(DType::kInt64, {kCounters}, device));
  return FaultRecord(std::move(counts));
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

absl::StatusOr<FaultCounts> FaultRecord::Read(Stream stream) const {
  FaultCounts counts;
  KVCACHE_RETURN_IF_ERROR(Copy(TensorView(&counts, DType::kInt64, {kCounters}), counts_, stream));
  KVCACHE_RETURN_IF_ERROR(Synchronize(device(), stream));
  return counts;
}

absl::Status FaultRecord::Check(Stream stream) const try {
  KVCACHE_ASSIGN_OR_RETURN(const FaultCounts counts, Read(stream));
  if (!counts.any()) return absl::OkStatus();
  std::vector<std::string> found;
  const auto add = [&found](int64_t count, const std::string& what) {
    if (count != 0) found.push_back(absl::StrCat(what, ": ", count));
  };
  add(counts.bad_indices,
      absl::StrCat("indices past the end (one was ", counts.last_bad_index, ")"));
  add(counts.non_finite_values, "values zeroed for sharing a scale with a NaN or an infinity");
  add(counts.bad_scales, "rows or channels zeroed for a scale outside [1e-30, 1e30]");
  add(counts.duplicate_slots, "duplicate slots");
  return absl::DataLossError(absl::StrJoin(found, "; "));
} catch (const std::bad_alloc&) {
  return internal::NoHostMemory();
}

absl::Status FaultRecord::Reset(Stream stream) { return FillZeros(counts_, stream); }

}  // namespace kvcache
