#include "model/config/settings.h"

#include <charconv>

#include "model/config/words.h"

namespace kvcache::config {
namespace {

// Other spellings that hold in every architecture, in the notation of Family::keys.
constexpr std::string_view kSpellings =
    "num_hidden_layers:n_layer:n_layers:num_layers:num_transformer_layers "
    "hidden_size:n_embd:d_model:n_embed "
    "num_attention_heads:n_head:n_heads "
    "num_key_value_heads:num_kv_heads:n_kv_heads:n_head_kv:num_attention_groups:num_query_groups "
    "global_num_key_value_heads:num_global_key_value_heads "
    "head_dim:attention_head_dim:kv_channels:hidden_size_per_head "
    "kv_lora_rank:attention_kv_lora_dim qk_rope_head_dim:attention_qk_rope_dim "
    "sliding_window:window_size "
    "max_position_embeddings:model_max_length "
    "layer_types:layers_block_type "
    "mtp_layer_types:mtp_layers_block_type "
    "num_mtp_modules:num_nextn_predict_layers:mtp_num_hidden_layers:num_mtp_layers "
    "dtype:torch_dtype";

bool HasNull(const Json& object, std::string_view name) {
  return std::ranges::binary_search(
      input::MembersOf(object), name, {},
      [](const Json::Member& one) { return input::TextOf(one.name); });
}

Json DefaultOf(std::string_view text) {
  if (text == "true" || text == "false") return Json(text == "true");
  double number = 0;
  std::from_chars(text.data(), text.data() + text.size(), number);
  return Json(number);
}

}  // namespace

bool IsOn(const Json* value) {
  if (value == nullptr || value->IsNull()) return false;
  if (value->IsBool()) return value->IsTrue();
  if (value->IsNumber()) return value->GetDouble() != 0 && value->GetDouble() != -1;
  if (value->IsString()) return value->GetStringLength() > 0;
  return value->IsArray() ? !value->Empty() : !value->ObjectEmpty();
}

Settings::Settings(const Json& config, std::string_view keys, bool known)
    : config_(config), keys_(keys), known_(known) {
  AddKeys(keys);
  AddKeys(kSpellings);
  for (std::string_view entry = TakeWord(keys); !entry.empty(); entry = TakeWord(keys)) {
    Lookup(TakeWord(entry, ":="));  // The row accounts for it, whether or not a layer asks.
  }
}

void Settings::AddKeys(std::string_view keys) {
  for (std::string_view entry = TakeWord(keys); !entry.empty(); entry = TakeWord(keys)) {
    if (entry.starts_with('!')) {
      ignored_.insert(entry.substr(1));
      continue;
    }
    std::string_view names = TakeWord(entry, "=");
    const std::string_view name = TakeWord(names, ":");
    while (!names.empty()) spellings_.emplace(name, TakeWord(names, ":"));
    if (!entry.empty()) defaults_.emplace(name, DefaultOf(TakeWord(entry, "=")));
  }
}

bool Settings::Covers(std::string_view name) const {
  return AnyWord(keys_, [&](std::string_view entry) { return TakeWord(entry, ":=") == name; });
}

Settings::Found Settings::LookupIn(const Json& object, std::string_view name) {
  Found found{.spelling = name};
  const auto try_path = [&](std::string_view spelling) {
    std::string_view path = spelling;
    const std::string_view key = TakeWord(path, ".");
    const Json* value = input::Find(object, key);
    if (value == nullptr) {
      found.null = found.null || (path.empty() && HasNull(object, key));
      return;
    }
    read_.insert(key);
    if (ignored_.contains(key)) return;
    while (value != nullptr && !path.empty()) value = input::Find(*value, TakeWord(path, "."));
    if (value != nullptr && !found.given) found = {value, spelling, true};
  };
  try_path(name);
  const auto [first, last] = spellings_.equal_range(name);
  for (auto other = first; other != last; ++other) try_path(other->second);
  return found;
}

Settings::Found Settings::Lookup(std::string_view name) {
  Found found = LookupIn(config_, name);
  if (overrides_ != nullptr) {
    if (const Found own = LookupIn(*overrides_, name); own.given || own.null) found = own;
  }
  if (found.given) return found;
  if (const auto derived = derived_.find(name); derived != derived_.end()) {
    found.value = &derived->second;
  } else if (const auto fixed = defaults_.find(name); fixed != defaults_.end() && !found.null) {
    found.value = &fixed->second;
  }
  return found;
}

int64_t Settings::Number(std::string_view name, const Json& value, int64_t least, int64_t most) {
  const Json whole = input::AsInteger(value);
  if (whole.IsInt64() && whole.GetInt64() >= least && whole.GetInt64() <= most) {
    return whole.GetInt64();
  }
  if (status_.ok()) {
    status_ = input::WholeNumber(std::string(Spelling(name)).c_str(), value, least, most).status();
  }
  return least;
}

int64_t Settings::Size(std::string_view name, int64_t fallback, int64_t most) {
  if (const Json* value = Find(name)) return Number(name, *value, 1, most);
  if (fallback > 0) return Number(name, Json(fallback), 1, most);
  Refuse(name, "nothing, needs a number");
  return 1;
}

int64_t Settings::Count(std::string_view name, int64_t fallback, int64_t most) {
  const Json* value = Find(name);
  return value != nullptr ? Number(name, *value, 0, most) : fallback;
}

int64_t Settings::Scaled(int64_t size, std::string_view factor) {
  const Json* value = Find(factor);
  const bool real = value != nullptr && value->IsNumber();
  const double scaled =
      static_cast<double>(size) * (real ? value->GetDouble() : static_cast<double>(Size(factor)));
  if (scaled >= 1 && scaled <= kMaxSize) return static_cast<int64_t>(scaled);
  Refuse(factor, "a factor that makes ", size, " into ", scaled, ", needs 1 to ", kMaxSize);
  return 1;
}

bool Settings::Flag(std::string_view name, bool fallback) {
  const Json* value = Find(name);
  if (value == nullptr) return fallback;
  if (value->IsBool()) return value->IsTrue();
  const std::string_view text = input::TextOf(*value);
  const double number = value->IsNumber() ? value->GetDouble() : -1;
  if (number == 1 || text == "true" || text == "True") return true;
  if (number != 0 && text != "false" && text != "False") {
    Refuse(name, input::Show(*value), ", needs true or false");
  }
  return false;
}

std::span<const Json> Settings::List(std::string_view name, int64_t least) {
  const Json* list = Find(name);
  if (list == nullptr) return {};
  if (!list->IsArray()) {
    Refuse(name, input::Show(*list), ", needs a list");
  } else if (list->Size() < least) {
    Refuse(name, "a list of ", list->Size(), ", needs one for each of ", least, " layers");
  } else {
    return {list->Begin(), list->End()};
  }
  return {};
}

void Settings::Assume(const std::string& sentence) {
  if (std::ranges::count(assumptions_, sentence) == 0) assumptions_.push_back(sentence);
}

}  // namespace kvcache::config
