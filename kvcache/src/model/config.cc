#include "model/config.h"

#include <algorithm>
#include <span>

#include "errors.h"
#include "kvcache/model.h"
#include "model/file_kind.h"
#include "model/json.h"

namespace kvcache::internal {
namespace {

using input::Find;
using input::Json;
using input::Show;
using input::TextOf;
using input::WholeNumber;
using enum LayerKind;
using Names = std::initializer_list<const char*>;

static_assert(Model::kMaxConfigBytes == input::kMaxJsonBytes);

constexpr int64_t kMaxModelLayers = 4096;
constexpr int64_t kMaxSize = int64_t{1} << 24;

// The first of the names that is there. A fallback of 0 makes it required.
absl::StatusOr<int64_t> Size(const Json& config, Names names, int64_t fallback = 0,
                             int64_t most = kMaxSize) {
  for (const char* name : names) {
    if (const Json* value = Find(config, name)) return WholeNumber(name, *value, 1, most);
  }
  if (fallback > 0) return fallback;
  return Invalid(*names.begin(), ": got nothing, needs a number");
}

absl::StatusOr<bool> Flag(const Json& config, const char* name, bool fallback) {
  const Json* value = Find(config, name);
  if (value == nullptr) return fallback;
  if (value->IsBool()) return value->IsTrue();
  const std::string_view text = TextOf(*value);
  const double number = value->IsNumber() ? value->GetDouble() : -1;
  if (number == 1 || text == "true" || text == "True") return true;
  if (number == 0 || text == "false" || text == "False") return false;
  return Invalid(name, ": got ", Show(*value), ", needs true or false");
}

bool IsType(const Json& config, Names types) {
  const Json* type = Find(config, "model_type");
  return type != nullptr &&
         std::ranges::any_of(types, [&](const char* name) { return TextOf(*type) == name; });
}

bool IsEmpty(const Json& value) {
  return value.IsNull() || (value.IsArray() && value.Empty()) ||
         (value.IsObject() && value.ObjectEmpty());
}

// A cache that left these out would serve hits that the model cannot use.
absl::Status RefuseOtherState(const Json& config) {
  constexpr std::string_view kRecurrentPrefixes[] = {"mamba_", "ssm_", "linear_conv_",
                                                     "conv_L_cache", "conv1d_width"};
  constexpr std::string_view kUnevenLayers[] = {
      "global_head_dim", "swa_head_dim",           "per_layer_config",
      "block_configs",   "cross_attention_layers", "sparse_attention_config"};
  const auto uncovered = [](std::string_view key) {
    return Invalid(key, ": got layers that no preset covers; list their groups yourself");
  };
  for (const Json::Member& member : input::MembersOf(config)) {
    const std::string_view key = TextOf(member.name);
    if (IsEmpty(member.value)) continue;
    if (std::ranges::any_of(kRecurrentPrefixes,
                            [&](auto start) { return key.starts_with(start); })) {
      return Invalid(key.substr(0, 40),
                     ": got a model with recurrent layers, needs one with attention alone");
    }
    if (std::ranges::count(kUnevenLayers, key) > 0) return uncovered(key);
  }
  // Its sliding layers have twice the heads, which no key says.
  if (IsType(config, {"mimo_v2_flash"})) return uncovered("model_type");
  return absl::OkStatus();
}

absl::StatusOr<LayerKind> KindNamed(const Json& config, const Json& value) {
  const std::string_view name = TextOf(value);
  if (name == "indexed_attention" && Find(config, "kv_lora_rank") != nullptr) return kFull;
  if (name == "full_attention" || name == "attention" || name == "deepseek_sparse_attention")
    return kFull;
  if (name == "sliding_attention" || name == "chunked_attention") return kSliding;
  if (name == "compressed_sparse_attention") return kCsa;
  if (name == "heavily_compressed_attention") return kHca;
  return Invalid("layer_types: got ", Show(value), ", needs a kind of attention that keeps keys");
}

absl::StatusOr<LayerKind> KindOfRatio(const Json& value) {
  KVCACHE_ASSIGN_OR_RETURN(const int64_t ratio, WholeNumber("compress_ratios", value, 0, kMaxSize));
  if (ratio == 0 || ratio == 4 || ratio == 128)
    return ratio == 0 ? kSliding : ratio == 4 ? kCsa : kHca;
  return Invalid("compress_ratios: got ", ratio, ", needs 0, 4 or 128");
}

// Older files give the pattern by the model's type. Where it is not known, keeping all is safe.
absl::StatusOr<LayerKind> KindByPattern(const Json& config, int64_t layer) {
  if (IsType(config, {"deepseek_v4"})) return layer >= 2 && layer % 2 == 1 ? kCsa : kHca;
  KVCACHE_ASSIGN_OR_RETURN(const bool slides, Flag(config, "use_sliding_window", true));
  if (!slides || Find(config, "sliding_window") == nullptr) return kFull;
  if (Find(config, "sliding_window_pattern") != nullptr ||
      IsType(config, {"gemma2", "gemma3_text"})) {
    KVCACHE_ASSIGN_OR_RETURN(const int64_t period, Size(config, {"sliding_window_pattern"},
                                                        IsType(config, {"gemma2"}) ? 2 : 6));
    return (layer + 1) % period == 0 ? kFull : kSliding;
  }
  if (const Json* first = Find(config, "max_window_layers");
      first != nullptr && Find(config, "use_sliding_window") != nullptr) {
    KVCACHE_ASSIGN_OR_RETURN(const int64_t full,
                             WholeNumber("max_window_layers", *first, 0, kMaxSize));
    return layer < full ? kFull : kSliding;
  }
  return IsType(config, {"mistral", "mixtral", "phi3", "starcoder2"}) ? kSliding : kFull;
}

absl::StatusOr<std::vector<LayerKind>> LayersOf(const Json& config) {
  KVCACHE_ASSIGN_OR_RETURN(
      int64_t count,
      Size(config, {"num_hidden_layers", "n_layer", "n_layers", "num_layers"}, 0, kMaxModelLayers));
  if (IsType(config, {"longcat_flash"}) && Find(config, "num_hidden_layers") == nullptr) {
    count *= 2;  // Each of its num_layers attends twice.
  }
  if (const Json* shared = Find(config, "num_kv_shared_layers")) {
    KVCACHE_ASSIGN_OR_RETURN(const int64_t borrowing,
                             WholeNumber("num_kv_shared_layers", *shared, 0, count - 1));
    count -= borrowing;
  }
  const bool named = Find(config, "layer_types") != nullptr;
  const char* list_name = named ? "layer_types" : "compress_ratios";
  const Json* list = Find(config, list_name);
  // A list may go on to the layers that predict drafts.
  if (const int64_t listed = list != nullptr && list->IsArray() ? list->Size() : 1;
      list != nullptr && (!list->IsArray() || listed < count)) {
    return Invalid(list_name, ": got ", Show(*list), " of ", listed, ", needs one for each of ",
                   count, " layers");
  }
  std::vector<LayerKind> layers(count);
  for (int64_t layer = 0; layer < count; ++layer) {
    KVCACHE_ASSIGN_OR_RETURN(layers[layer], list == nullptr ? KindByPattern(config, layer)
                                            : named ? KindNamed(config, list->Begin()[layer])
                                                    : KindOfRatio(list->Begin()[layer]));
  }
  return layers;
}

absl::StatusOr<int64_t> KeyHeadsOf(const Json& config, int64_t queries) {
  KVCACHE_ASSIGN_OR_RETURN(const bool one, Flag(config, "multi_query", false));
  KVCACHE_ASSIGN_OR_RETURN(const bool newer, Flag(config, "new_decoder_architecture", false));
  if (one && !newer) return 1;
  KVCACHE_ASSIGN_OR_RETURN(const bool grouped, Flag(config, "multi_query_attention", false));
  if (grouped) return Size(config, {"multi_query_group_num"});
  const Json* attention = Find(config, "attn_config");
  if (attention != nullptr && Find(*attention, "kv_n_heads") != nullptr) {
    return Size(*attention, {"kv_n_heads"});
  }
  return Size(
      config,
      {"num_key_value_heads", "num_kv_heads", "n_kv_heads", "n_head_kv", "num_attention_groups"},
      queries);
}

absl::StatusOr<int64_t> HeadDimOf(const Json& config, int64_t queries) {
  for (const char* name : {"head_dim", "kv_channels"}) {
    if (Find(config, name) != nullptr) return Size(config, {name});
  }
  // A text_config leaves out what equals its type's default.
  if (IsType(config, {"gemma", "gemma2", "gemma3_text", "gemma3n_text"})) return 256;
  KVCACHE_ASSIGN_OR_RETURN(const int64_t hidden,
                           Size(config, {"hidden_size", "n_embd", "d_model"}));
  return Size(config, {"head_dim"}, hidden / queries);
}

absl::Status ReadHeads(const Json& config, Architecture& model) {
  if (Find(config, "index_head_dim") != nullptr) {
    return Invalid("index_head_dim: got an indexer with no kv_lora_rank, which no preset covers");
  }
  KVCACHE_ASSIGN_OR_RETURN(const int64_t queries,
                           Size(config, {"num_attention_heads", "n_head", "n_heads"}));
  KVCACHE_ASSIGN_OR_RETURN(model.heads, KeyHeadsOf(config, queries));
  KVCACHE_ASSIGN_OR_RETURN(model.dim, HeadDimOf(config, queries));
  KVCACHE_ASSIGN_OR_RETURN(model.value_dim, Size(config, {"v_head_dim"}, model.dim));
  return absl::OkStatus();
}

absl::Status ReadLatent(const Json& config, Architecture& model) {
  model.family = Architecture::Family::kLatent;
  KVCACHE_ASSIGN_OR_RETURN(const int64_t latent, Size(config, {"kv_lora_rank"}));
  KVCACHE_ASSIGN_OR_RETURN(const int64_t rope, Size(config, {"qk_rope_head_dim"}));
  model.dim = latent + rope;
  if (Find(config, "index_head_dim") == nullptr) return absl::OkStatus();
  KVCACHE_ASSIGN_OR_RETURN(model.indexer_dim, Size(config, {"index_head_dim"}));
  return absl::OkStatus();
}

absl::Status ReadCompressed(const Json& config, Architecture& model) {
  constexpr int64_t kMaxRatio = 256;
  model.family = Architecture::Family::kCompressed;
  KVCACHE_ASSIGN_OR_RETURN(model.dim, Size(config, {"head_dim"}));
  KVCACHE_ASSIGN_OR_RETURN(model.indexer_dim, Size(config, {"index_head_dim"}, 128));
  const Json* rates = Find(config, "compress_rates");
  const Json& given = rates != nullptr ? *rates : config;
  KVCACHE_ASSIGN_OR_RETURN(
      model.csa_ratio,
      Size(given, {"compressed_sparse_attention", "compress_rate_csa"}, 4, kMaxRatio));
  KVCACHE_ASSIGN_OR_RETURN(
      model.hca_ratio,
      Size(given, {"heavily_compressed_attention", "compress_rate_hca"}, 128, kMaxRatio));
  return absl::OkStatus();
}

// Sets a flag in each layer that the list names.
absl::Status MarkSources(const Json& config, const char* name, bool SharingLayer::* flag,
                         std::vector<SharingLayer>& layers) {
  const Json* list = Find(config, name);
  if (list == nullptr || !list->IsArray()) {
    return Invalid(name, ": got ", list != nullptr ? Show(*list) : "nothing",
                   ", needs a list of layers");
  }
  for (const Json& item : list->GetArray()) {
    KVCACHE_ASSIGN_OR_RETURN(const int64_t layer,
                             WholeNumber(name, item, 0, std::ssize(layers) - 1));
    if (layers[layer].ratio == 0)
      return Invalid(name, ": got layer ", layer, ", which has no entries");
    layers[layer].*flag = true;
  }
  return absl::OkStatus();
}

absl::Status CheckSharing(std::span<const SharingLayer> layers) {
  SharingLayer writer;
  SharingLayer chooser;
  for (int index = 0; const SharingLayer& layer : layers) {
    if (layer.writes) writer = layer;
    if (layer.indexes) chooser = layer;
    if (layer.ratio != 0 && (writer.ratio != layer.ratio || chooser.ratio != layer.ratio)) {
      return Invalid(writer.ratio != layer.ratio ? "kv" : "index",
                     "_source_layer_ids: got no source of ratio ", layer.ratio, " for layer ",
                     index, ", needs one at or before it");
    }
    if (layer.indexes && !writer.indexes) {
      return Invalid("index_source_layer_ids: got layer ", index,
                     ", but its entries' layer writes no keys for an indexer");
    }
    ++index;
  }
  return absl::OkStatus();
}

absl::StatusOr<Architecture> ReadSharedEntries(const Json& config) {
  Architecture model{.family = Architecture::Family::kSharedEntries};
  KVCACHE_ASSIGN_OR_RETURN(const int64_t count,
                           Size(config, {"num_hidden_layers", "n_layers"}, 0, kMaxModelLayers));
  const Json* ratios = Find(config, "compress_ratios");
  if (ratios == nullptr || !ratios->IsArray() || ratios->Size() < count) {
    return Invalid("compress_ratios: got ", ratios != nullptr ? Show(*ratios) : "nothing",
                   " beside kv_source_layer_ids, needs one for each of ", count, " layers");
  }
  model.layers.assign(count, kSliding);
  model.sharing.resize(count);
  for (int64_t layer = 0; layer < count; ++layer) {
    KVCACHE_ASSIGN_OR_RETURN(model.sharing[layer].ratio,
                             WholeNumber("compress_ratios", ratios->Begin()[layer], 0, 2));
  }
  KVCACHE_RETURN_IF_ERROR(
      MarkSources(config, "kv_source_layer_ids", &SharingLayer::writes, model.sharing));
  KVCACHE_RETURN_IF_ERROR(
      MarkSources(config, "index_source_layer_ids", &SharingLayer::indexes, model.sharing));
  KVCACHE_RETURN_IF_ERROR(CheckSharing(model.sharing));
  KVCACHE_ASSIGN_OR_RETURN(model.dim, Size(config, {"head_dim"}));
  KVCACHE_ASSIGN_OR_RETURN(model.indexer_dim, Size(config, {"index_head_dim"}, 128));
  KVCACHE_ASSIGN_OR_RETURN(model.window, Size(config, {"sliding_window", "window_size"}));
  return model;
}

absl::StatusOr<input::JsonDocument> Parse(std::string_view bytes) {
  KVCACHE_RETURN_IF_ERROR(input::RefuseOtherKinds(bytes, "JSON"));
  return input::ParseObject(bytes);
}

}  // namespace

absl::StatusOr<Architecture> ReadConfig(std::string_view bytes) {
  const absl::StatusOr<input::JsonDocument> whole = Parse(bytes);
  if (!whole.ok()) return Prefixed(whole.status(), "config: ");
  const Json* nested = Find(*whole, "text_config");
  const Json& config = nested != nullptr ? *nested : *whole;
  if (!config.IsObject()) return Invalid("text_config: got ", Show(config), ", needs an object");
  KVCACHE_RETURN_IF_ERROR(RefuseOtherState(config));
  if (const Json* sources = Find(config, "kv_source_layer_ids");
      sources != nullptr && !IsEmpty(*sources)) {
    return ReadSharedEntries(config);
  }
  Architecture model;
  KVCACHE_ASSIGN_OR_RETURN(model.layers, LayersOf(config));
  const auto has = [&](LayerKind kind) { return std::ranges::count(model.layers, kind) > 0; };
  const bool compressed = has(kCsa) || has(kHca) || IsType(config, {"deepseek_v4"});
  if (compressed && has(kFull)) {
    return Invalid("layer_types: got full attention beside compressed, which no preset covers");
  }
  if (compressed || has(kSliding)) {
    KVCACHE_ASSIGN_OR_RETURN(
        model.window, Size(config, {"sliding_window", "window_size", "attention_chunk_size"}));
  }
  KVCACHE_RETURN_IF_ERROR(compressed                                ? ReadCompressed(config, model)
                          : Find(config, "kv_lora_rank") != nullptr ? ReadLatent(config, model)
                                                                    : ReadHeads(config, model));
  return model;
}

}  // namespace kvcache::internal
