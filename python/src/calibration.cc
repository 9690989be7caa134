#include "kvcache/calibration.h"

#include "bindings.h"
#include "call.h"

namespace kvcache::python {
namespace {

void CreateCalibration(Calibration* self, Object<"tables"> given) {
  Arrays arrays;
  const auto table = [&](const char* name) { return arrays.In(name, FieldOf(*given, name)); };
  const CalibrationTables tables{table("key_offset"), table("key_scale"), table("value_offset"),
                                 table("value_scale")};
  Check(arrays.AwaitCurrentStream());
  new (self) Calibration(Check(Calibration::Create(tables)));
}

Calibration LoadCalibration(Arg<nb::bytes, "path"> path) {
  const nb::bytes bytes = *path;
  const std::string name(bytes.c_str(), bytes.size());
  return Check([&] {
    const ReleasedGil released;
    return Calibration::Load(name);
  }());
}

FieldDict ExportTables(const Calibration& self) {
  const CalibrationTables tables = self.tables();
  const auto array = [&](const TensorView& view) { return Export(view, nb::find(self)); };
  return Fields("key_offset"_a = array(tables.key_offset), "key_scale"_a = array(tables.key_scale),
                "value_offset"_a = array(tables.value_offset),
                "value_scale"_a = array(tables.value_scale));
}

// The group's two lists of codings.
FieldDict ApplyCalibration(const Calibration& self, Object<"group"> given,
                           Arg<std::vector<int>, "layers"> layers, Size<"first_head"> first_head) {
  CacheGroup plain{.keys = LayoutOf(FieldOf(*given, "keys"), "keys").spec(),
                   .layers = Field<int>(*given, "layers")};
  if (const nb::object values = FieldOf(*given, "values"); !values.is_none()) {
    plain.values = LayoutOf(values, "values").spec();
  }
  const CacheGroup group = Check(self.Apply(plain, *layers, *first_head));
  const auto fields = [&](const std::vector<LayerCoding>& codings) {
    std::vector<FieldDict> all;
    all.reserve(codings.size());
    for (const LayerCoding& coding : codings) {
      const double* scale = std::get_if<double>(&coding.scale);
      FieldDict& one = all.emplace_back();
      if (scale != nullptr) one["scale"] = *scale;
      if (coding.rotation.size != 0) one["rotation"] = coding.rotation.size;
      one["channel_offset"] = Export(*coding.channels.offset, nb::find(self));
      one["channel_scale"] = Export(*coding.channels.scale, nb::find(self));
    }
    return all;
  };
  return Fields("key_coding"_a = fields(group.key_coding),
                "value_coding"_a = fields(group.value_coding));
}

}  // namespace

void BindCalibration(nb::module_& module) {
  nb::class_<Calibration> type(module, "Calibration");
  Define(type, "__init__", CreateCalibration);
  Define(type, "apply", ApplyCalibration);
  type.def("tables", ExportTables);
  Define(module, "load_calibration", LoadCalibration);
}

}  // namespace kvcache::python
