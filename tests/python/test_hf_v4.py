"""Transformers' DeepSeek-V4, small and with random weights, judges the V4 preset and read path."""

import dataclasses
import functools
from typing import NamedTuple

import pytest
import torch
import transformers
from transformers import masking_utils
from transformers.models.deepseek_v4 import modeling_deepseek_v4

import kvcache
from kvcache.hf._model import cache_argument

PREFILL = 141
DECODE_STEPS = 300
LAYERS = {
    "sliding_attention": ("window",),
    "compressed_sparse_attention": ("window", "csa", "indexer"),
    "heavily_compressed_attention": ("window", "hca"),
}
RATIOS = {"csa": 4, "indexer": 4, "hca": 128}


class Step(NamedTuple):
    """By (layer, name): what the projections gave, and what the stock cache then held. By layer:
    the indexer's query and weights, its choice, and attention's query and output."""

    tokens: int
    kv: dict
    gate: dict
    held: dict
    index: dict
    chosen: dict
    query: dict
    out: dict


def small_model():
    # Heads, ratios and the window keep their real sizes.
    config = transformers.DeepseekV4Config(
        num_hidden_layers=4,
        layer_types=[*LAYERS, "compressed_sparse_attention"],
        mlp_layer_types=["moe"] * 4,
        vocab_size=100,
        hidden_size=64,
        num_attention_heads=2,
        q_lora_rank=16,
        o_groups=1,
        o_lora_rank=16,
        moe_intermediate_size=16,
        n_routed_experts=2,
        num_experts_per_tok=1,
        index_n_heads=16,
        index_topk=8,
        hc_sinkhorn_iters=2,
        initializer_range=0.2,
    )
    torch.manual_seed(0)
    model = transformers.DeepseekV4Model(config).eval().requires_grad_(False)
    # These start as zeros and ones, which would hide a mistake in their use.
    for name, weight in model.named_parameters():
        if name.endswith(("position_bias", "sinks")):
            weight.normal_()
        elif name.endswith("kv_norm.weight"):
            weight.uniform_(0.5, 1.5)
    return model


def modules_of(model):
    """The module that makes each cache's rows, by (layer, name)."""
    modules = {}
    for layer, kind in enumerate(model.config.layer_types):
        module = model.layers[layer].self_attn
        for name in LAYERS[kind]:
            if name != "window":
                module = module.indexer if name == "indexer" else module.compressor
            modules[layer, name] = module
    return modules


def held_by(stock, layer, name):
    own = stock.layers[layer]
    if name == "window":
        return own.keys[0, 0].clone()
    # Later releases renamed it, and keep a place for the unfinished entry.
    entries = own.compressed_kv if hasattr(own, "compressed_kv") else own.compressed_states
    rows = entries["indexer" if name == "indexer" else "compressor"][0]
    return rows[: stock.get_seq_length() // RATIOS[name]].clone()


@pytest.fixture(scope="module")
def judge():
    model = small_model()
    modules, steps = modules_of(model), []

    def record(field, site):
        return lambda _, __, rows: getattr(steps[-1], field).update({site: rows[0]})

    def record_index(layer, scorer, inputs):
        weights = scorer.weights_proj(inputs[2]) * scorer.weights_scaling * scorer.softmax_scale
        steps[-1].index[layer] = inputs[0][0], weights[0]

    def attend_and_record(module, query, *arguments, **options):
        out, weights = modeling_deepseek_v4.eager_attention_forward(
            module, query, *arguments, **options
        )
        steps[-1].query[module.layer_idx] = query[0].transpose(0, 1)
        steps[-1].out[module.layer_idx] = out[0].clone()
        return out, weights

    for site, module in modules.items():
        module.kv_proj.register_forward_hook(record("kv", site))
        if site[1] != "window":
            module.gate_proj.register_forward_hook(record("gate", site))
        if site[1] == "indexer":
            module.register_forward_hook(record("chosen", site[0]))
            module.scorer.register_forward_pre_hook(functools.partial(record_index, site[0]))
    transformers.AttentionInterface.register("recorded", attend_and_record)
    transformers.AttentionMaskInterface.register("recorded", masking_utils.eager_mask)
    model.config._attn_implementation = "recorded"
    stock = transformers.DynamicCache(config=model.config)
    for tokens in [PREFILL] + [1] * DECODE_STEPS:
        steps.append(Step(tokens, *({} for _ in Step._fields[1:])))
        model(torch.randint(100, (1, tokens)), **cache_argument(model, stock), use_cache=True)
        steps[-1].held.update({site: held_by(stock, *site) for site in modules})
    return model, steps


def write(cache, plan, batch, model, site, step):
    """What a server does with one layer's projections."""
    module, (_, name) = modules_of(model)[site], site
    layer, group = dataclasses.astuple(plan.site_of(*site))
    kind = getattr(module, "rope_layer_type", "compress")
    positions = torch.arange(PREFILL + DECODE_STEPS)[None]
    tables = model.rotary_emb(step.kv[site], positions, layer_type=kind)
    # Later releases repeat each of the 32 angles.
    tables = [table[0, :, :: table.shape[2] // 32].contiguous() for table in tables]
    options = {
        "norm_weight": module.kv_norm.weight.to(cache.device),
        "norm_epsilon": model.config.rms_norm_eps,
        "rope": tuple(table.to(cache.device) for table in tables),
        "faults": cache.faults,
    }
    kv = step.kv[site].to(cache.device)
    if name == "window":
        slots = batch.groups[group].slots
        cache.store(layer, slots, kv, group=group, positions=batch.positions, **options)
        return
    state_layer, state_group = dataclasses.astuple(plan.site_of(site[0], f"{name}_state"))
    kvcache.compress_store(
        cache.groups[group].keys,
        cache.pages(layer, group=group),
        batch.groups[group].page_table,
        kv,
        step.gate[site].to(cache.device),
        state=(
            cache.groups[state_group].keys,
            cache.pages(state_layer, group=state_group),
            batch.groups[state_group].page_table,
        ),
        offsets=batch.offsets,
        starts=batch.starts,
        unsettled=batch.unsettled,
        ratio=cache.groups[group].ratio,
        overlap=name != "hca",
        bias=module.position_bias.to(cache.device),
        **options,
    )


def test_the_small_model_has_the_presets_groups(judge):
    def groups(plan):
        return {named.name: dataclasses.replace(named.group, layers=1) for named in plan.groups}

    small = kvcache.Model.from_config(judge[0].config)
    assert groups(small) == groups(kvcache.Model.preset("deepseek-v4-flash"))


def read(cache, plan, batch, model, layer, step, dtype):
    """Attention's output over the model's own choice of entries, and which of them we chose too."""
    sources, shared = [kvcache.CacheSource(plan.site_of(layer, "window"))], None
    names = LAYERS[model.config.layer_types[layer]]

    def pages_of(name):
        site = plan.site_of(layer, name)
        return cache.groups[site.group].keys, cache.pages(site), batch.groups[site.group].page_table

    if "hca" in names:
        sources.append(kvcache.CacheSource(plan.site_of(layer, "hca")))
    if "csa" in names:
        seen = {"lengths": batch.lengths, "offsets": batch.offsets, "ratio": RATIOS["csa"]}
        heads, weights = (tensor.to(cache.device) for tensor in step.index[layer])
        scores = kvcache.index_scores(*pages_of("indexer"), heads.to(dtype), weights, **seen)
        ours = kvcache.top_slots(*pages_of("csa"), scores, model.config.index_topk, **seen)
        theirs = kvcache.slots_of(*pages_of("csa"), step.chosen[layer].to(cache.device))
        shared = (theirs[:, :, None] == ours[:, None]).any(2)[theirs >= 0]
        sources.append(kvcache.CacheSource(plan.site_of(layer, "csa"), slots=theirs))
    query = step.query[layer].to(cache.device, dtype)
    sinks = model.layers[layer].self_attn.sinks.to(cache.device)
    return cache.attend_sources(sources, batch, query, sink_logits=sinks), shared


# Bounds on the worst row's error and on the output's, and the least share of the model's choices.
@pytest.mark.parametrize(
    ("format", "indexer_format", "row_bound", "out_bound", "least_shared"),
    [
        ("fp32", "fp32", 1e-5, 1e-5, 1),
        (None, None, 0.04, 0.04, 0.96),
        ("dsv41_fp8", "fp8", 0.04, 0.04, 0.96),
        ("nvfp4_refined", "nvfp4_refined", 0.04, 0.04, 0.96),
        ("nvfp4", "mxfp4", 0.17, 0.14, 0.86),
        ("dsv4_nvfp4", "fp8_pow2", 0.12, 0.14, 0.96),
        ("dsv41_fp4", "mxfp4", 0.17, 0.14, 0.86),
    ],
)
def test_we_hold_choose_and_attend_as_the_model_does_at_every_step(
    judge, device, format, indexer_format, row_bound, out_bound, least_shared
):
    """With -s it prints each format's figures. Quantized pages get bf16 queries, as in a server."""
    model, steps = judge
    plan = kvcache.Model.from_config(model.config, format=format, indexer_format=indexer_format)
    # Too few pages for all 441 tokens, so windows and state must give theirs back.
    groups = []
    for group in (named.group for named in plan.groups):
        rows = 320 if group.window else 512 // group.ratio
        groups.append(dataclasses.replace(group, num_pages=-(-rows // group.keys.rows_per_page)))
    cache = kvcache.Cache(groups, device=device, library="torch")
    sequence = cache.add_sequence()
    dtype = torch.float32 if format == "fp32" else torch.bfloat16
    outs, shared = [], []
    for step in steps:
        batch = cache.reserve({sequence: step.tokens})
        for site, expected in step.held.items():
            write(cache, plan, batch, model, site, step)
            layer, group = dataclasses.astuple(plan.site_of(*site))
            end = (cache.length(sequence) + step.tokens) // cache.groups[group].ratio
            assert len(expected) == (127 if site[1] == "window" else end)
            rows = torch.arange(end - len(expected), end, device=device)[None]
            selection = kvcache.Positions(batch.groups[group].page_table, rows)
            ours = cache.dequantize(layer, selection, group=group)[0].cpu()
            errors = (ours - expected).norm(dim=1) / expected.norm(dim=1)
            assert errors.max() < row_bound, (site, cache.length(sequence))
        for layer, expected in step.out.items():
            out, chosen = read(cache, plan, batch, model, layer, step, dtype)
            outs.append((out, expected))
            shared += [] if chosen is None else [chosen]
        cache.commit(batch)
    assert cache.length(sequence) == PREFILL + DECODE_STEPS
    cache.faults.check()
    cache.audit()

    ours, expected = (torch.cat(side).cpu().float().flatten(1) for side in zip(*outs, strict=True))
    errors = (ours - expected).norm(dim=1) / expected.norm(dim=1)
    share = torch.cat(shared).float().mean()
    print(f"\n{plan}: error {errors.mean():.1e}, at worst {errors.max():.1e}; chose {share:.1%}")
    assert errors.mean() < out_bound
    assert errors.max() < 3 * out_bound
    assert share >= least_shared
