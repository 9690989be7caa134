#include "kvcache/model.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"

namespace kvcache::python {
namespace {

using FormatName = std::optional<std::string>;

nb::tuple TupleOf(const LayoutSpec& spec) {
  return nb::make_tuple(Name(spec.format), spec.dim, spec.heads, spec.rows_per_page,
                        Name(spec.head_order));
}

nb::tuple TupleOf(const ModelGroup& named) {
  const CacheGroup& group = named.group;
  nb::object values = nb::none();
  nb::object window = nb::none();
  if (group.values.has_value()) values = TupleOf(*group.values);
  if (group.window.has_value()) {
    window = nb::make_tuple(group.window->tokens, group.window->stride, group.window->tail_only);
  }
  return nb::make_tuple(named.name, named.layers, TupleOf(group.keys), values, group.ratio, window);
}

void Create(Model* self, bool preset, const nb::bytes& bytes,
            const std::vector<FormatName>& formats, std::string_view state_dtype,
            int tensor_parallel) {
  const auto format = [&](size_t index) -> std::optional<Format> {
    const FormatName& name = formats.at(index);
    if (!name.has_value()) return std::nullopt;
    return Check(ParseFormat(*name));
  };
  const ModelOptions options{
      format(0), format(1), format(2), format(3), Check(ParseDType(state_dtype)), tensor_parallel};
  const std::string_view text(bytes.c_str(), bytes.size());
  new (self) Model(Check(preset ? Model::Preset(text, options) : Model::FromConfig(text, options)));
}

}  // namespace

void BindModel(nb::module_& module) {
  module.attr("MAX_CONFIG_BYTES") = Model::kMaxConfigBytes;
  nb::class_<Model>(module, "Model")
      .def("__init__", Create)
      .def("groups",
           [](const Model& self) {
             nb::list groups;
             for (const ModelGroup& group : self.groups()) groups.append(TupleOf(group));
             return groups;
           })
      .def("site_of",
           [](const Model& self, int layer, std::string_view name) {
             const Site site = Check(self.SiteOf(layer, name));
             return nb::make_tuple(site.group, site.layer);
           })
      .def("fit", [](const Model& self, int64_t memory, int64_t host_memory, int64_t sequences,
                     int64_t batch_tokens, int64_t checkpoint_tokens) {
        const Capacity capacity =
            Check(self.Fit({memory, host_memory, sequences, batch_tokens, checkpoint_tokens}));
        nb::list pages;
        for (const CacheGroup& group : capacity.groups)
          pages.append(nb::make_tuple(group.num_pages, group.host_pages));
        return nb::make_tuple(pages, capacity.tokens, capacity.host_tokens,
                              capacity.bytes_per_token, capacity.fixed_bytes);
      });
}

}  // namespace kvcache::python
