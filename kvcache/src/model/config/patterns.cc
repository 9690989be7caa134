#include "model/config/patterns.h"

#include <algorithm>

namespace kvcache::config {
namespace {

template <class KindAt>
Kinds EachLayer(int64_t layers, const KindAt& kind_at) {
  Kinds kinds(layers, kFull);
  for (int64_t layer = 0; layer < layers; ++layer) kinds[layer] = kind_at(layer);
  return kinds;
}

Kinds EveryNth(int64_t period, char nth, char others, int64_t layers) {
  return EachLayer(layers, [&](int64_t layer) { return (layer + 1) % period == 0 ? nth : others; });
}

// From a list with a 0 or a 1 for each layer. Empty without one.
Kinds FromFlags(Settings& settings, std::string_view key, char zero, char one, int64_t layers) {
  if (!IsOn(settings.Find(key))) return {};
  const std::span flags = settings.List(key, layers);
  return EachLayer(flags.empty() ? 0 : layers, [&](int64_t layer) {
    return settings.Number(key, flags[layer], 0, 1) == 1 ? one : zero;
  });
}

// Gives a kind to the layers that a list names, counting from `first`. It may go on to drafts.
Kinds WithListed(Settings& settings, std::string_view key, char kind, Kinds kinds,
                 int64_t first = 0) {
  for (const Json& item : settings.List(key)) {
    const int64_t layer = settings.Number(key, item, first, kMaxLayers) - first;
    if (layer < std::ssize(kinds)) kinds[layer] = kind;
  }
  return kinds;
}

Kinds ByRope(Settings& settings, char with_rope, char without, int64_t layers) {
  const int64_t period = settings.Size("no_rope_layer_interval", 4);
  // In spite of its name, the list has a 1 for each layer that has RoPE.
  const Kinds listed = FromFlags(settings, "no_rope_layers", without, with_rope, layers);
  return listed.empty() ? EveryNth(period, without, with_rope, layers) : listed;
}

Kinds ByPeriodAndOffset(Settings& settings, char attending, int64_t layers) {
  const int64_t period = settings.Size("attn_layer_period");
  const int64_t offset = settings.Count("attn_layer_offset", 0, period - 1);
  return EachLayer(
      layers, [&](int64_t layer) { return layer % period == offset ? attending : kRecurrent; });
}

// Each further pass through a loop has caches of its own, after those of the first.
void AppendPasses(Settings& settings, std::string_view key, int64_t passes, const Kinds& loop,
                  Kinds& kinds) {
  if (std::ssize(kinds) + (passes - 1) * std::ssize(loop) > kMaxLayers) {
    settings.Refuse(key, "loops that make over ", kMaxLayers, " layers, needs at most that");
    return;
  }
  for (int64_t pass = 1; pass < passes; ++pass) kinds += loop;
}

}  // namespace

Kinds FromLetters(Settings& settings, std::string_view letters, std::string_view period,
                  int64_t layers) {
  const size_t open = letters.find('(');
  const size_t close = letters.find(')');
  Kinds repeat(letters.substr(open + 1, close - open - 1));
  const Json* given = period.empty() ? nullptr : settings.Find(period);
  if (const std::string_view text = given != nullptr ? input::TextOf(*given) : "";
      !text.empty() && text.find_first_not_of("LG") == std::string_view::npos) {
    // EXAONE spells the repeat out, in local and global layers.
    repeat =
        EachLayer(std::ssize(text), [&](int64_t at) { return text[at] == 'L' ? kSliding : kFull; });
  } else if (given != nullptr) {
    const int64_t length = std::min(settings.Size(period), kMaxLayers + 1);
    repeat = repeat.front() == kFull ? kFull + Kinds(length - 1, repeat.back())
                                     : Kinds(length - 1, repeat.front()) + repeat.back();
  }
  Kinds kinds(letters.substr(0, open));
  while (std::ssize(kinds) < layers) kinds += repeat;
  kinds.resize(layers);
  if (close + 1 < letters.size()) kinds.back() = letters.back();
  return kinds;
}

// Where nothing says which layers slide, keeping every token is safe.
Kinds GuessedKinds(Settings& settings, int64_t layers) {
  if (settings.Flag("use_sliding_window", true) && settings.Has("sliding_window")) {
    if (settings.Has("sliding_window_pattern")) {
      settings.Guess(
          "The last layer of each sliding_window_pattern is taken to be full attention, "
          "and the others to slide.");
      return FromLetters(settings, "(SF)", "sliding_window_pattern", layers);
    }
    if (settings.Has("max_window_layers") && settings.Has("use_sliding_window")) {
      settings.Guess("The layers from max_window_layers on are taken to slide, as in Qwen2.");
      return Qwen2Kinds(settings, layers);
    }
  }
  settings.Guess("No key gives the layers' kinds, so each is taken to be full attention.");
  return FromLetters(settings, "(F)", "", layers);
}

Kinds Qwen2Kinds(Settings& settings, int64_t layers) {
  const int64_t full = settings.Count("max_window_layers", layers);
  return EachLayer(layers, [&](int64_t layer) { return layer < full ? kFull : kSliding; });
}

Kinds Qwen2MoeKinds(Settings& settings, int64_t layers) {
  const int64_t end = settings.Count("max_window_layers", 0);
  return EachLayer(layers,
                   [&](int64_t layer) { return layer < end && layer % 2 == 0 ? kSliding : kFull; });
}

Kinds Cohere2MoeKinds(Settings& settings, int64_t layers) {
  const int64_t dense = settings.Count("first_k_dense_replace", 0, layers);
  const int64_t dense_period = settings.Size("prefix_dense_sliding_window_pattern", 1);
  return EveryNth(dense_period, kFull, kSliding, dense) +
         EveryNth(settings.Size("sliding_window_pattern", 4), kFull, kSliding, layers - dense);
}

Kinds Llama4Kinds(Settings& settings, int64_t layers) {
  return ByRope(settings, settings.Has("attention_chunk_size") ? kChunked : kFull, kFull, layers);
}

Kinds SmolLm3Kinds(Settings& settings, int64_t layers) {
  return ByRope(settings, kFull, kSliding, layers);
}

Kinds MimoKinds(Settings& settings, int64_t layers) {
  const Kinds listed = FromFlags(settings, "hybrid_layer_pattern", kFull, kSliding, layers);
  return listed.empty() ? FromLetters(settings, "F(SSSSFS)", "", layers) : listed;
}

Kinds MuseKinds(Settings& /*settings*/, int64_t layers) {
  return EachLayer(layers,
                   [&](int64_t layer) { return (layers - 1 - layer) % 4 == 0 ? kFull : kSliding; });
}

Kinds MiniMaxM3Kinds(Settings& settings, int64_t layers) {
  Kinds listed = FromFlags(settings, "sparse_attention_freq", kFull, kIndexed, layers);
  if (listed.empty()) return FromLetters(settings, "(F)", "", layers);
  const Kinds without_values =
      FromFlags(settings, "sparse_disable_index_value", kFull, kIndexed, layers);
  for (size_t layer = 0; layer < without_values.size(); ++layer) {
    if (listed[layer] == kIndexed && without_values[layer] != kIndexed) {
      settings.Refuse("sparse_disable_index_value", "an indexer with values in layer ", layer,
                      ", needs one with keys alone");
    }
  }
  return listed;
}

Kinds JambaKinds(Settings& settings, int64_t layers) {
  return ByPeriodAndOffset(settings, kFull, layers);
}

Kinds ZambaKinds(Settings& settings, int64_t layers) {
  return ("RRH" + ByPeriodAndOffset(settings, kFullAndRecurrent, layers)).substr(0, layers);
}

Kinds BambaKinds(Settings& settings, int64_t layers) {
  return WithListed(settings, "attn_layer_indices", kFull, Kinds(layers, kRecurrent));
}

Kinds Lfm2Kinds(Settings& settings, int64_t layers) {
  const char others = settings.Has("full_attn_idxs") ? kRecurrent : kFull;
  return WithListed(settings, "full_attn_idxs", kFull, Kinds(layers, others));
}

Kinds KimiLinearKinds(Settings& settings, int64_t layers) {
  constexpr std::string_view kKey = "linear_attn_config.kda_layers";
  return settings.Has(kKey) ? WithListed(settings, kKey, kRecurrent, Kinds(layers, kFull), 1)
                            : FromLetters(settings, "R(RRRF)", "", layers);
}

Kinds InklingKinds(Settings& settings, int64_t layers) {
  if (!settings.Has("local_layer_ids")) return FromLetters(settings, "(WWWWWH)", "", layers);
  return WithListed(settings, "local_layer_ids", kSlidingAndRecurrent,
                    Kinds(layers, kFullAndRecurrent));
}

Kinds OlmoHybridKinds(Settings& settings, int64_t layers) {
  return FromLetters(settings, layers < 4 ? "(R)F" : "(RRRF)", "", layers);
}

void EndWithFullLayer(Settings& /*settings*/, Kinds& kinds) { kinds.back() = kFull; }

void IndexFullLayers(Settings& /*settings*/, Kinds& kinds) {
  std::ranges::replace(kinds, kFull, kIndexed);
}

// Their keys belong to the image, and not to any token.
void DropCrossAttention(Settings& settings, Kinds& kinds) {
  if (settings.Has("cross_attention_layers")) {
    kinds = WithListed(settings, "cross_attention_layers", kNoCache, kinds);
    return;
  }
  for (size_t layer = 3; layer < std::min<size_t>(kinds.size(), 40); layer += 5)
    kinds[layer] = kNoCache;
}

void ApplyBlockConfigs(Settings& settings, Kinds& kinds) {
  const std::span blocks = settings.List("block_configs", std::ssize(kinds));
  for (size_t layer = 0; layer < std::min(kinds.size(), blocks.size()); ++layer) {
    settings.Override(input::Find(blocks[layer], "attention"));
    if (settings.Flag("no_op", false) || settings.Flag("replace_with_linear", false)) {
      kinds[layer] = kNoCache;
    } else if (IsOn(settings.Find("window_length"))) {
      // Its own code slides there, and vLLM does not.
      settings.Refuse("block_configs", "a window_length in layer ", layer, ", needs none");
    }
  }
  settings.Override(nullptr);
}

void AttendTwice(Settings& settings, Kinds& kinds) {
  if (!settings.Has("num_layers")) return;  // Then the count is already one of attentions.
  kinds.assign(2 * settings.Size("num_layers", 0, kMaxLayers / 2), kFull);
}

void UnrollHrm(Settings& settings, Kinds& kinds) {
  if (settings.Has("num_layers_per_stack")) return;  // Then the count is already unrolled.
  const int64_t passes =
      settings.Size("H_cycles", 0, kMaxLayers) * (settings.Size("L_cycles", 0, kMaxLayers) + 1);
  AppendPasses(settings, "H_cycles", passes, Kinds(kinds), kinds);
}

void UnrollDory(Settings& settings, Kinds& kinds) {
  // Its files may count each layer's attention and MLP apart.
  const int64_t step = HasAny(kinds, {kNoCache}) ? 2 : 1;
  const int64_t blocks = std::ssize(kinds);
  const int64_t first = std::min(settings.Count("n_input_layers", 8), blocks);
  const int64_t rest = std::max<int64_t>(blocks - first - settings.Count("n_output_layers", 8), 0);
  const int64_t looped = settings.Count("n_recurrent_layers", rest, blocks - first);
  kinds = EachLayer((blocks + step - 1) / step, [&](int64_t layer) { return kinds[layer * step]; });
  const Json* mode = settings.Find("recurrent_kv_cache_mode");
  if (mode != nullptr && input::TextOf(*mode) == "last_loop") return;
  AppendPasses(settings, "n_recurrent_loops", settings.Size("n_recurrent_loops", 0, kMaxLayers),
               kinds.substr(first / step, looped / step), kinds);
}

void UnrollInkling(Settings& settings, Kinds& kinds) {
  const int64_t end = settings.Count("loop_layer_index_end", 0, std::ssize(kinds));
  const int64_t start = settings.Count("loop_layer_index_start", 0, end);
  AppendPasses(settings, "loop_num_passes", settings.Size("loop_num_passes", 0, kMaxLayers),
               kinds.substr(start, end - start), kinds);
}

void DoubleSlidingHeads(Settings& settings, Kinds& /*kinds*/) {
  settings.Derive("swa_num_key_value_heads", 2 * settings.Size("num_key_value_heads"));
}

// Zamba's attention reads the embedding beside the hidden state.
void DoubleHeadWidth(Settings& settings, Kinds& /*kinds*/) {
  const int64_t hidden = settings.Size("hidden_size");
  settings.Derive("head_dim", 2 * hidden / settings.Size("num_attention_heads"));
}

void HalveLocalAttention(Settings& settings, Kinds& /*kinds*/) {
  settings.Derive("sliding_window", settings.Count("local_attention", 0) / 2);
}

void DeriveOlmoMixer(Settings& settings, Kinds& /*kinds*/) {
  const int64_t heads = settings.Size("num_attention_heads");
  settings.Derive("linear_num_key_heads", heads);
  settings.Derive("linear_num_value_heads", heads);
  const int64_t key_width = 3 * settings.Size("hidden_size") / 4;
  settings.Derive("linear_key_head_dim", key_width / settings.Size("linear_num_key_heads"));
  settings.Derive("linear_value_head_dim", 2 * settings.Size("linear_key_head_dim"));
}

}  // namespace kvcache::config
