#include "model/config/mixers.h"

#include <algorithm>

namespace kvcache::config {
namespace {

int64_t ShareOf(Settings& settings, const MixerInputs& inputs, int64_t whole, const char* what) {
  if (whole % inputs.ranks != 0) {
    settings.Refuse("tensor_parallel", inputs.ranks, ", needs a divisor of a recurrent layer's ",
                    whole, " ", what);
  }
  return std::max<int64_t>(whole / inputs.ranks, 1);
}

// Where there are fewer than ranks, each rank has a copy of one.
int64_t ShareOrCopyOf(Settings& settings, const MixerInputs& inputs, int64_t whole,
                      const char* what) {
  return inputs.ranks % whole == 0 ? 1 : ShareOf(settings, inputs, whole, what);
}

int64_t PastInputs(Settings& settings, std::string_view kernel) {
  const Json* value = settings.Find(kernel);
  return value != nullptr ? settings.Number(kernel, *value, 2, kMaxSize) - 1
                          : settings.Size(kernel);
}

int64_t MambaChannels(Settings& settings) {
  if (settings.Has("mamba_d_ssm")) return settings.Size("mamba_d_ssm");
  return settings.Scaled(settings.Size("hidden_size"), "mamba_expand");
}

// Queries, keys and values go through one convolution.
State DeltaRule(Settings& settings, const MixerInputs& inputs, int64_t key_heads, int64_t key_dim,
                int64_t value_heads, int64_t value_dim) {
  const int64_t keys = ShareOf(settings, inputs, key_heads, "heads");
  const int64_t values = ShareOf(settings, inputs, value_heads, "heads");
  const int64_t past = PastInputs(settings, "linear_conv_kernel_dim");
  return {{inputs.model_dtype, {past, 2 * keys * key_dim + values * value_dim}},
          {inputs.state_dtype, {values, value_dim, key_dim}}};
}

}  // namespace

State Mamba1(Settings& settings, const MixerInputs& inputs) {
  const int64_t channels = ShareOf(settings, inputs, MambaChannels(settings), "channels");
  return {{inputs.model_dtype, {PastInputs(settings, "mamba_d_conv"), channels}},
          {inputs.state_dtype, {channels, settings.Size("mamba_d_state")}}};
}

State Mamba2(Settings& settings, const MixerInputs& inputs) {
  const int64_t all_heads = settings.Size("mamba_n_heads");
  const Json* given = settings.Find("mamba_d_head");
  const int64_t dim =
      given != nullptr && input::TextOf(*given) != "auto"
          ? settings.Size("mamba_d_head")
          : settings.Number("mamba_d_head", Json(MambaChannels(settings) / all_heads), 1, kMaxSize);
  const int64_t heads = ShareOf(settings, inputs, all_heads, "heads");
  const int64_t groups = ShareOrCopyOf(settings, inputs, settings.Size("mamba_n_groups"), "groups");
  const int64_t size = settings.Size("mamba_d_state");
  // B and C go through the convolution too.
  return {
      {inputs.model_dtype, {PastInputs(settings, "mamba_d_conv"), heads * dim + 2 * groups * size}},
      {inputs.state_dtype, {heads, dim, size}}};
}

State GatedDeltaNet(Settings& settings, const MixerInputs& inputs) {
  const int64_t key_heads = settings.Size("linear_num_key_heads");
  const int64_t key_dim = settings.Size("linear_key_head_dim");
  const int64_t value_heads = settings.Size("linear_num_value_heads");
  return DeltaRule(settings, inputs, key_heads, key_dim, value_heads,
                   settings.Size("linear_value_head_dim"));
}

State GatedDeltaNetWithNgrams(Settings& settings, const MixerInputs& inputs) {
  State state = GatedDeltaNet(settings, inputs);
  const std::span listed = settings.List("ple_layer_ids");
  if (std::ssize(listed) > kMaxLayers) {
    settings.Refuse("ple_layer_ids", "a list of ", listed.size(), ", needs at most ", kMaxLayers);
  } else if (std::ranges::any_of(listed, [&](const Json& item) {
               return settings.Number("ple_layer_ids", item, 1, kMaxLayers) == inputs.layer + 1;
             })) {
    const int64_t past_tokens = PastInputs(settings, "ngram_size");
    const int64_t dilated = PastInputs(settings, "ple_conv_kernel_size") * (past_tokens + 1);
    const int64_t channels = settings.Scaled(settings.Size("hidden_size"), "hc_count");
    state.insert(state.end() - 1,
                 {{inputs.model_dtype, {dilated, channels}}, {DType::kInt64, {past_tokens}}});
  }
  return state;
}

State KimiDeltaAttention(Settings& settings, const MixerInputs& inputs) {
  const int64_t heads = settings.Size("linear_num_heads");
  const int64_t dim = settings.Size("linear_head_dim");
  return DeltaRule(settings, inputs, heads, dim, heads, dim);
}

State LightningAttention(Settings& settings, const MixerInputs& inputs) {
  const int64_t heads = settings.Size("num_attention_heads");
  const int64_t dim = settings.Size("head_dim", settings.Size("hidden_size") / heads);
  return {{inputs.state_dtype, {ShareOf(settings, inputs, heads, "heads"), dim, dim}}};
}

State ShortConvolution(Settings& settings, const MixerInputs& inputs) {
  const int64_t channels = ShareOf(settings, inputs, settings.Size("hidden_size"), "channels");
  return {{inputs.model_dtype, {PastInputs(settings, "conv_L_cache"), channels}}};
}

// Of the keys, the values, the attention's output and the MLP's.
State InklingConvolutions(Settings& settings, const MixerInputs& inputs) {
  if (inputs.key_heads == 0)
    settings.Refuse("layer_types", "a layer with no attention, needs a hybrid one");
  const int64_t past = PastInputs(settings, "conv_kernel_size");
  const int64_t heads =
      ShareOrCopyOf(settings, inputs, std::max<int64_t>(inputs.key_heads, 1), "heads");
  const StateTensor keys{inputs.model_dtype, {past, heads * inputs.key_dim}};
  const StateTensor output{
      inputs.model_dtype,
      {past, ShareOf(settings, inputs, settings.Size("hidden_size"), "channels")}};
  return {keys, keys, output, output};
}

// Queries and keys go through two convolutions in a row, and half of each value is a token late.
State ZayaConvolutions(Settings& settings, const MixerInputs& inputs) {
  const int64_t past = PastInputs(settings, "cca_time0") + PastInputs(settings, "cca_time1");
  const int64_t dim = settings.Size("head_dim");
  const int64_t queries = ShareOf(settings, inputs, settings.Size("num_attention_heads"), "heads");
  const int64_t keys = ShareOf(settings, inputs, settings.Size("num_key_value_heads"), "heads");
  return {{inputs.model_dtype, {past, (queries + keys) * dim}},
          {inputs.model_dtype, {1, (keys * dim + 1) / 2}}};
}

State RgLru(Settings& settings, const MixerInputs& inputs) {
  const int64_t width = settings.Size("lru_width", settings.Size("hidden_size"));
  const int64_t channels = ShareOf(settings, inputs, width, "channels");
  return {{inputs.model_dtype, {PastInputs(settings, "conv1d_width"), channels}},
          {inputs.state_dtype, {channels}}};
}

// The last inputs of its two mixes, and then the numerator, the denominator and their exponent.
State Rwkv4(Settings& settings, const MixerInputs& inputs) {
  const int64_t hidden = settings.Size("hidden_size");
  const int64_t width = settings.Size("attention_hidden_size", hidden);
  const StateTensor last{inputs.model_dtype, {1, hidden}};
  const StateTensor sum{inputs.state_dtype, {ShareOf(settings, inputs, width, "channels")}};
  return {last, last, sum, sum, sum};
}

// The cell, its normaliser and their exponent.
State MatrixLstm(Settings& settings, const MixerInputs& inputs) {
  const int64_t all_heads = settings.Size("num_heads");
  const auto head_dim = [&](std::string_view factor) {
    const int64_t width = settings.Scaled(settings.Size("hidden_size"), factor);
    return settings.Number(factor, Json(width / all_heads), 1, kMaxSize);
  };
  const int64_t key_dim = head_dim("qk_dim_factor");
  const int64_t heads = ShareOf(settings, inputs, all_heads, "heads");
  return {{inputs.state_dtype, {heads, key_dim, head_dim("v_dim_factor")}},
          {inputs.state_dtype, {heads, key_dim}},
          {inputs.state_dtype, {heads, 1}}};
}

}  // namespace kvcache::config
