#include "readers/array.h"

#include <algorithm>

#include "arrays/safetensors.h"
#include "kvcache/codec/floats.h"
#include "kvcache/quant/status_macros.h"
#include "model/file_kind.h"

namespace kvcache::tools {
namespace {

absl::StatusOr<NamedTensor> ReadArray(File& file, const std::string& name) {
  KVCACHE_ASSIGN_OR_RETURN(const std::string start, file.Start());
  // First, since it starts with a length, which can look like any other kind's mark.
  if (input::IsSafetensors(start)) return ReadSafetensors(file, name);
  if (!IsNpy(start)) {
    const absl::Status other = input::RefuseOtherKinds(start, "a .npy or .safetensors file");
    return file.Error(other.ok() ? "not a .npy or .safetensors file" : other.message());
  }
  if (!name.empty())
    return file.Error("a .npy file has one array and no names; leave out --tensor");
  KVCACHE_ASSIGN_OR_RETURN(Tensor tensor, ReadNpy(file));
  return NamedTensor{"", std::move(tensor)};
}

}  // namespace

absl::StatusOr<NamedTensor> ReadSafetensors(File& file, const std::string& name) {
  KVCACHE_ASSIGN_OR_RETURN(const input::StoredArrays arrays, input::ReadSafetensorsHeader(file));
  const auto values = [](const auto& entry) {
    return entry.second.bytes() / entry.second.value_bytes();
  };
  const std::string chosen =
      name.empty() ? std::ranges::max_element(arrays, {}, values)->first : name;
  KVCACHE_ASSIGN_OR_RETURN(const input::StoredArray array, input::FindTensor(file, arrays, chosen));
  KVCACHE_ASSIGN_OR_RETURN(Tensor tensor, input::Load(file, array));
  return NamedTensor{chosen, std::move(tensor)};
}

absl::StatusOr<NamedTensor> ReadFloats(File& file, const std::string& name) {
  KVCACHE_ASSIGN_OR_RETURN(NamedTensor named, ReadArray(file, name));
  const TensorView& view = named.tensor.view();
  if (view.dtype != DType::kBf16 && view.dtype != DType::kFp16 && view.dtype != DType::kFp32) {
    return file.Error("got ", Describe(view), ", needs floats");
  }
  const int64_t elements = view.elements();
  if (view.rank == 0 || elements == 0) {
    return file.Error("got ", Describe(view), ", needs at least one row");
  }
  for (int64_t i = 0; i < elements; ++i) {
    if (!codec::IsFinite(input::FloatAt(view, i))) {
      return file.Error("the value at ", input::PlaceOf(view, i),
                        " is NaN, infinite or too large for float32");
    }
  }
  return named;
}

}  // namespace kvcache::tools
