#include "arrays/stored_array.h"

#include <algorithm>
#include <cstring>

#include "kvcache/codec/floats.h"
#include "kvcache/quant/status_macros.h"

namespace kvcache::input {
namespace {

constexpr int64_t kMaxSize = int64_t{1} << 50;

// Steps through a Fortran-order array in C order.
class FortranWalk {
 public:
  explicit FortranWalk(const std::vector<int64_t>& shape)
      : shape_(shape), strides_(shape.size(), 1), place_(shape.size()) {
    for (size_t axis = 1; axis < shape.size(); ++axis) {
      strides_[axis] = strides_[axis - 1] * shape[axis - 1];
    }
  }

  int64_t Next() {
    const int64_t current = index_;
    for (size_t axis = shape_.size(); axis-- > 0;) {
      index_ += strides_[axis];
      if (++place_[axis] < shape_[axis]) break;
      index_ -= strides_[axis] * shape_[axis];
      place_[axis] = 0;
    }
    return current;
  }

 private:
  std::vector<int64_t> shape_;
  std::vector<int64_t> strides_;
  std::vector<int64_t> place_;
  int64_t index_ = 0;
};

}  // namespace

int64_t StoredArray::bytes() const {
  int64_t product = value_bytes();
  for (const int64_t size : shape) {
    if (__builtin_mul_overflow(product, size, &product) || product > kMaxArrayBytes) {
      product = kMaxArrayBytes + 1;
    }
  }
  return product;
}

absl::StatusOr<std::vector<int64_t>> SizesOf(const Json& object, const char* name) {
  const Json* list = Find(object, name);
  if (list == nullptr || !list->IsArray()) {
    return absl::InvalidArgumentError(absl::StrCat("its ", name, " is not a list"));
  }
  std::vector<int64_t> sizes;
  for (const Json& size : list->GetArray()) {
    KVCACHE_ASSIGN_OR_RETURN(sizes.emplace_back(), WholeNumber(name, size, 0, kMaxSize));
  }
  return sizes;
}

absl::StatusOr<Tensor> Load(File& file, const StoredArray& array) {
  const int64_t bytes = array.bytes();
  if (bytes > kMaxArrayBytes) {
    return file.Error("the array is over the limit of 4 GiB; save a slice of it");
  }
  KVCACHE_RETURN_IF_ERROR(file.Require(array.offset, bytes, "data"));
  absl::StatusOr<Tensor> made = Tensor::Empty(array.dtype, array.shape);
  if (!made.ok()) return file.Named(made.status());
  Tensor tensor = *std::move(made);
  if (bytes == 0) return tensor;
  if (!array.is_float64 && !array.big_endian && !array.fortran_order) {
    KVCACHE_RETURN_IF_ERROR(file.Read(array.offset, bytes, "data", tensor.data<char>()));
    return tensor;
  }

  KVCACHE_ASSIGN_OR_RETURN(std::string stored, file.Read(array.offset, bytes, "data"));
  const int64_t size = array.value_bytes();
  FortranWalk walk(array.shape);
  for (int64_t i = 0; i < bytes / size; ++i) {
    char* value = &stored[(array.fortran_order ? walk.Next() : i) * size];
    if (array.big_endian) std::reverse(value, value + size);
    if (array.is_float64) {
      tensor.data<float>()[i] = static_cast<float>(codec::Load<double>(value));
    } else {
      std::memcpy(tensor.data<char>() + i * size, value, size);
    }
  }
  return tensor;
}

float FloatAt(const TensorView& array, int64_t i) {
  if (array.dtype == DType::kFp32) return static_cast<const float*>(array.data)[i];
  const uint16_t half = static_cast<const uint16_t*>(array.data)[i];
  return array.dtype == DType::kBf16 ? codec::FromBf16(half) : codec::FromFp16(half);
}

std::string PlaceOf(const TensorView& array, int64_t i) {
  std::string place;
  for (int axis = 0; axis < array.rank; ++axis) {
    absl::StrAppend(&place, axis == 0 ? "[" : ", ", i / array.strides[axis] % array.shape[axis]);
  }
  return place + "]";
}

}  // namespace kvcache::input
