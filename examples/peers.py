"""Other projects' kernels, reading kvcache's pages in place. tests/vllm/test_peers.py runs each.

The first three do one decode step of a `Cache` layer: `query` is bf16 [sequences, heads, dim], and
`scale` is the layer's static scale, for the formats that have one. Peers know nothing of a
rotation, a calibration or exact rows, so the layer must have none.
"""

import torch

E4M3 = torch.float8_e4m3fn


def planes(cache, layer, name):
    """One plane of the keys and of the values. kvcache gives one-byte values as uint8."""
    return tuple(cache.planes(layer, part=part)[name] for part in ("keys", "values"))


def as_e4m3(pair):
    return tuple(plane.view(E4M3) for plane in pair)


def flashinfer_decode(cache, layer, batch, query, scale=None):
    import flashinfer

    layout, table = cache.groups[0].keys, batch.groups[0]
    codes, scales = planes(cache, layer, "codes"), None
    if layout.format == "nvfp4_static":  # FlashInfer takes uint8 codes to be NVFP4.
        scales = as_e4m3(planes(cache, layer, "block_scales"))
    elif layout.format == "fp8":
        codes, scales = as_e4m3(codes), planes(cache, layer, "row_scales")
    elif layout.format == "fp8_static":
        codes = as_e4m3(codes)
    workspace = torch.zeros(128 << 20, dtype=torch.uint8, device=query.device)
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
        workspace, "NHD", use_tensor_cores=True, backend="fa2"
    )
    wrapper.plan(
        *(table.csr_offsets, table.csr_pages, table.last_page_rows),
        *(query.shape[1], layout.heads, layout.dim, layout.rows_per_page),
        q_data_type=query.dtype,
        kv_data_type=codes[0].dtype,
        use_token_head_sf=layout.format == "fp8",
    )
    return wrapper.run(query, codes, kv_cache_sf=scales, k_scale=scale, v_scale=scale)


def flash_attention_3(cache, layer, batch, query, scale=None):
    from vllm.vllm_flash_attn import flash_attn_varlen_func

    layout, codes, descales = cache.groups[0].keys, planes(cache, layer, "codes"), {}
    out = torch.empty_like(query)
    if layout.format == "fp8_static":  # The query must be FP8 too.
        codes, query = as_e4m3(codes), query.to(E4M3)
        ones = torch.ones(len(query), layout.heads, device=query.device)
        descales = {"q_descale": ones, "k_descale": scale * ones, "v_descale": scale * ones}
    return flash_attn_varlen_func(
        *(query, *codes),
        out=out,
        cu_seqlens_q=batch.offsets,
        max_seqlen_q=1,
        seqused_k=batch.lengths,
        max_seqlen_k=batch.max_length,
        block_table=batch.page_table,
        causal=True,
        fa_version=3,
        **descales,
    )


def triton_attention(cache, layer, batch, query, scale=None):
    from vllm.v1.attention.ops.triton_unified_attention import unified_attention
    from vllm.v1.kv_cache_interface import KVQuantMode

    layout, codes = cache.groups[0].keys, planes(cache, layer, "codes")
    out, options = torch.empty_like(query), {"k_descale": None, "v_descale": None}
    if layout.format == "fp8":
        codes, options["kv_quant_mode"] = as_e4m3(codes), KVQuantMode.FP8_PER_TOKEN_HEAD
        options["k_scale_cache"], options["v_scale_cache"] = planes(cache, layer, "row_scales")
    elif layout.format == "fp8_static":
        codes, options["kv_quant_mode"] = as_e4m3(codes), KVQuantMode.FP8_PER_TENSOR
        options["k_descale"] = options["v_descale"] = torch.tensor([scale], device=query.device)
    unified_attention(
        *(query, *codes, out),
        cu_seqlens_q=batch.offsets,
        max_seqlen_q=1,
        seqused_k=batch.lengths,
        max_seqlen_k=batch.max_length,
        block_table=batch.page_table,
        softmax_scale=layout.dim**-0.5,
        causal=True,
        window_size=(-1, -1),
        softcap=0,
        q_descale=None,
        **options,
    )
    return out


def without_padding(layout, pages):
    """uint8 [pages, rows, 1, bytes], which is how DeepSeek's kernels take a page."""
    rows, size = layout.rows_per_page, layout.bytes_per_token
    return pages[:, : rows * size].view(-1, rows, 1, size)


def flash_mla_sparse(layout, pages, query, slots):
    """`query` is bf16 [tokens, 64 or 128, dim], and `slots` int32 [tokens, k] from `top_slots`."""
    from vllm.third_party.flashmla import flash_mla_interface as flash_mla

    plan, _ = flash_mla.get_mla_metadata()
    out, _ = flash_mla.flash_mla_with_kvcache(
        *(query[:, None], without_padding(layout, pages), None, None, 512, plan),
        is_fp8_kvcache=True,
        indices=slots[:, None],
    )
    return out[:, 0]


def deep_gemm_scores(layout, pages, page_table, query, weights, lengths):
    """`query` is [sequences, 64, 128], and `weights` float32 [sequences, 64]."""
    from vllm.third_party import deep_gemm

    seen, rows = lengths[:, None], layout.rows_per_page
    multiprocessors = torch.cuda.get_device_properties(query.device).multi_processor_count
    plan = deep_gemm.get_paged_mqa_logits_metadata(seen, rows, multiprocessors)
    return deep_gemm.fp8_fp4_paged_mqa_logits(
        *((query[:, None].to(E4M3), None), without_padding(layout, pages), weights),
        *(seen, page_table, plan, page_table.shape[1] * rows),
    )
