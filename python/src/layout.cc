#include "bindings.h"
#include "call.h"

namespace kvcache::python {
namespace {

void CreateLayout(PageLayout* self, Object<"spec"> spec) {
  new (self) PageLayout(Check(PageLayout::Create(
      {.format = Check(ParseFormat(Field<std::string_view>(*spec, "format"))),
       .dim = Field<int64_t>(*spec, "dim"),
       .heads = Field<int64_t>(*spec, "heads"),
       .rows_per_page = Field<int64_t>(*spec, "rows_per_page"),
       .head_order = Check(ParseHeadOrder(Field<std::string_view>(*spec, "head_order")))})));
}

std::vector<FieldDict> ListFormats() {
  std::vector<FieldDict> formats;
  formats.reserve(kFormats.size());
  for (const FormatInfo& info : kFormats) {
    formats.push_back(Fields("name"_a = info.name, "code_bits"_a = info.traits.code_bits,
                             "tail"_a = info.packing.tail));
  }
  return formats;
}

std::vector<FieldDict> ListPlaneRows(Text<"format"> format, Size<"dim"> dim,
                                     Arg<int, "block_size"> block_size) {
  const auto rows = Check(PlaneRowsOf(Check(ParseFormat(*format)), *dim, *block_size));
  std::vector<FieldDict> planes;
  for (int i = 0; i < kPlaneKinds; ++i) {
    const PlaneRow& row = rows.items[i];
    if (row.width == 0) continue;
    planes.push_back(Fields("name"_a = Name(static_cast<PlaneKind>(i)), "dtype"_a = Name(row.dtype),
                            "width"_a = row.width));
  }
  return planes;
}

}  // namespace

FieldDict FieldsOf(const LayoutSpec& spec) {
  return Fields("format"_a = Name(spec.format), "dim"_a = spec.dim, "heads"_a = spec.heads,
                "rows_per_page"_a = spec.rows_per_page, "head_order"_a = Name(spec.head_order));
}

void BindLayout(nb::module_& module) {
  using OverlapArg = Arg<bool, "overlap">;
  nb::class_<PageLayout> type(module, "Layout");
  Define(type, "__init__", CreateLayout);
  type.def("to_json", &PageLayout::ToJson);
  Define(
      type, "offset_of",
      +[](const PageLayout& self, Size<"slot"> slot, Size<"head"> head, Text<"plane"> plane) {
        return Check(self.OffsetOf(*slot, *head, PlaneKindOf(*plane)));
      });
  Define(module, "formats", ListFormats);
  Define(module, "plane_rows", ListPlaneRows);
  Define(
      module, "state_layout_of",
      +[](OverlapArg overlap, Size<"dim"> dim, Text<"dtype"> dtype, Size<"rows_per_page"> rows) {
        return FieldsOf(
            Check(StateLayoutOf({.overlap = *overlap}, *dim, Check(ParseDType(*dtype)), *rows)));
      });
  Define(
      module, "first_state_position",
      +[](Arg<int, "ratio"> ratio, OverlapArg overlap, Size<"length"> length) {
        return FirstStatePosition({*ratio, *overlap}, *length);
      });
}

}  // namespace kvcache::python
