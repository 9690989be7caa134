#include "model/config.h"

#include <algorithm>

#include "absl/strings/numbers.h"
#include "model/config/entries.h"
#include "model/config/layer_kinds.h"
#include "model/config/mixers.h"
#include "model/config/patterns.h"
#include "model/config/rows.h"
#include "model/config/sharing.h"
#include "model/config/unread_keys.h"
#include "model/config/words.h"
#include "model/file_kind.h"

namespace kvcache::config {
namespace {

using input::Find;
using input::Show;
using input::TextOf;
using internal::Invalid;

static_assert(Model::kMaxConfigBytes == input::kMaxJsonBytes);

constexpr Family kUnknownFamily{.pattern = {.rule = GuessedKinds}};

// The language model's object, with what it takes from those around it.
struct TextModel {
  const Json* object = nullptr;
  const Json* type = nullptr;
  const Json* dtype = nullptr;
  const Json* drafts = nullptr;
};

// The key under which a multimodal model has its language model, or empty.
std::string_view NestingKeyIn(const Json& object) {
  if (Find(object, "text_config") != nullptr) return "text_config";
  if (Find(object, "num_hidden_layers") != nullptr) return {};
  std::string_view found;
  AnyWord("llm_config language_config language_model_config lm_config thinker_config",
          [&](std::string_view key) {
            if (Find(object, key) != nullptr) found = key;
            return !found.empty();
          });
  return found;
}

absl::StatusOr<TextModel> TextModelIn(const Json& whole) {
  TextModel model{&whole};
  while (true) {
    const Json& object = *model.object;
    if (const Json* type = Find(object, "model_type"); IsOn(type)) {
      if (const std::string_view why = WhyRefused(TextOf(*type)); !why.empty()) {
        return Invalid("model_type: got ", Show(*type), ", which ", why,
                       "; needs a decoder whose cache is its own tokens'");
      }
      model.type = type;
    }
    for (const std::string_view key : {"torch_dtype", "dtype"}) {
      if (const Json* dtype = Find(object, key)) model.dtype = dtype;
    }
    if (const Json* drafts = Find(object, "mtp_config")) model.drafts = drafts;
    const std::string_view key = NestingKeyIn(object);
    if (key.empty()) return model;
    model.object = Find(object, key);
    if (!model.object->IsObject()) {
      return Invalid(key, ": got ", Show(*model.object), ", needs an object");
    }
  }
}

const Family* FamilyIn(const TextModel& model) {
  const Json* classes = Find(*model.object, "architectures");
  if (IsOn(classes) && classes->IsArray()) {
    if (const Family* family = FamilyOf(TextOf(*classes->Begin()))) return family;
  }
  return model.type != nullptr ? FamilyOf(TextOf(*model.type)) : nullptr;
}

void SetCommonDefaults(const CommonSizes& sizes, Settings& settings) {
  const std::pair<std::string_view, int64_t> defaults[] = {
      {"num_hidden_layers", sizes.num_hidden_layers},
      {"hidden_size", sizes.hidden_size},
      {"num_attention_heads", sizes.num_attention_heads},
      {"num_key_value_heads", sizes.num_key_value_heads},
      {"head_dim", sizes.head_dim},
      {"max_position_embeddings", sizes.max_position_embeddings}};
  for (const auto& [name, size] : defaults) {
    if (size > 0) settings.SetDefault(name, size);
  }
}

DType DTypeOf(const TextModel& model, Settings& settings) {
  if (model.dtype == nullptr) return DType::kBf16;
  std::string_view name = TextOf(*model.dtype);
  if (name.starts_with("torch.")) name.remove_prefix(name.find('.') + 1);
  if (HasWord("float16 fp16 half", name)) return DType::kFp16;
  if (HasWord("float32 fp32 float", name)) return DType::kFp32;
  if (!HasWord("bfloat16 bf16 auto", name)) {
    settings.Refuse("dtype", Show(*model.dtype), ", needs bfloat16, float16 or float32");
  }
  return DType::kBf16;
}

// For each layer, the object that has its own keys, or null.
std::vector<const Json*> OverridesOf(Settings& settings, size_t layers) {
  constexpr std::string_view kKey = "per_layer_config";
  std::vector<const Json*> overrides(layers);
  if (settings.Covers("n_heads_in_group")) {
    const std::span blocks = settings.List("block_configs");
    for (size_t layer = 0; layer < std::min(layers, blocks.size()); ++layer) {
      overrides[layer] = Find(blocks[layer], "attention");
    }
  }
  const Json* by_layer = settings.Find(kKey);
  if (!IsOn(by_layer)) return overrides;
  if (!by_layer->IsObject()) settings.Refuse(kKey, Show(*by_layer), ", needs an object");
  for (const Json::Member& member : input::MembersOf(*by_layer)) {
    size_t layer = 0;
    if (!absl::SimpleAtoi(std::string(TextOf(member.name)), &layer) || !member.value.IsObject()) {
      settings.Refuse(kKey, Show(member.value), " under ", Show(member.name),
                      ", needs an object under a layer's number");
    } else if (layer < layers) {
      overrides[layer] = &member.value;
    }
  }
  return overrides;
}

class Reader {
 public:
  Reader(const TextModel& text, const Family* family, const ModelOptions& options)
      : text_(text),
        family_(family != nullptr ? *family : kUnknownFamily),
        options_(options),
        settings_(*text.object, family_.keys, family != nullptr) {
    SetCommonDefaults(family_.sizes, settings_);
    const std::string why =
        text.type == nullptr
            ? "The config has no model_type"
            : "The model_type " + internal::Escaped(Show(*text.type)) + " is not known";
    settings_.Guess(why + ", so it was read by the general rules.");
  }

  absl::StatusOr<Architecture> Read() {
    Architecture model = IsOn(settings_.Find("kv_source_layer_ids"))
                             ? ReadSharedEntries(settings_, options_.draft_layers)
                             : ReadLayers();
    // A sign explains more than the missing key that it may have led to.
    std::set<std::string_view> unread;
    for (const Json* object : objects_) {
      KVCACHE_RETURN_IF_ERROR(RefuseSigns(*object, settings_, family_));
      CollectUnread(*object, settings_, unread);
    }
    if (!settings_.known() && text_.type != nullptr && NamesRecurrence(TextOf(*text_.type))) {
      return Invalid("model_type: got ", Show(*text_.type),
                     ", a sign of recurrent layers; needs one whose state is known");
    }
    KVCACHE_RETURN_IF_ERROR(settings_.status());
    if (!unread.empty()) settings_.Assume(NotUnderstood(unread));
    model.assumptions = settings_.assumptions();
    return model;
  }

 private:
  Architecture ReadLayers() {
    Kinds kinds = KindsOf(settings_, family_);
    const size_t main_layers = kinds.size();
    const bool compressed =
        HasAny(kinds, {kCsa, kHca}) || HasAny(family_.pattern.letters, {kCsa, kHca});
    if (options_.draft_layers) {
      kinds += DraftKindsOf(settings_, family_, text_.drafts, std::ssize(kinds),
                            compressed ? kSliding : family_.draft);
    }
    if (compressed) return ReadCompressed(settings_, kinds);
    if (HasAny(kinds, {kCsa, kHca})) {
      settings_.Refuse("layer_types", "compressed draft layers, needs compressed main ones too");
    }

    Architecture model;
    const std::vector<const Json*> overrides = OverridesOf(settings_, kinds.size());
    for (size_t layer = 0; layer < kinds.size(); ++layer) {
      settings_.Override(overrides[layer]);
      if (overrides[layer] != nullptr) {
        objects_.push_back(overrides[layer]);
        SettleOwnWindow(settings_, *overrides[layer], kinds[layer]);
      }
      model.layers.push_back(LayerOf(kinds[layer], static_cast<int64_t>(layer)));
    }
    settings_.Override(nullptr);
    ShareAmongLayers(settings_, kinds, std::span(model.layers).first(main_layers));
    if (std::ranges::all_of(model.layers, [](const Layer& one) { return one == Layer{}; })) {
      settings_.Refuse("layer_types", "no layer with a cache, needs at least one");
    }
    return model;
  }

  Layer LayerOf(char kind, int64_t index) {
    Layer layer;
    MixerInputs inputs{
        .state_dtype = options_.state_dtype, .ranks = options_.tensor_parallel, .layer = index};
    if (Attends(kind)) {
      const Rows rows = RowsOf(settings_, kind, index);
      layer = {.rows = rows, .indexer = IndexerOf(settings_, kind, rows)};
      inputs.key_heads = rows.heads;
      inputs.key_dim = rows.dim;
    }
    if (Recurs(kind) && family_.mixer != nullptr) {
      inputs.model_dtype = DTypeOf(text_, settings_);
      layer.state = family_.mixer(settings_, inputs);
    }
    return layer;
  }

  const TextModel& text_;
  const Family& family_;
  const ModelOptions& options_;
  Settings settings_;
  std::vector<const Json*> objects_{text_.object};  // All whose keys were in force.
};

absl::StatusOr<input::JsonDocument> Parse(std::string_view bytes) {
  KVCACHE_RETURN_IF_ERROR(input::RefuseOtherKinds(bytes, "JSON"));
  return input::ParseObject(bytes);
}

}  // namespace

absl::StatusOr<Architecture> Read(std::string_view bytes, const ModelOptions& options) {
  const absl::StatusOr<input::JsonDocument> whole = Parse(bytes);
  if (!whole.ok()) return internal::Prefixed(whole.status(), "config: ");
  KVCACHE_ASSIGN_OR_RETURN(const TextModel text, TextModelIn(*whole));
  return Reader(text, FamilyIn(text), options).Read();
}

}  // namespace kvcache::config
