#include "model/config/unread_keys.h"

#include "absl/strings/ascii.h"
#include "model/config/words.h"

namespace kvcache::config {
namespace {

constexpr size_t kShownKeyBytes = 40;

// Each list here is of phrases: whole words of a key, in a row. With + between them, several
// phrases must all be there.
constexpr std::string_view kRecurrent =
    "mamba mamba2 ssm rwkv recurrent rnn lru lstm xlstm mlstm kda gdn gla deltanet delta_net "
    "delta_rule lightning retention hyena conv conv1d sconv shortconv d_state state_size mixer "
    "linear+attn linear+attention linear+head linear+heads hybrid+pattern hybrid+layer "
    "hybrid+layers attn_layer_indices attn_layer_idx attn_layer_period full_attention_interval "
    "full_attn_idxs layer_group_size block_types mb_per_layer";
constexpr std::string_view kLooped =
    "loop loops looped recurrence recurrences recursion recursions recursive cycles ut_steps "
    "num_passes repeats repeat+layer repeat+layers";
constexpr std::string_view kShared =
    "use_cla yoco share+kv shared+kv sharing+kv reuse+kv source+kv share+layer share+layers "
    "shared+layer shared+layers sharing+layer sharing+layers reuse+layer reuse+layers "
    "source+layer source+layers share+attention shared+attention share+attn shared+attn "
    "share+cache shared+cache shared+block shared+blocks cross_layer mem_blocks";
constexpr std::string_view kCross = "cross_attention cross_attn is_encoder_decoder";
constexpr std::string_view kUneven = "block_configs sparse_attention_config skip";

// A key with one of these is about another part of the model, whatever else it says.
constexpr std::string_view kOtherParts =
    "vision visual vit image img video audio speech mm spatial temporal patch projector resampler "
    "perceiver moe expert experts router mlp ffn embedding embeddings bias dropout pdrop norm "
    "layernorm eps epsilon rope rotary theta scale scaling multiplier quant quantization";

constexpr std::string_view kAboutTheCache =
    "window sliding swa kv key_value head_dim attention_chunk layer_types attention_types "
    "compress sparse_attention sparse_config indexer_types d_state state_size conv_l_cache";

constexpr std::string_view kHarmless =
    "id ids token tokens vocab tokenizer version architectures auto_map name_or_path model_type "
    "dtype act activation initializer init intermediate inner tie use_cache output return "
    "pretraining_tp topk top_k top_p n_group ep_size scoring dense softcapping logit logits loss "
    "temperature penalty beams beam do_sample early_stopping ngram max_length min_length "
    "typical_p id2label label2id torchscript task summary gradient_checkpointing flash "
    "implementation is_decoder q_lora_rank o_lora_rank o_groups alibi seq_len seq_length "
    "n_positions n_ctx bf16 fp16 fp32 swiglu";

// Keys that the reader understands, and may have had no need of.
constexpr std::string_view kUnderstood =
    "num_hidden_layers hidden_size num_attention_heads num_key_value_heads head_dim v_head_dim "
    "qk_head_dim qk_nope_head_dim q_head_dim kv_lora_rank sliding_window use_sliding_window "
    "max_window_layers sliding_window_pattern _sliding_window_pattern max_position_embeddings "
    "num_mtp_modules mtp_transformer_layers mtp_layer_types index_n_heads multi_query_group_num "
    "new_decoder_architecture swa_num_attention_heads attention_k_eq_v num_kv_shared_layers";

// A key in lower case, with _ before and after each word.
class KeyWords {
 public:
  explicit KeyWords(std::string_view key)
      : text_(absl::StrCat("_", std::string(key.substr(0, kJudgedBytes)), "_")) {
    absl::AsciiStrToLower(&text_);
    std::ranges::replace(text_, '-', '_');
  }

  bool Match(std::string_view list) const {
    return AnyWord(list, [&](std::string_view phrases) {
      while (!phrases.empty()) {
        if (!Has(TakeWord(phrases, "+"))) return false;
      }
      return true;
    });
  }

 private:
  static constexpr size_t kJudgedBytes = 128;

  bool Has(std::string_view phrase) const {
    for (size_t at = text_.find(phrase, 1); at != std::string::npos;
         at = text_.find(phrase, at + 1)) {
      if (text_[at - 1] == '_' && text_[at + phrase.size()] == '_') return true;
    }
    return false;
  }

  std::string text_;
};

template <class Visit>
void ForEachUnread(const Json& object, Settings& settings, const Visit& visit) {
  for (const Json::Member& member : input::MembersOf(object)) {
    const std::string_view key = input::TextOf(member.name);
    if (IsOn(&member.value) && !settings.WasRead(key)) visit(key, member.value);
  }
}

// Null if the key is no sign.
const char* LayersSignedBy(std::string_view key, const Json& value, const Family& family) {
  const KeyWords words(key);
  const bool mixes = family.mixer != nullptr;
  if (!mixes && (key.starts_with("mamba_") || key.starts_with("ssm_"))) return "recurrent";
  if (HasWord(kUneven, key)) return "uneven";
  if (words.Match(kOtherParts)) return nullptr;
  if (!mixes && words.Match(kRecurrent)) return "recurrent";
  if (words.Match(kLooped) && (!value.IsNumber() || value.GetDouble() != 1)) return "looped";
  if (words.Match(kShared)) return "shared";
  return words.Match(kCross) ? "cross-attention" : nullptr;
}

void MarkUnderstood(Settings& settings) {
  AnyWord(kUnderstood, [&](std::string_view key) {
    settings.Find(key);
    return false;
  });
}

}  // namespace

absl::Status RefuseSigns(const Json& object, Settings& settings, const Family& family) {
  MarkUnderstood(settings);
  absl::Status status;
  ForEachUnread(object, settings, [&](std::string_view key, const Json& value) {
    const char* layers = status.ok() ? LayersSignedBy(key, value, family) : nullptr;
    if (layers == nullptr) return;
    status = internal::Invalid(key.substr(0, kShownKeyBytes), ": got a sign of ", layers,
                               " layers, needs a model_type that is known to have them; "
                               "or list the groups yourself");
  });
  return status;
}

void CollectUnread(const Json& object, Settings& settings, std::set<std::string_view>& keys) {
  MarkUnderstood(settings);
  ForEachUnread(object, settings, [&](std::string_view key, const Json& /*value*/) {
    const KeyWords words(key);
    if (words.Match(kOtherParts)) return;
    if (words.Match(kAboutTheCache) || (!settings.known() && !words.Match(kHarmless))) {
      keys.insert(key.substr(0, kShownKeyBytes));
    }
  });
}

std::string NotUnderstood(const std::set<std::string_view>& keys) {
  constexpr size_t kShownKeys = 32;
  std::string names;
  for (size_t shown = 0; const std::string_view key : keys) {
    if (shown == kShownKeys) {
      absl::StrAppend(&names, " and ", keys.size() - shown, " more");
      break;
    }
    absl::StrAppend(&names, shown++ == 0 ? "" : ", ", internal::Escaped(key));
  }
  return "These keys were not understood, and are taken to leave the cache as it is: " + names +
         ".";
}

bool NamesRecurrence(std::string_view type) {
  const std::string name = absl::AsciiStrToLower(std::string(type));
  return KeyWords(type).Match("gla gsa kda ssm") ||
         AnyWord("mamba rwkv retnet hgrn deltanet delta_net hyena lstm recurrent linear_attn",
                 [&](std::string_view part) { return name.find(part) != std::string::npos; });
}

}  // namespace kvcache::config
