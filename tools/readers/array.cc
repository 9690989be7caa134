#include "readers/array.h"

#include "kvcache/codec/floats.h"
#include "kvcache/quant/status_macros.h"
#include "model/file_kind.h"

namespace kvcache::tools {
namespace {

bool IsFiniteAt(const Tensor& tensor, int64_t i) {
  if (tensor.view().dtype == DType::kFp32) return codec::IsFinite(tensor.data<float>()[i]);
  const uint16_t half = tensor.data<uint16_t>()[i];
  return codec::IsFinite(tensor.view().dtype == DType::kBf16 ? codec::FromBf16(half)
                                                             : codec::FromFp16(half));
}

// Such as "[3, 17]".
std::string PlaceOf(const TensorView& array, int64_t i) {
  std::string place;
  for (int axis = 0; axis < array.rank; ++axis) {
    absl::StrAppend(&place, axis == 0 ? "[" : ", ", i / array.strides[axis] % array.shape[axis]);
  }
  return place + "]";
}

absl::StatusOr<NamedTensor> ReadArray(File& file, const std::string& name) {
  KVCACHE_ASSIGN_OR_RETURN(const std::string start, file.Start());
  // First, since it starts with a length, which can look like any other kind's mark.
  if (IsSafetensors(start)) return ReadSafetensors(file, name);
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
    if (!IsFiniteAt(named.tensor, i)) {
      return file.Error("the value at ", PlaceOf(view, i),
                        " is NaN, infinite or too large for float32");
    }
  }
  return named;
}

}  // namespace kvcache::tools
