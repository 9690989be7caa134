#pragma once

// The state of each kind of recurrent layer, on one rank. The inputs of its convolutions come
// first, each as [kernel - 1, channels]. Shapes and shares are those that vLLM's kernels take.

#include "kvcache/model.h"
#include "model/config/settings.h"

namespace kvcache::config {

struct MixerInputs {
  DType model_dtype = DType::kBf16;
  DType state_dtype = DType::kFp32;
  int64_t ranks = 1;
  int64_t layer = 0;
  int64_t key_heads = 0;  // Of the layer's attention, if it has any.
  int64_t key_dim = 0;
};

using State = std::vector<StateTensor>;

State Mamba1(Settings& settings, const MixerInputs& inputs);
State Mamba2(Settings& settings, const MixerInputs& inputs);
State GatedDeltaNet(Settings& settings, const MixerInputs& inputs);
// Some of Qwen4's layers also embed n-grams, and convolve those.
State GatedDeltaNetWithNgrams(Settings& settings, const MixerInputs& inputs);
State KimiDeltaAttention(Settings& settings, const MixerInputs& inputs);
State LightningAttention(Settings& settings, const MixerInputs& inputs);
State ShortConvolution(Settings& settings, const MixerInputs& inputs);
State InklingConvolutions(Settings& settings, const MixerInputs& inputs);
State ZayaConvolutions(Settings& settings, const MixerInputs& inputs);
State RgLru(Settings& settings, const MixerInputs& inputs);
State Rwkv4(Settings& settings, const MixerInputs& inputs);
State MatrixLstm(Settings& settings, const MixerInputs& inputs);

}  // namespace kvcache::config
