#include "readers/stored_array.h"

#include <algorithm>
#include <cstring>

#include "kvcache/codec/floats.h"
#include "kvcache/quant/status_macros.h"

namespace kvcache::tools {
namespace {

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

bool IsFiniteAt(const Tensor& tensor, int64_t i) {
  if (tensor.view().dtype == DType::kFp32) return codec::IsFinite(tensor.data<float>()[i]);
  const uint16_t half = tensor.data<uint16_t>()[i];
  return codec::IsFinite(tensor.view().dtype == DType::kBf16 ? codec::FromBf16(half)
                                                             : codec::FromFp16(half));
}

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

absl::StatusOr<std::vector<int64_t>> ParseShape(const File& file, const nlohmann::json& shape) {
  const auto is_size = [](const nlohmann::json& size) {
    return size.is_number_unsigned() && size.get<uint64_t>() <= INT64_MAX;
  };
  if (!shape.is_array() || !std::all_of(shape.begin(), shape.end(), is_size)) {
    return file.Error("the header's shape is not a list of sizes");
  }
  if (shape.size() > kMaxRank) {
    return file.Error("the array has ", shape.size(), " axes, and the limit is ", kMaxRank);
  }
  return shape.get<std::vector<int64_t>>();
}

absl::StatusOr<Tensor> Load(File& file, const StoredArray& array) {
  const int64_t bytes = array.bytes();
  if (bytes > kMaxArrayBytes) {
    return file.Error("the array is over the limit of 4 GiB; save a slice of it");
  }
  KVCACHE_RETURN_IF_ERROR(file.Require(array.offset, bytes, "data"));
  KVCACHE_ASSIGN_OR_RETURN(Tensor tensor, Tensor::Empty(array.dtype, array.shape));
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

absl::StatusOr<NamedTensor> ReadFloats(const std::string& path, const std::string& name) {
  KVCACHE_ASSIGN_OR_RETURN(File file, File::Open(path));
  KVCACHE_ASSIGN_OR_RETURN(const std::string start,
                           file.Read(0, std::min<int64_t>(file.size(), 9), "start"));
  NamedTensor named;
  if (start.size() == 9 && start.back() == '{') {
    KVCACHE_ASSIGN_OR_RETURN(named, ReadSafetensors(file, name));
  } else {
    KVCACHE_ASSIGN_OR_RETURN(named.tensor, ReadNpy(file));
    if (!name.empty()) {
      return file.Error("a .npy file has one array and no names; leave out --tensor");
    }
  }
  const TensorView& view = named.tensor.view();
  if (view.dtype != DType::kBf16 && view.dtype != DType::kFp16 && view.dtype != DType::kFp32) {
    return file.Error("it holds ", Describe(view), ", and floats are needed");
  }
  if (view.rank == 0 || view.elements() == 0) {
    return file.Error("it holds ", Describe(view), ", which has no rows");
  }
  for (int64_t i = 0; i < view.elements(); ++i) {
    if (!IsFiniteAt(named.tensor, i)) {
      return file.Error("value ", i, " is NaN, infinite or too large for float32");
    }
  }
  return named;
}

}  // namespace kvcache::tools
