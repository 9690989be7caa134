#include "calibration/tables.h"

#include "arrays/safetensors.h"
#include "errors.h"
#include "model/file_kind.h"
#include "tensor_checks.h"

namespace kvcache::internal {
namespace {

constexpr std::array kTableNames{"key_offset", "key_scale", "value_offset", "value_scale"};
constexpr int64_t kMaxTableValues = int64_t{1} << 24;

using TableShapes = std::array<std::span<const int64_t>, 4>;

bool IsScaleTable(size_t table) { return table % 2 == 1; }

absl::Status CheckTableShapes(const TableShapes& shapes) {
  for (size_t table = 0; table < shapes.size(); ++table) {
    const char* name = kTableNames[table];
    const std::span<const int64_t> shape = shapes[table];
    if (shape.size() != 3) {
      return Invalid(name, ": got ", shape.size(), " axes, needs [layers, heads, dim]");
    }
    if (Product(shape) < 1 || Product(shape) > kMaxTableValues) {
      return Invalid(name, ": got shape ", Text(shape), ", needs 1 to ", kMaxTableValues,
                     " values");
    }
    if (IsScaleTable(table) && !std::ranges::equal(shape, shapes[table - 1])) {
      return Invalid(name, ": got shape ", Text(shape), ", needs the ", Text(shapes[table - 1]),
                     " of ", kTableNames[table - 1]);
    }
    if (shape[0] != shapes[0][0]) {
      return Invalid(name, ": got ", shape[0], " layers, needs the ", shapes[0][0], " of ",
                     kTableNames[0]);
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Tensor> CheckedFloats(size_t table, const TensorView& host) {
  constexpr float kMost = 1e30F;
  const float least = IsScaleTable(table) ? 1e-30F : -kMost;
  KVCACHE_ASSIGN_OR_RETURN(Tensor floats,
                           Tensor::Empty(DType::kFp32, {host.sizes().begin(), host.sizes().end()}));
  for (int64_t i = 0, count = host.elements(); i < count; ++i) {
    const float value = input::FloatAt(host, i);
    const bool in_range = value >= least && value <= kMost;  // False for a NaN.
    if (!in_range) {
      return Invalid(kTableNames[table], ": got ", value, " at ", input::PlaceOf(host, i),
                     ", needs ", least, " to ", kMost);
    }
    floats.data<float>()[i] = value;
  }
  return floats;
}

}  // namespace

absl::StatusOr<OwnedTables> CopyTables(const std::array<TensorView, 4>& tables) {
  TableShapes shapes;
  for (size_t table = 0; table < tables.size(); ++table) {
    const TensorView& given = tables[table];
    KVCACHE_RETURN_IF_ERROR(CheckContiguous(kTableNames[table], given, given.device));
    KVCACHE_RETURN_IF_ERROR(CheckFloat(kTableNames[table], given));
    shapes[table] = given.sizes();
  }
  KVCACHE_RETURN_IF_ERROR(CheckTableShapes(shapes));
  OwnedTables owned;
  for (size_t table = 0; table < tables.size(); ++table) {
    KVCACHE_ASSIGN_OR_RETURN(const Tensor host, Tensor::CopyOf(tables[table], Device::Cpu()));
    KVCACHE_ASSIGN_OR_RETURN(owned[table], CheckedFloats(table, host));
  }
  return owned;
}

absl::StatusOr<OwnedTables> ReadTables(input::File& file) {
  KVCACHE_ASSIGN_OR_RETURN(const std::string start, file.Start());
  if (!input::IsSafetensors(start)) {
    KVCACHE_RETURN_IF_ERROR(file.Named(input::RefuseOtherKinds(start, "a .safetensors file")));
    return file.Error("not a .safetensors file; `kvcache calibrate` writes one");
  }
  KVCACHE_ASSIGN_OR_RETURN(const input::StoredArrays arrays, input::ReadSafetensorsHeader(file));
  std::array<input::StoredArray, 4> stored;
  TableShapes shapes;
  for (size_t table = 0; table < stored.size(); ++table) {
    KVCACHE_ASSIGN_OR_RETURN(stored[table], input::FindTensor(file, arrays, kTableNames[table]));
    shapes[table] = stored[table].shape;
  }
  KVCACHE_RETURN_IF_ERROR(file.Named(CheckTableShapes(shapes)));
  OwnedTables owned;
  for (size_t table = 0; table < stored.size(); ++table) {
    KVCACHE_ASSIGN_OR_RETURN(const Tensor host, input::Load(file, stored[table]));
    absl::StatusOr<Tensor> floats = CheckedFloats(table, host);
    if (!floats.ok()) return file.Named(floats.status());
    owned[table] = *std::move(floats);
  }
  return owned;
}

}  // namespace kvcache::internal
