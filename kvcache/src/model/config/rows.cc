#include "model/config/rows.h"

#include "model/config/kinds.h"

namespace kvcache::config {
namespace {

// A key, and those that come before it in sliding layers and in the others.
struct KeyByKind {
  std::string_view any;
  std::string_view sliding;
  std::string_view global{};
};

constexpr KeyByKind kKeyHeads{"num_key_value_heads", "swa_num_key_value_heads",
                              "global_num_key_value_heads"};
constexpr KeyByKind kHeadDim{"head_dim", "swa_head_dim", "global_head_dim"};
constexpr KeyByKind kValueDim{"v_head_dim", "swa_v_head_dim"};
constexpr KeyByKind kLatentDim{"kv_lora_rank", "swa_kv_lora_rank"};
constexpr KeyByKind kRopeDim{"qk_rope_head_dim", "swa_qk_rope_head_dim"};

std::string_view KeyFor(Settings& settings, const KeyByKind& key, char kind) {
  const std::string_view own = Slides(kind) ? key.sliding : key.global;
  if (own.empty() || (settings.known() && !settings.Covers(own))) return key.any;
  // Transformers turns those keys into per_layer_config, which then has the last word.
  return settings.Has(own) && !settings.Has("per_layer_config") ? own : key.any;
}

int64_t KeyHeadsOf(Settings& settings, char kind, int64_t layer) {
  if (settings.Flag("multi_query", false) && !settings.Flag("new_decoder_architecture", false)) {
    return 1;
  }
  if (settings.Flag("multi_query_attention", false)) return settings.Size("multi_query_group_num");
  if (settings.Has("attn_config.kv_n_heads")) return settings.Size("attn_config.kv_n_heads");
  if (const Json* type = settings.Find("attn_config.attn_type");
      type != nullptr && input::TextOf(*type) == "multiquery_attention") {
    return 1;
  }
  if (settings.Has("n_heads_in_group")) {
    const int64_t queries = settings.Size("num_attention_heads");
    return queries / settings.Size("n_heads_in_group", 0, queries);
  }
  std::string_view key = KeyFor(settings, kKeyHeads, kind);
  if (key == kKeyHeads.global && !settings.Flag("attention_k_eq_v", true)) key = kKeyHeads.any;
  if (settings.Has("num_key_value_heads_per_layer")) key = "num_key_value_heads_per_layer";
  const Json* heads = settings.Find(key);
  if (heads == nullptr) {
    settings.Guess("No key gives the KV heads, so each query head is taken to have its own.");
    return settings.Size("num_attention_heads");
  }
  if (!heads->IsArray()) return settings.Size(key);
  const std::span each = settings.List(key, layer + 1);
  return each.empty() ? 1 : settings.Number(key, each[layer], 1, kMaxSize);
}

int64_t HeadDimOf(Settings& settings, char kind) {
  const std::string_view key = KeyFor(settings, kHeadDim, kind);
  if (settings.Has(key)) return settings.Size(key);
  settings.Guess(
      "No key gives a head's width, so it is taken to be the hidden size over the "
      "query heads.");
  const int64_t queries = settings.Size("num_attention_heads");
  return settings.Size(key, settings.Size("hidden_size") / queries);
}

double RealIn(const Json& object, std::string_view key, double fallback) {
  const Json* value = input::Find(object, key);
  return value != nullptr && value->IsNumber() ? value->GetDouble() : fallback;
}

// Files differ on whether max_position_embeddings already counts RoPE's scaling, so it takes the
// longer reading.
bool SpansContext(Settings& settings, int64_t tokens) {
  const Json* given = settings.Find("max_position_embeddings");
  const Json stated = given != nullptr ? input::AsInteger(*given) : Json();
  if (!stated.IsInt64() || stated.GetInt64() < 1 || tokens < stated.GetInt64()) return false;
  const auto extends = [&](const Json& rope) {
    return RealIn(rope, "factor", 1) *
               RealIn(rope, "original_max_position_embeddings", stated.GetDouble()) >
           static_cast<double>(tokens);
  };
  for (const std::string_view key :
       {"rope_scaling", "rope_parameters", "rope_parameters.full_attention",
        "rope_parameters.sliding_attention", "rope_parameters.chunked_attention"}) {
    if (const Json* rope = settings.Find(key); rope != nullptr && extends(*rope)) return false;
  }
  return true;
}

std::optional<Window> WindowOf(Settings& settings, char kind) {
  if (!Slides(kind) && kind != kChunked) return std::nullopt;
  const bool has_chunk = settings.Has("attention_chunk_size");
  Window window;
  if (kind != kChunked) {
    const bool by_chunk = has_chunk && !settings.Has("sliding_window");
    window.tokens = settings.Size(by_chunk ? "attention_chunk_size" : "sliding_window");
  } else if (has_chunk || !settings.Has("sliding_window")) {
    window = {.tokens = settings.Size("attention_chunk_size"), .chunked = true};
  } else {
    // Rnj-1 writes its chunks so.
    settings.Assume(
        "Chunked layers have a sliding_window and no attention_chunk_size, so they are taken to "
        "see the chunk before their own too, and keep a window of two chunks.");
    window.tokens = 2 * settings.Size("sliding_window");
  }
  return SpansContext(settings, window.tokens) ? std::nullopt : std::optional(window);
}

}  // namespace

Rows RowsOf(Settings& settings, char kind, int64_t layer) {
  Rows rows{.window = WindowOf(settings, kind)};
  if (settings.Has(kLatentDim.any) && settings.Flag("use_mla", true)) {
    if (!settings.Covers(kLatentDim.any)) {
      settings.Assume("With kv_lora_rank, each token is taken to keep one latent row, as in MLA.");
    }
    const std::string_view rope = KeyFor(settings, kRopeDim, kind);
    rows.dim = settings.Size(KeyFor(settings, kLatentDim, kind));
    rows.dim += settings.Has(rope) ? settings.Count(rope, 0) : settings.Size(rope);
    return rows;
  }
  rows.heads = KeyHeadsOf(settings, kind, layer);
  rows.dim = HeadDimOf(settings, kind);
  // Those of DeepSeek's models that have no latent write 0.
  const int64_t value_dim = settings.Count(KeyFor(settings, kValueDim, kind), 0);
  rows.value_dim = value_dim > 0 ? value_dim : rows.dim;
  return rows;
}

std::optional<Rows> IndexerOf(Settings& settings, char kind, const Rows& rows) {
  const bool latent = rows.value_dim == 0;
  if (!latent && !settings.Covers("index_head_dim")) {
    if (settings.Has("index_head_dim")) {
      settings.Refuse(
          "index_head_dim",
          "an indexer with no kv_lora_rank, needs a model_type that is known to have one");
    } else if (kind == kIndexed && !settings.Covers("index_layers")) {
      settings.Refuse("layer_types", "\"indexed_attention\", needs a kv_lora_rank beside it");
    }
    return std::nullopt;
  }
  if (kind != kIndexed && (kind != kFull || !latent)) return std::nullopt;
  // Where use_dsa is an architecture's key, a list that it has saved says what it means.
  const bool literal = settings.Covers("use_dsa") && settings.Has("per_layer_config");
  if (!settings.Flag("use_dsa", kind == kIndexed || !literal)) return std::nullopt;
  if (!settings.Has("index_head_dim")) return std::nullopt;
  // An indexer that pools its keys has a gate beside each.
  const bool pools = settings.Covers("index_kpool") && settings.Has("index_kpool");
  return Rows{.heads = pools ? 2 : 1, .dim = settings.Size("index_head_dim")};
}

}  // namespace kvcache::config
