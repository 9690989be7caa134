#include "model/config.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "absl/strings/str_replace.h"
#include "errors.h"
#include "kvcache/model.h"

namespace kvcache::internal {
namespace {

using nlohmann::json;
using enum LayerKind;
using Names = std::initializer_list<const char*>;

constexpr int64_t kMaxLayers = 4096;
constexpr int64_t kMaxSize = int64_t{1} << 24;

std::string Show(const json& value) {
  if (value.is_structured()) return absl::StrCat("an ", value.type_name());
  return value.dump(-1, ' ', true, json::error_handler_t::replace).substr(0, 40);
}

const json* Find(const json& config, const char* name) {
  const auto found = config.find(name);
  return found == config.end() || found->is_null() ? nullptr : &*found;
}

// Tools write whole numbers as 32.0 and "32" too.
absl::StatusOr<int64_t> WholeNumber(const char* name, const json& value, int64_t least,
                                    int64_t most) {
  const json parsed =
      value.is_string() ? json::parse(value.get<std::string>(), nullptr, false) : json();
  const json& number = value.is_string() ? parsed : value;
  const double real = number.is_number() ? number.get<double>() : -1;
  if (real >= static_cast<double>(least) && real <= static_cast<double>(most) &&
      real == std::floor(real)) {
    return static_cast<int64_t>(real);
  }
  return Invalid(name, ": got ", Show(value), ", needs a whole number from ", least, " to ", most);
}

// The first of the names that is there. A fallback of 0 makes it required.
absl::StatusOr<int64_t> Size(const json& config, Names names, int64_t fallback = 0,
                             int64_t most = kMaxSize) {
  for (const char* name : names) {
    if (const json* value = Find(config, name)) return WholeNumber(name, *value, 1, most);
  }
  if (fallback > 0) return fallback;
  return Invalid(*names.begin(), ": got nothing, needs a number");
}

bool Is(const json& config, const char* name, const json& value) {
  const json* found = Find(config, name);
  return found != nullptr && !found->is_structured() && *found == value;
}

// A cache that left these out would serve hits that the model cannot use.
absl::Status RefuseOtherState(const json& config) {
  for (const auto& item : config.items()) {
    const std::string& key = item.key();
    if (item.value().is_null()) continue;
    if (key.starts_with("mamba_") || key.starts_with("ssm_") || key.starts_with("linear_conv_")) {
      return Invalid(key, ": got a model with recurrent layers, needs one with attention alone");
    }
    if (key == "global_head_dim" || key == "swa_head_dim" || key == "kv_source_layer_ids" ||
        (key == "per_layer_config" && !item.value().empty())) {
      return Invalid(key, ": got layers that no preset covers; list their groups yourself");
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<LayerKind> KindNamed(const json& name) {
  if (name == "full_attention" || name == "attention" || name == "deepseek_sparse_attention")
    return kFull;
  if (name == "sliding_attention" || name == "chunked_attention") return kSliding;
  if (name == "compressed_sparse_attention") return kCsa;
  if (name == "heavily_compressed_attention") return kHca;
  return Invalid("layer_types: got ", Show(name), ", needs a kind of attention that keeps keys");
}

absl::StatusOr<LayerKind> KindOfRatio(const json& value) {
  KVCACHE_ASSIGN_OR_RETURN(const int64_t ratio, WholeNumber("compress_ratios", value, 0, kMaxSize));
  if (ratio == 0 || ratio == 4 || ratio == 128)
    return ratio == 0 ? kSliding : ratio == 4 ? kCsa : kHca;
  return Invalid("compress_ratios: got ", ratio, ", needs 0, 4 or 128");
}

// Older files give the pattern by the model's type. Where it is not known, keeping all is safe.
absl::StatusOr<LayerKind> KindByPattern(const json& config, int64_t layer) {
  if (Is(config, "model_type", "deepseek_v4")) return layer >= 2 && layer % 2 == 1 ? kCsa : kHca;
  if (Find(config, "sliding_window") == nullptr || Is(config, "use_sliding_window", false))
    return kFull;
  if (Find(config, "sliding_window_pattern") != nullptr || Is(config, "model_type", "gemma2")) {
    KVCACHE_ASSIGN_OR_RETURN(const int64_t period, Size(config, {"sliding_window_pattern"}, 2));
    return (layer + 1) % period == 0 ? kFull : kSliding;
  }
  if (const json* first = Find(config, "max_window_layers");
      first != nullptr && Is(config, "use_sliding_window", true)) {
    KVCACHE_ASSIGN_OR_RETURN(const int64_t full,
                             WholeNumber("max_window_layers", *first, 0, kMaxSize));
    return layer < full ? kFull : kSliding;
  }
  for (const char* type : {"mistral", "mixtral", "phi3", "starcoder2"}) {
    if (Is(config, "model_type", type)) return kSliding;
  }
  return kFull;
}

absl::StatusOr<std::vector<LayerKind>> LayersOf(const json& config) {
  KVCACHE_ASSIGN_OR_RETURN(
      int64_t count,
      Size(config, {"num_hidden_layers", "n_layer", "n_layers", "num_layers"}, 0, kMaxLayers));
  if (const json* shared = Find(config, "num_kv_shared_layers")) {
    KVCACHE_ASSIGN_OR_RETURN(const int64_t borrowing,
                             WholeNumber("num_kv_shared_layers", *shared, 0, count - 1));
    count -= borrowing;
  }
  const bool named = Find(config, "layer_types") != nullptr;
  const char* list_name = named ? "layer_types" : "compress_ratios";
  const json* list = Find(config, list_name);
  // A list may go on to the layers that predict drafts.
  if (list != nullptr && (!list->is_array() || std::ssize(*list) < count)) {
    return Invalid(list_name, ": got ", Show(*list), " of ", list->size(),
                   ", needs one for each of ", count, " layers");
  }
  std::vector<LayerKind> layers(count);
  for (int64_t layer = 0; layer < count; ++layer) {
    KVCACHE_ASSIGN_OR_RETURN(layers[layer], list == nullptr ? KindByPattern(config, layer)
                                            : named         ? KindNamed((*list)[layer])
                                                            : KindOfRatio((*list)[layer]));
  }
  return layers;
}

absl::Status ReadHeads(const json& config, Architecture& model) {
  KVCACHE_ASSIGN_OR_RETURN(const int64_t queries,
                           Size(config, {"num_attention_heads", "n_head", "n_heads"}));
  KVCACHE_ASSIGN_OR_RETURN(model.heads,
                           Size(config, {"num_key_value_heads", "num_kv_heads"}, queries));
  if (Is(config, "multi_query", true) && !Is(config, "new_decoder_architecture", true))
    model.heads = 1;
  const absl::StatusOr<int64_t> hidden = Size(config, {"hidden_size", "n_embd", "d_model"});
  if (Find(config, "head_dim") == nullptr) KVCACHE_RETURN_IF_ERROR(hidden.status());
  KVCACHE_ASSIGN_OR_RETURN(model.dim, Size(config, {"head_dim"}, hidden.value_or(0) / queries));
  KVCACHE_ASSIGN_OR_RETURN(model.value_dim, Size(config, {"v_head_dim"}, model.dim));
  return absl::OkStatus();
}

absl::Status ReadLatent(const json& config, Architecture& model) {
  model.family = Architecture::Family::kLatent;
  KVCACHE_ASSIGN_OR_RETURN(const int64_t latent, Size(config, {"kv_lora_rank"}));
  KVCACHE_ASSIGN_OR_RETURN(const int64_t rope, Size(config, {"qk_rope_head_dim"}));
  model.dim = latent + rope;
  if (Find(config, "index_head_dim") == nullptr) return absl::OkStatus();
  KVCACHE_ASSIGN_OR_RETURN(model.indexer_dim, Size(config, {"index_head_dim"}));
  return absl::OkStatus();
}

absl::Status ReadCompressed(const json& config, Architecture& model) {
  constexpr int64_t kMaxRatio = 256;
  model.family = Architecture::Family::kCompressed;
  KVCACHE_ASSIGN_OR_RETURN(model.dim, Size(config, {"head_dim"}));
  KVCACHE_ASSIGN_OR_RETURN(model.indexer_dim, Size(config, {"index_head_dim"}, 128));
  const json* rates = Find(config, "compress_rates");
  const json& given = rates != nullptr ? *rates : config;
  KVCACHE_ASSIGN_OR_RETURN(
      model.csa_ratio,
      Size(given, {"compressed_sparse_attention", "compress_rate_csa"}, 4, kMaxRatio));
  KVCACHE_ASSIGN_OR_RETURN(
      model.hca_ratio,
      Size(given, {"heavily_compressed_attention", "compress_rate_hca"}, 128, kMaxRatio));
  return absl::OkStatus();
}

absl::StatusOr<json> Parse(std::string_view text) {
  if (std::ssize(text) > Model::kMaxConfigBytes) {
    return Invalid("config: got ", text.size(), " bytes, needs at most ", Model::kMaxConfigBytes);
  }
  try {
    // Python writes these, though JSON has none of them. No string that matters holds one.
    const std::string strict = absl::StrReplaceAll(
        std::string(text), {{"-Infinity", "null"}, {"Infinity", "null"}, {"NaN", "null"}});
    return json::parse(strict, nullptr, true, /*ignore_comments=*/true);
  } catch (const json::exception& error) {
    std::string cause = error.what();
    cause = cause.substr(cause.find("] ") + 2);
    return Invalid("config: got text that is not JSON: ",
                   cause.substr(0, cause.find("; last read")));
  }
}

}  // namespace

absl::StatusOr<Architecture> ReadConfig(std::string_view text) {
  KVCACHE_ASSIGN_OR_RETURN(const json whole, Parse(text));
  const json* nested = Find(whole, "text_config");
  const json& config = nested != nullptr ? *nested : whole;
  if (!config.is_object()) return Invalid("config: got ", Show(config), ", needs an object");
  KVCACHE_RETURN_IF_ERROR(RefuseOtherState(config));
  Architecture model;
  KVCACHE_ASSIGN_OR_RETURN(model.layers, LayersOf(config));
  const auto has = [&](LayerKind kind) { return std::ranges::count(model.layers, kind) > 0; };
  const bool compressed = has(kCsa) || has(kHca) || Is(config, "model_type", "deepseek_v4");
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
