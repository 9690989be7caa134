#include <deque>

#include "c_api/convert.h"

using namespace kvcache;
using namespace kvcache::c_api;

struct kvcache_model {
  // The latest fit, as C structs. Deques, because they point to each other.
  struct Fitted {
    std::deque<PageLayout> layouts;
    std::deque<kvcache_window> windows;
    std::deque<kvcache_cache_group> groups;
    std::vector<const kvcache_cache_group*> listed;

    const kvcache_page_layout* Add(const LayoutSpec& spec) {
      return reinterpret_cast<const kvcache_page_layout*>(
          &layouts.emplace_back(Check(PageLayout::Create(spec))));
    }

    void Add(const CacheGroup& group) {
      kvcache_cache_group& added = groups.emplace_back();
      added = {sizeof added,    Add(group.keys), nullptr, group.layers,
               group.num_pages, group.ratio,     nullptr, group.host_pages};
      added.keep_first = group.keep_first;
      added.keep_recent = group.keep_recent;
      added.keep_format = Terminated(Name(group.keep_format));
      added.keep_pages = group.keep_pages;
      added.keep_host_pages = group.keep_host_pages;
      if (group.values.has_value()) added.values = Add(*group.values);
      if (const std::optional<Window>& window = group.window) {
        windows.push_back({sizeof(kvcache_window), window->tokens, window->stride,
                           window->tail_only ? 1 : 0, window->keep_first});
        added.window = &windows.back();
      }
      listed.push_back(&added);
    }
  };

  Model model;
  std::unique_ptr<Fitted> fitted{};
};

namespace {

using Maker = absl::StatusOr<Model> (*)(std::string_view, const ModelOptions&);

kvcache_status Make(Maker make, const char* name, const char* text, size_t size,
                    const kvcache_model_options* options, kvcache_model** model) {
  return Guard([&] {
    const kvcache_model_options given = ReadOrDefault("options", options);
    const auto format = [](const char* named) -> std::optional<Format> {
      if (named == nullptr) return std::nullopt;
      return Check(ParseFormat(named));
    };
    const char* first = &Required(name, text);
    kvcache_model*& out = Required("model", model);
    out = new kvcache_model{
        Check(make({first, size != 0 ? size : std::strlen(first)},
                   {format(given.format), format(given.value_format), format(given.window_format),
                    format(given.indexer_format),
                    given.state_dtype != 0 ? DTypeFrom(given.state_dtype) : DType::kFp32,
                    given.tensor_parallel != 0 ? given.tensor_parallel : 1, given.keep_first,
                    given.keep_recent, format(given.keep_format).value_or(Format::kBf16)}))};
  });
}

}  // namespace

kvcache_status kvcache_model_preset(const char* name, const kvcache_model_options* options,
                                    kvcache_model** model) {
  return Make(Model::Preset, "name", name, 0, options, model);
}

kvcache_status kvcache_model_from_config(const char* json, size_t json_size,
                                         const kvcache_model_options* options,
                                         kvcache_model** model) {
  return Make(Model::FromConfig, "json", json, json_size, options, model);
}

void kvcache_model_destroy(kvcache_model* model) { delete model; }

kvcache_status kvcache_model_site_of(const kvcache_model* model, int32_t layer, const char* name,
                                     int32_t* group, int32_t* layer_in_group) {
  return Guard([&] {
    const Site site = Check(Required("model", model).model.SiteOf(layer, &Required("name", name)));
    Required("group", group) = site.group;
    Required("layer_in_group", layer_in_group) = site.layer;
  });
}

kvcache_status kvcache_model_fit(kvcache_model* model, const kvcache_budget* budget,
                                 kvcache_capacity* capacity) {
  return Guard([&] {
    const kvcache_budget given = Read("budget", budget);
    Budget wanted{given.memory, given.host_memory};
    SetUnlessZero(wanted.sequences, given.sequences);
    SetUnlessZero(wanted.batch_tokens, given.batch_tokens);
    SetUnlessZero(wanted.checkpoint_tokens, given.checkpoint_tokens);
    const Capacity found = Check(Required("model", model).model.Fit(wanted));
    auto fitted = std::make_unique<kvcache_model::Fitted>();
    for (const CacheGroup& group : found.groups) fitted->Add(group);
    Write("capacity", capacity,
          {0, fitted->listed.data(), fitted->listed.size(), found.tokens, found.host_tokens,
           found.bytes_per_token, found.fixed_bytes});
    model->fitted = std::move(fitted);
  });
}
