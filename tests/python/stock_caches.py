"""Runs a small model of any type that Transformers has, and describes the cache that it builds."""

import copy
import dataclasses
import math

import torch
import transformers
from transformers.models.auto import modeling_auto

CAUSAL_TYPES = sorted(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)

# Sizes differ from each other, so that a reader that takes one for another is caught.
_SMALL = {
    9: "num_hidden_layers n_layer n_layers num_layers num_blocks",
    64: "hidden_size n_embd d_model emb_dim embedding_dim word_embed_proj_dim",
    4: """num_attention_heads n_head n_heads num_heads attention_heads swa_num_attention_heads
        swa_num_key_value_heads linear_num_value_heads n_routed_experts num_experts
        num_local_experts moe_num_experts zero_expert_num n_mamba_heads""",
    2: """num_key_value_heads linear_num_key_heads num_experts_per_tok moe_k moe_topk
        num_experts_per_token index_n_heads index_num_heads num_kv_shared_layers n_groups
        mamba_n_groups mamba_ngroups""",
    1: "n_group topk_group first_k_dense_replace",
    32: """head_dim kv_channels dim_head intermediate_size moe_intermediate_size ffn_dim dff
        ffn_hidden_size expert_ffn_hidden_size shared_intermediate_size q_lora_rank o_lora_rank
        shared_expert_intermediate_size moe_shared_expert_intermediate_size intermediate_size_mlp
        dense_intermediate_size vocab_size_per_layer_input vocab_size dim_ff""",
    16: """qk_rope_head_dim linear_head_dim linear_key_head_dim mamba_head_dim mamba_d_head
        hidden_size_per_layer_input chunk_size mamba_chunk_size block_size""",
    8: "mamba_n_heads mamba_num_heads rotary_dim linear_num_heads",
    12: "mamba_d_state ssm_state_size state_size sliding_window sliding_window_size window_size",
    24: """qk_nope_head_dim v_head_dim linear_value_head_dim attention_chunk_size local_attention
        attention_window_size""",
    48: "kv_lora_rank index_head_dim swa_head_dim",
    128: "mamba_d_ssm",
    5: "max_window_layers conv_L_cache",
}
_SMALL_SIZES = {key: size for size, keys in _SMALL.items() for key in keys.split()}

_SLIDES = {"use_sliding_window": True, "sliding_window": 12}
_WINDOW = {"sliding_window": 12}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
_GEMMA4 = {"global_head_dim": 48, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
_QWEN4 = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 48,
    "indexer_budget": 8,
    "indexer_compress_ratio": 2,
}
_NGRAMS = {"ple_layer_ids": [2], "ple_embed_dim": 32, "ngram_vocab_size_base": 50}

# What a type needs to run at these sizes, or to have each of its kinds of layer.
_CHANGES = {
    "bailing_hybrid": {
        "num_experts": 4,
        "n_group": 1,
        "linear_num_heads": 4,
        "layer_group_size": 3,
    },
    "bamba": {"attn_layer_indices": [1, 5]},
    "cohere2_moe": {"first_k_dense_replace": 2},
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [6, 6, 4],
            }
        }
    },
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 64, "hidden_size": 64},
    },
    "deepseek_v2": {"num_experts_per_tok": 2},
    "doge": _WINDOW,
    "dory": {"n_input_layers": 2, "n_output_layers": 3, "n_recurrent_layers": 4},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "dots3_note_text": {
        "swa_kv_lora_rank": 80,
        "swa_q_lora_rank": 16,
        "swa_head_dim": 40,
        "swa_qk_nope_head_dim": 24,
        "swa_num_attention_heads": 2,
        "swa_num_key_value_heads": 2,
    },
    "falcon_mamba": {"intermediate_size": 128},
    "gemma3n_text": {"intermediate_size": 32},
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4 | {"attention_k_eq_v": False},
    "git": {"vision_config": _TOWER | {"num_hidden_layers": 1}},
    "glm_moe_dsa": {"index_topk_freq": 4, "index_skip_topk_offset": 3},
    "gpt_neo": {"attention_types": [[["global", "local"], 4], [["local"], 1]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention", "mamba"] * 3},
    "helium": {"head_dim": 16},
    "hrm_text": {"num_hidden_layers": 2, "num_layers_per_stack": None},
    "hunyuan_v1_dense": {"head_dim": 32},
    "hunyuan_v1_moe": {"head_dim": 32},
    "inkling2_loop_text": {
        "loop_layer_index_start": 3,
        "loop_layer_index_end": 6,
        "n_layers_per_attn_res_block": 3,
    },
    "kolibri1_1": {"num_hidden_layers": 20},
    "lfm2": {"full_attn_idxs": [2, 5]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention", "conv"] * 3},
    "minimax_m3_vl_text": {"sparse_attention_config": {"sparse_attention_freq": [0, 1, 1] * 3}},
    "ministral": {"head_dim": 32},
    "ministral3": _WINDOW,
    "mixtral": _WINDOW,
    "mllama_text_model": {"cross_attention_layers": [3, 7]},
    "nemotron": {"num_key_value_heads": 2},
    "nemotron_h": {"hybrid_override_pattern": "M-M*EM*"},
    "phi3": _WINDOW,
    "phi4_multimodal": _WINDOW
    | {
        "vision_config": _TOWER | {"num_hidden_layers": 1},
        "audio_config": _TOWER
        | {
            "num_blocks": 1,
            "nemo_conv_channels": 16,
            "ext_pw_out_channel": 16,
            "depthwise_separable_out_channel": 16,
        },
    },
    "phimoe": _WINDOW,
    "qwen2": _SLIDES,
    "qwen2_moe": _SLIDES,
    "qwen3": _SLIDES,
    "qwen3_moe": _SLIDES,
    "qwen4_exp_text": _QWEN4 | _NGRAMS,
    "qwen4_moe_text": _QWEN4 | _NGRAMS,
    "qwen4_text": _QWEN4,
    "smollm3": _SLIDES,
    "starcoder2": _WINDOW,
    "xlstm": {"hidden_size": 256, "embedding_dim": 256},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attn_layer_period": 3, "attn_layer_offset": 1},
    "zamba2": {"layers_block_type": ["mamba", "hybrid", "mamba"] * 3},
    "zaya": {"num_experts_per_tok": 1},
}


@dataclasses.dataclass
class Layer:
    rows: tuple | None = None  # Heads, key width, and value width or None.
    window: int | None = None
    chunked: bool = False
    indexer: int | None = None
    state: tuple = ()  # The size of each tensor.


def default_config(kind):
    return type(transformers.AutoConfig.for_model(kind).get_text_config(decoder=True))()


def small_settings(kind):
    """A small config.json, which leaves all else to the type's defaults."""
    default = default_config(kind)
    values = default.to_dict()
    settings = {key: size for key, size in _SMALL_SIZES.items() if type(values.get(key)) is int}
    if "kv_lora_rank" in settings:
        settings |= {"num_key_value_heads": 4, "head_dim": 16}
    elif "num_key_value_heads" not in values:
        settings["num_key_value_heads"] = 2  # Which the model ignores, and so must the reader.
    settings |= {key: 0 for key in values if key.endswith("token_id")}
    if "is_decoder" in values:
        settings["is_decoder"] = True
    return {"model_type": default.model_type} | settings | _CHANGES.get(default.model_type, {})


def small_config(kind):
    settings = copy.deepcopy(small_settings(kind))
    del settings["model_type"]
    return type(default_config(kind))(**settings)


def _tensors(held):
    """Transformers has a layer's states as a tensor, a sequence or a dict, by version and model."""
    if isinstance(held, dict):
        held = list(held.values())
    if isinstance(held, list | tuple):
        return [tensor for one in held for tensor in _tensors(one)]
    return [held] if torch.is_tensor(held) and held.numel() > 0 else []


def _state_of(cached, config):
    sizes = []
    for index, inputs in enumerate(_tensors(getattr(cached, "conv_states", None))):
        # Most keep the newest input too, which the next step does not need.
        exact = config.model_type == "zaya" or (config.model_type.startswith("qwen4") and index > 0)
        sizes.append(math.prod(inputs.shape[:-1]) * (inputs.shape[-1] - (not exact)))
    return (*sizes, *(one.numel() for one in _tensors(getattr(cached, "recurrent_states", None))))


def _layer_of(cached, config, index):
    layer = Layer(state=_state_of(cached, config))
    for keys in _tensors(getattr(cached, "keys", None)):
        layer.rows = (keys.shape[1], keys.shape[-1], cached.values.shape[-1])
        layer.window = getattr(cached, "sliding_window", None)
        layer.chunked = (getattr(config, "layer_types", None) or [])[index:][:1] == [
            "chunked_attention"
        ]
        if config.model_type == "deepseek_v4":
            layer.rows = (*layer.rows[:2], None)
        elif (
            keys.shape[1] == 1 and "kv_lora_rank" in config.to_dict()
        ):  # The latent, and RoPE's part.
            layer.rows = (1, sum(layer.rows[1:]), None)
        elif "kv_lora_rank" in config.to_dict():  # Expanded for each head, which we never keep.
            layer.rows = (1, config.kv_lora_rank + config.qk_rope_head_dim, None)
    if config.model_type != "deepseek_v4":  # Whose compressors test_hf_v4.py checks.
        for keys in _tensors(getattr(cached, "compressed_states", None)):
            layer.indexer = keys.shape[-1]
    return layer


def stock_layers(kind):
    """What each layer of the small model has cached after a few tokens."""
    config = small_config(kind)
    torch.manual_seed(0)
    name = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[kind]
    if type(config) in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING:
        model = transformers.AutoModelForCausalLM.from_config(config)
    else:
        model = getattr(transformers, name)(config)
    given = {}
    if kind == "recurrent_gemma":  # It does not return its cache.
        given["cache"] = transformers.DynamicCache(config=config)
    with torch.no_grad():
        output = model.eval()(torch.ones(1, 3, dtype=torch.long), use_cache=True, **given)
    if kind == "rwkv":
        state = tuple(tensor[..., 0].numel() for tensor in output.state)
        return [Layer(state=state) for _ in range(output.state[0].shape[-1])]
    held = given | dict(output)
    cache = held["cache"]
    if kind == "xlstm":
        return [Layer(state=tuple(map(torch.numel, one))) for one in cache.rnn_state.values()]
    cache = getattr(cache, "self_attention_cache", cache)
    layers = [_layer_of(cached, config, index) for index, cached in enumerate(cache.layers)]
    for index, state in enumerate(getattr(cache, "linear_cache", ())):
        layers += [Layer() for _ in range(index + 1 - len(layers))]
        layers[index].state += tuple(map(torch.numel, _tensors(state)))
    if kind == "recurrent_gemma" and not layers[0].state:  # Older versions keep it in the model.
        for layer, block in zip(layers, model.model.layers, strict=True):
            if hasattr(mixer := block.temporal_block, "rg_lru"):
                layer.state = (mixer.conv1d_state.numel(), mixer.rg_lru.recurrent_states.numel())
    return layers
