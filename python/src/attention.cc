// Attention on the caller's pages. The package's own wrappers allocate the outputs.

#include "call.h"

namespace kvcache::python {
namespace {

// A tuple of what kvcache._attention.fields_of gives.
AttentionSource SourceOf(Call& call, nb::handle fields) {
  const auto part = [&](int first, const char* layout, const char* pages) {
    return AttentionPages{&LayoutOf(fields[first], layout), call.In(pages, fields[first + 1]),
                          call.DecodeOptionsOf(nb::cast<nb::dict>(fields[first + 2]))};
  };
  const bool sparse = !fields[17].is_none();
  return {part(0, "layout", "key_pages"),
          fields[4].is_none() ? AttentionPages() : part(3, "value_layout", "value_pages"),
          sparse ? TensorView() : call.In("page_table", fields[6]),
          sparse ? TensorView() : call.In("lengths", fields[7]),
          Cast<std::optional<int64_t>>("window", fields[8]),
          Cast<bool>("causal", fields[9]),
          Cast<int64_t>("keep_first", fields[10]),
          Cast<int64_t>("only_first", fields[11]),
          Cast<int64_t>("only_recent", fields[12]),
          Cast<int64_t>("skip_first", fields[13]),
          Cast<int64_t>("skip_recent", fields[14]),
          Cast<std::optional<int64_t>>("value_dim", fields[15]).value_or(0),
          Cast<int64_t>("ratio", fields[16]),
          call.Optional("slots", fields[17])};
}

std::optional<TensorView> OptionalOut(Call& call, const char* name, nb::handle array) {
  if (array.is_none()) return std::nullopt;
  return call.Out(name, array);
}

void AttendToSources(const nb::list& sources, nb::handle query, nb::handle out,
                     const nb::dict& settings, const nb::dict& options) {
  Call call;
  const std::array views{call.In("query", query), call.Out("out", out)};
  std::vector<AttentionSource> native;
  for (const nb::handle source : sources) native.push_back(SourceOf(call, source));
  const auto input = [&](const char* name) { return call.Optional(name, FieldOf(settings, name)); };
  const AttentionOptions attention{input("offsets"),
                                   Field<std::optional<double>>(settings, "softmax_scale"),
                                   Field<std::optional<double>>(settings, "softcap"),
                                   input("sink_logits"),
                                   input("tree_mask"),
                                   OptionalOut(call, "lse", FieldOf(settings, "lse")),
                                   OptionalOut(call, "workspace", FieldOf(settings, "workspace")),
                                   Field<int>(settings, "max_splits")};
  call.OptionsOf(options, Takes::kLaunch);
  call.Run([&](const Launch& on) { return Attend(native, views[0], views[1], on, attention); });
}

void MergeParts(const nb::list& parts, nb::handle out, nb::handle lse, const nb::dict& options) {
  Call call;
  const TensorView target = call.Out("out", out);
  const std::optional<TensorView> logs = OptionalOut(call, "lse", lse);
  std::vector<PartialAttention> native;
  for (const nb::handle part : parts) {
    native.push_back({call.In("parts", part[0]), call.In("parts", part[1])});
  }
  call.OptionsOf(options, Takes::kLaunch);
  call.Run([&](const Launch& on) { return MergeAttention(native, target, on, logs); });
}

}  // namespace

void BindAttention(nb::module_& module) {
  DefineOperation(module, "attend", AttendToSources);
  DefineOperation(module, "merge_attention", MergeParts);
  Define(
      module, "attention_workspace_bytes", +[](Text<"device"> device, Arg<int, "sources"> sources) {
        return Check(AttentionWorkspaceBytes(Check(ParseDevice(*device)), *sources));
      });
}

}  // namespace kvcache::python
