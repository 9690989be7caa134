#include "arrays.h"

#include <algorithm>
#include <array>

#include "gil.h"

namespace kvcache::python {
namespace {

// DLPack's type codes, in the order of DType.
constexpr std::array<uint8_t, 8> kTypeCodes{
    kDLUInt, kDLInt, kDLInt, kDLBfloat, kDLFloat, kDLFloat, kDLFloat8_e4m3fn, kDLFloat8_e8m0fnu};

nb::object Helper(const char* name) { return nb::module_::import_("kvcache._arrays").attr(name); }

// Such as a DTensor. It inherits the exchange table, which gives an address whether or not there is
// memory behind it.
bool OverridesTorchDispatch(nb::handle type) {
  static PyObject* const attribute = PyUnicode_InternFromString("__torch_dispatch__");
  const nb::object dispatch = nb::getattr(type, attribute, nb::none());
  return !dispatch.is_none() && PyCFunction_Check(dispatch.ptr()) == 0;
}

const DLPackExchangeAPI* ExchangeTableOf(nb::handle array) {
  static PyObject* const attribute = PyUnicode_InternFromString("__dlpack_c_exchange_api__");
  const nb::object capsule = nb::getattr(array.type(), attribute, nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") == 0) return nullptr;
  if (OverridesTorchDispatch(array.type())) return nullptr;
  const auto* header = static_cast<const DLPackExchangeAPIHeader*>(
      PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  while (header != nullptr && header->version.major != DLPACK_MAJOR_VERSION)
    header = header->prev_api;
  const auto* table = reinterpret_cast<const DLPackExchangeAPI*>(header);
  return table != nullptr && table->dltensor_from_py_object_no_sync != nullptr ? table : nullptr;
}

DType DTypeOf(std::string_view name, nb::handle array, DLDataType type) {
  for (size_t i = 0; i < kTypeCodes.size(); ++i) {
    const auto dtype = static_cast<DType>(i);
    if (type.code == kTypeCodes[i] && type.bits == 8 * SizeOf(dtype) && type.lanes == 1) {
      return dtype;
    }
  }
  nb::raise_type_error(
      "%s: got %s, needs bfloat16, float16, float32, int32, int64, uint8 or float8_e4m3fn; kvcache "
      "never converts",
      std::string(name).c_str(), nb::str(nb::getattr(array, "dtype", array.type())).c_str());
}

TensorView ViewOf(std::string_view name, const DLTensor& tensor, DType dtype) {
  const int32_t place = tensor.device.device_type;
  const bool on_gpu = place == kDLCUDA || place == kDLCUDAManaged;
  if (!on_gpu && place != kDLCPU && place != kDLCUDAHost) {
    throw nb::value_error(
        (std::string(name) + ": got an array on another kind of device, needs the CPU or CUDA")
            .c_str());
  }
  const auto rank = static_cast<size_t>(tensor.ndim);
  // A null pointer stays null, so that the library refuses it.
  char* data =
      tensor.data != nullptr ? static_cast<char*>(tensor.data) + tensor.byte_offset : nullptr;
  TensorView view(data, dtype, {tensor.shape, rank},
                  on_gpu ? Device::Cuda(tensor.device.device_id) : Device::Cpu());
  if (tensor.strides != nullptr) {
    std::copy_n(tensor.strides, view.sizes().size(), view.strides.begin());
  }
  return view;
}

}  // namespace

TensorView Arrays::View(std::string_view name, nb::handle array, bool writes) {
  const DLPackExchangeAPI* table = ExchangeTableOf(array);
  TensorView view;
  if (table != nullptr) {
    DLTensor tensor;
    if (table->dltensor_from_py_object_no_sync(array.ptr(), &tensor) != 0) {
      nb::python_error cause;
      nb::raise_from(cause, PyExc_TypeError,
                     "%s: got a tensor with no plain memory, needs a dense one",
                     std::string(name).c_str());
    }
    view = ViewOf(name, tensor, DTypeOf(name, array, tensor.dtype));
  } else {
    view = ViewThroughCapsule(name, array, writes);
  }
  if (view.device.is_cuda() && !leader_.is_valid()) {
    leader_ = nb::borrow(array);
    leader_table_ = table;
    leader_device_ = view.device.cuda_index;
  }
  return view;
}

// The capsule is never consumed: it keeps the memory alive, and frees its own tensor.
TensorView Arrays::ViewThroughCapsule(std::string_view name, nb::handle array, bool writes) {
  const nb::object exported = CallPython(Helper("export"), name, array);
  const nb::object capsule = capsules_.emplace_back(exported[0]);
  const DLTensor* tensor = nullptr;
  if (PyCapsule_IsValid(capsule.ptr(), "dltensor_versioned") != 0) {
    const auto* versioned = static_cast<const DLManagedTensorVersioned*>(
        PyCapsule_GetPointer(capsule.ptr(), "dltensor_versioned"));
    if (versioned->version.major == DLPACK_MAJOR_VERSION) tensor = &versioned->dl_tensor;
    if (writes && tensor != nullptr &&
        (versioned->flags & (DLPACK_FLAG_BITMASK_READ_ONLY | DLPACK_FLAG_BITMASK_IS_COPIED)) != 0) {
      throw nb::value_error(
          (std::string(name) + ": got a read-only array, needs a writable one").c_str());
    }
  } else if (PyCapsule_IsValid(capsule.ptr(), "dltensor") != 0) {
    tensor = static_cast<const DLTensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor"));
  }
  if (tensor == nullptr) WrongType(name, array, "an array that speaks DLPack 1");

  const auto stands_for = nb::cast<std::string_view>(exported[1]);
  for (const DType dtype : {DType::kBf16, DType::kE4m3, DType::kE8m0}) {
    if (stands_for == Name(dtype) && tensor->dtype.bits == 8 * SizeOf(dtype)) {
      return ViewOf(name, *tensor, dtype);
    }
  }
  return ViewOf(name, *tensor, DTypeOf(name, array, tensor->dtype));
}

Stream Arrays::CurrentStream() const {
  if (!leader_.is_valid()) return nullptr;
  if (leader_table_ == nullptr) return StreamOf({CallPython(Helper("stream_of"), leader_)});
  void* stream = nullptr;
  if (leader_table_->current_work_stream(kDLCUDA, leader_device_, &stream) != 0) {
    throw nb::python_error();
  }
  return static_cast<Stream>(stream);
}

FieldDict Export(const TensorView& view, nb::handle owner) {
  const auto bits = static_cast<uint8_t>(8 * SizeOf(view.dtype));
  nb::dlpack::dtype type{kTypeCodes[static_cast<size_t>(view.dtype)], bits, 1};
  if (view.dtype == DType::kBf16) type = nb::dtype<int16_t>();
  if (bits == 8) type = nb::dtype<uint8_t>();
  const std::vector<size_t> shape(view.sizes().begin(), view.sizes().end());
  const nb::ndarray<nb::array_api> array(
      view.data, shape.size(), shape.data(), owner, view.strides.data(), type,
      view.device.is_cuda() ? kDLCUDA : kDLCPU, std::max(view.device.cuda_index, 0));
  return Fields("producer"_a = nb::cast(array, nb::rv_policy::reference),
                "dtype"_a = Name(bits == 8 ? DType::kUint8 : view.dtype));
}

}  // namespace kvcache::python
