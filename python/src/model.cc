#include "kvcache/model.h"

#include "bindings.h"

namespace kvcache::python {
namespace {

FieldDict FieldsOfGroup(const ModelGroup& named) {
  const CacheGroup& group = named.group;
  nb::object values = nb::none();
  nb::object window = nb::none();
  if (group.values.has_value()) values = FieldsOf(*group.values);
  if (group.window.has_value()) {
    window = Fields("tokens"_a = group.window->tokens, "stride"_a = group.window->stride,
                    "tail_only"_a = group.window->tail_only);
  }
  return Fields("name"_a = named.name, "layers"_a = named.layers, "keys"_a = FieldsOf(group.keys),
                "values"_a = values, "ratio"_a = group.ratio, "window"_a = window);
}

void CreateModel(Model* self, Arg<bool, "preset"> preset, Arg<nb::bytes, "text"> given,
                 Object<"options"> fields) {
  const auto format = [&](const char* option) -> std::optional<Format> {
    const auto name = Field<std::optional<std::string>>(*fields, option);
    if (!name.has_value()) return std::nullopt;
    const absl::StatusOr<Format> parsed = ParseFormat(*name);
    Check(Renamed(parsed.status(), "format", option));
    return *parsed;
  };
  const ModelOptions options{format("format"),
                             format("value_format"),
                             format("window_format"),
                             format("indexer_format"),
                             Check(ParseDType(Field<std::string_view>(*fields, "state_dtype"))),
                             Field<int>(*fields, "tensor_parallel")};
  const nb::bytes bytes = *given;
  const std::string_view text(bytes.c_str(), bytes.size());
  new (self)
      Model(Check(*preset ? Model::Preset(text, options) : Model::FromConfig(text, options)));
}

FieldDict Fit(const Model& self, Object<"budget"> budget) {
  const auto size = [&](const char* name) { return Field<int64_t>(*budget, name); };
  const Capacity capacity = Check(self.Fit({size("memory"), size("host_memory"), size("sequences"),
                                            size("batch_tokens"), size("checkpoint_tokens")}));
  nb::list groups;
  for (const CacheGroup& group : capacity.groups) {
    groups.append(Fields("num_pages"_a = group.num_pages, "host_pages"_a = group.host_pages));
  }
  return Fields(
      "groups"_a = groups, "tokens"_a = capacity.tokens, "host_tokens"_a = capacity.host_tokens,
      "bytes_per_token"_a = capacity.bytes_per_token, "fixed_bytes"_a = capacity.fixed_bytes);
}

}  // namespace

void BindModel(nb::module_& module) {
  module.attr("MAX_CONFIG_BYTES") = Model::kMaxConfigBytes;
  nb::class_<Model> type(module, "Model");
  Define(type, "__init__", CreateModel);
  Define(type, "fit", Fit);
  Define(
      type, "site_of", +[](const Model& self, Arg<int, "layer"> layer, Text<"name"> name) {
        const Site site = Check(self.SiteOf(*layer, *name));
        return Fields("layer"_a = site.layer, "group"_a = site.group);
      });
  type.def("groups", [](const Model& self) {
    std::vector<FieldDict> groups;
    for (const ModelGroup& group : self.groups()) groups.push_back(FieldsOfGroup(group));
    return groups;
  });
}

}  // namespace kvcache::python
