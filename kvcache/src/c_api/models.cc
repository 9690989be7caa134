#include <deque>

#include "c_api/caches.h"

using namespace kvcache;
using namespace kvcache::c_api;

struct kvcache_model {
  // The latest fit, as C structs. Deques, because they point to each other.
  struct Fitted {
    std::deque<PageLayout> layouts;
    std::deque<kvcache_window> windows;
    std::deque<kvcache_recurrence> recurrences;
    std::deque<kvcache_state_tensor> tensors;
    std::deque<std::vector<const kvcache_state_tensor*>> states;
    std::deque<kvcache_cache_group> groups;
    Capacity capacity;  // It owns the tensors' shapes.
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
                           window->tail_only ? 1 : 0, window->keep_first, window->chunked ? 1 : 0});
        added.window = &windows.back();
      }
      if (!group.state.empty()) AddState(group, added);
      listed.push_back(&added);
    }

    void AddState(const CacheGroup& group, kvcache_cache_group& added) {
      std::vector<const kvcache_state_tensor*>& state = states.emplace_back();
      for (const auto& [dtype, shape] : group.state) {
        tensors.push_back({sizeof(kvcache_state_tensor), static_cast<int32_t>(dtype),
                           static_cast<int32_t>(shape.size()), shape.data()});
        state.push_back(&tensors.back());
      }
      recurrences.push_back({sizeof(kvcache_recurrence), group.recurrence.snapshot_tokens,
                             group.recurrence.in_place ? 1 : 0});
      added.state = state.data();
      added.state_count = state.size();
      added.recurrence = &recurrences.back();
    }
  };

  Model model;
  std::unique_ptr<Fitted> fitted{};
  std::vector<const char*> assumptions{};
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
    auto made = std::make_unique<kvcache_model>(
        Check(make({first, size != 0 ? size : std::strlen(first)},
                   {format(given.format), format(given.value_format), format(given.window_format),
                    format(given.indexer_format),
                    given.state_dtype != 0 ? DTypeFrom(given.state_dtype) : DType::kFp32,
                    given.tensor_parallel != 0 ? given.tensor_parallel : 1, given.keep_first,
                    given.keep_recent, format(given.keep_format).value_or(Format::kBf16),
                    UnlessZero(given.rows_per_page).value_or(ModelOptions().rows_per_page),
                    given.draft_layers != 0, given.state_in_place != 0})));
    for (const std::string& sentence : made->model.assumptions())
      made->assumptions.push_back(sentence.c_str());
    out = made.release();
  });
}

Budget BudgetFrom(const kvcache_budget* budget) {
  const kvcache_budget given = Read("budget", budget);
  Budget wanted{.memory = given.memory, .host_memory = given.host_memory, .drafts = given.drafts};
  SetUnlessZero(wanted.sequences, given.sequences);
  SetUnlessZero(wanted.batch_tokens, given.batch_tokens);
  SetUnlessZero(wanted.checkpoint_tokens, given.checkpoint_tokens);
  SetUnlessZero(wanted.context_tokens, given.context_tokens);
  return wanted;
}

void WriteCapacity(kvcache_capacity* out, const Capacity& found,
                   const kvcache_cache_group* const* groups) {
  Write(
      "capacity", out,
      {0, groups, found.groups.size(), found.tokens, found.host_tokens, found.bytes_per_token,
       found.fixed_bytes, found.live_bytes_per_token, found.checkpoint_bytes, found.conversations});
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

kvcache_status kvcache_model_assumptions(const kvcache_model* model, const char* const** sentences,
                                         size_t* count) {
  return Guard([&] {
    Required("sentences", sentences) = Required("model", model).assumptions.data();
    Required("count", count) = model->assumptions.size();
  });
}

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
    auto fitted = std::make_unique<kvcache_model::Fitted>();
    fitted->capacity = Check(Required("model", model).model.Fit(BudgetFrom(budget)));
    for (const CacheGroup& group : fitted->capacity.groups) fitted->Add(group);
    WriteCapacity(capacity, fitted->capacity, fitted->listed.data());
    model->fitted = std::move(fitted);
  });
}

kvcache_status kvcache_fit(kvcache_cache_group* const* groups, size_t group_count,
                           const kvcache_budget* budget, kvcache_capacity* capacity) {
  return Guard([&] {
    std::vector<CacheGroup> given;
    for (const kvcache_cache_group* group : ArrayOf("groups", groups, group_count))
      given.push_back(From(group));
    const Capacity found = Check(Fit(given, BudgetFrom(budget)));
    WriteCapacity(capacity, found, groups);
    for (size_t index = 0; index < group_count; ++index) {
      kvcache_cache_group sized = Read("groups", groups[index]);
      sized.num_pages = found.groups[index].num_pages;
      sized.host_pages = found.groups[index].host_pages;
      sized.keep_pages = found.groups[index].keep_pages;
      sized.keep_host_pages = found.groups[index].keep_host_pages;
      Write("groups", groups[index], sized);
    }
  });
}
