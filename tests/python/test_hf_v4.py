"""Transformers' DeepSeek-V4, small and with random weights, judges the V4 preset."""

import dataclasses
from typing import NamedTuple

import pytest
import torch
import transformers

import kvcache

PREFILL = 141
DECODE_STEPS = 300
LAYERS = {
    "sliding_attention": ("window",),
    "compressed_sparse_attention": ("window", "csa", "indexer"),
    "heavily_compressed_attention": ("window", "hca"),
}
RATIOS = {"csa": 4, "indexer": 4, "hca": 128}


class Step(NamedTuple):
    """By (layer, name): what the projections gave, and what the stock cache then held."""

    tokens: int
    kv: dict
    gate: dict
    held: dict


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
        index_n_heads=2,
        index_topk=8,
        hc_sinkhorn_iters=2,
        initializer_range=0.2,
    )
    torch.manual_seed(0)
    model = transformers.DeepseekV4Model(config).eval().requires_grad_(False)
    # These start as zeros and ones, which would hide a mistake in their use.
    for name, weight in model.named_parameters():
        if name.endswith("position_bias"):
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

    for site, module in modules.items():
        module.kv_proj.register_forward_hook(record("kv", site))
        if site[1] != "window":
            module.gate_proj.register_forward_hook(record("gate", site))
    stock = transformers.DynamicCache(config=model.config)
    for tokens in [PREFILL] + [1] * DECODE_STEPS:
        steps.append(Step(tokens, {}, {}, {}))
        model(torch.randint(100, (1, tokens)), past_key_values=stock, use_cache=True)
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


@pytest.mark.parametrize(
    ("format", "bound"),
    [("fp32", 1e-5), (None, 0.04), ("nvfp4_refined", 0.04), ("dsv4_nvfp4", 0.12)],
    ids=["fp32", "the preset's own", "nvfp4_refined", "dsv4_nvfp4"],
)
def test_our_caches_hold_what_the_stock_ones_hold_after_every_step(judge, device, format, bound):
    model, steps = judge
    indexer_format = None if format == "dsv4_nvfp4" else format
    plan = kvcache.Model.from_config(model.config, format=format, indexer_format=indexer_format)
    # Too few pages for all 441 tokens, so windows and state must give theirs back.
    groups = []
    for group in (named.group for named in plan.groups):
        rows = 320 if group.window else 512 // group.ratio
        groups.append(dataclasses.replace(group, num_pages=-(-rows // group.keys.rows_per_page)))
    cache = kvcache.Cache(groups, device=device, library="torch")
    sequence = cache.add_sequence()
    for step in steps:
        batch = cache.reserve({sequence: step.tokens})
        for site, held in step.held.items():
            write(cache, plan, batch, model, site, step)
            layer, group = dataclasses.astuple(plan.site_of(*site))
            end = int(batch.groups[group].rows[0])
            assert len(held) == (127 if site[1] == "window" else end)
            rows = torch.arange(end - len(held), end, device=device)[None]
            selection = kvcache.Positions(batch.groups[group].page_table, rows)
            ours = cache.dequantize(layer, selection, group=group)[0].cpu()
            errors = (ours - held).norm(dim=1) / held.norm(dim=1)
            assert errors.max() < bound, (site, cache.length(sequence))
        cache.commit(batch)
    assert cache.length(sequence) == PREFILL + DECODE_STEPS
    cache.faults.check()
    cache.audit()
