#include "kvcache/model.h"

#include "bindings.h"
#include "cache.h"

namespace kvcache::python {
namespace {

void CreateModel(Model* self, Arg<bool, "preset"> preset, Arg<nb::bytes, "text"> given,
                 Object<"options"> fields) {
  const auto format = [&](const char* option) { return FormatOf(*fields, option); };
  const ModelOptions options{format("format"),
                             format("value_format"),
                             format("window_format"),
                             format("indexer_format"),
                             Check(ParseDType(Field<std::string_view>(*fields, "state_dtype"))),
                             Field<int>(*fields, "tensor_parallel"),
                             Field<int64_t>(*fields, "keep_first"),
                             Field<int64_t>(*fields, "keep_recent"),
                             format("keep_format").value_or(Format::kBf16),
                             Field<int64_t>(*fields, "rows_per_page"),
                             Field<bool>(*fields, "draft_layers"),
                             Field<bool>(*fields, "state_in_place")};
  const nb::bytes bytes = *given;
  const std::string_view text(bytes.c_str(), bytes.size());
  new (self)
      Model(Check(*preset ? Model::Preset(text, options) : Model::FromConfig(text, options)));
}

FieldDict FitGroups(Object<"groups"> groups, Object<"budget"> budget) {
  const auto size = [&](const char* name) { return Field<int64_t>(*budget, name); };
  const Capacity capacity =
      Check(Fit(GroupsOf(*groups),
                {size("memory"), size("host_memory"), size("sequences"), size("batch_tokens"),
                 size("checkpoint_tokens"), size("context_tokens"), size("drafts")}));
  nb::list pages;
  for (const CacheGroup& group : capacity.groups) {
    pages.append(Fields("num_pages"_a = group.num_pages, "host_pages"_a = group.host_pages,
                        "keep_pages"_a = group.keep_pages,
                        "keep_host_pages"_a = group.keep_host_pages));
  }
  return Fields(
      "pages"_a = pages, "tokens"_a = capacity.tokens, "host_tokens"_a = capacity.host_tokens,
      "bytes_per_token"_a = capacity.bytes_per_token, "fixed_bytes"_a = capacity.fixed_bytes,
      "live_bytes_per_token"_a = capacity.live_bytes_per_token,
      "checkpoint_bytes"_a = capacity.checkpoint_bytes, "conversations"_a = capacity.conversations);
}

}  // namespace

void BindModel(nb::module_& module) {
  module.attr("MAX_CONFIG_BYTES") = Model::kMaxConfigBytes;
  Define(module, "fit", FitGroups);
  nb::class_<Model> type(module, "Model");
  Define(type, "__init__", CreateModel);
  type.def("assumptions", [](const Model& self) { return self.assumptions(); });
  Define(
      type, "site_of", +[](const Model& self, Arg<int, "layer"> layer, Text<"name"> name) {
        const Site site = Check(self.SiteOf(*layer, *name));
        return Fields("layer"_a = site.layer, "group"_a = site.group);
      });
  type.def("groups", [](const Model& self) {
    std::vector<FieldDict> groups;
    for (const auto& [name, group, layers] : self.groups()) {
      groups.push_back(Fields("name"_a = name, "group"_a = FieldsOf(group), "layers"_a = layers));
    }
    return groups;
  });
}

}  // namespace kvcache::python
