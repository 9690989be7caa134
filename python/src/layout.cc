#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "bindings.h"
#include "call.h"

namespace kvcache::python {

void BindLayout(nb::module_& module) {
  nb::class_<PageLayout>(module, "Layout")
      .def("__init__",
           [](PageLayout* self, std::string_view format, int64_t dim, int64_t heads,
              int64_t rows_per_page, std::string_view order) {
             new (self) PageLayout(
                 Check(PageLayout::Create({Check(ParseFormat(format)), dim, heads, rows_per_page,
                                           Check(ParseHeadOrder(order))})));
           })
      .def("to_json", &PageLayout::ToJson)
      .def("offset_of",
           [](const PageLayout& self, int64_t slot, int64_t head, std::string_view plane) {
             return Check(self.OffsetOf(slot, head, PlaneKindOf(plane)));
           });
  module.def("formats", [] {
    nb::list formats;
    for (const FormatInfo& info : kFormats) {
      formats.append(nb::make_tuple(info.name, info.traits.code_bits, info.packing.tail));
    }
    return formats;
  });
  module.def("plane_rows", [](std::string_view format, int64_t dim, int block_size) {
    const auto rows = Check(PlaneRowsOf(Check(ParseFormat(format)), dim, block_size));
    nb::list planes;
    for (int i = 0; i < kPlaneKinds; ++i) {
      const PlaneRow& row = rows.items[i];
      if (row.width != 0) {
        planes.append(nb::make_tuple(Name(static_cast<PlaneKind>(i)), Name(row.dtype), row.width));
      }
    }
    return planes;
  });
  module.def("state_layout_of", [](bool overlap, int64_t dim, std::string_view dtype) {
    const LayoutSpec spec =
        Check(StateLayoutOf({.overlap = overlap}, dim, Check(ParseDType(dtype))));
    return nb::make_tuple(Name(spec.format), spec.dim, spec.heads);
  });
  module.def("first_state_position", [](int ratio, bool overlap, int64_t length) {
    return FirstStatePosition({ratio, overlap}, length);
  });
}

}  // namespace kvcache::python
