"""vLLM in this process, on a small model."""

import contextlib
import gc

from oracle import ON_GPU, Answer
from store_servers import until
from tiny_models import random_ids, tiny_model

DTYPE = "float16" if ON_GPU else "float32"  # A GPU's dense kernel takes only 16 bits.
# vLLM's CUDA wheel has no kernels for the CPU, and Triton's interpreter compiles none.
_ON_THE_CPU = {"enforce_eager": True, "compilation_config": {"custom_ops": ["none"]}}
# On a GPU a server has vLLM's defaults, which are torch.compile and both kinds of CUDA graph.
FOR_A_SERVER = {"kernel_config": {"enable_jit_warmup": False}} | ({} if ON_GPU else _ON_THE_CPU)
_UNCOMPILED = {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}}
FOR_THE_DEVICE = FOR_A_SERVER | (_UNCOMPILED if ON_GPU else {})


def saved_model(folder, kind="llama", **changes):
    changes = {"head_dim": 64, "max_position_embeddings": 2048, **changes}
    tiny_model(kind=kind, **changes).save_pretrained(folder)
    return folder


def prompts_of(*lengths):
    return [random_ids(length, seed=length).tolist() for length in lengths]


def connector(**options):
    """A value of --kv-transfer-config."""
    extra = {"host_memory": "64MiB"} | options
    return {
        "kv_connector": "KvcacheConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": extra,
    }


@contextlib.contextmanager
def engine(folder, cache_dtype="kvcache_nvfp4", kvcache=None, **options):
    from vllm import LLM
    from vllm.distributed import cleanup_dist_env_and_memory

    usual = {
        "dtype": DTYPE,
        "skip_tokenizer_init": True,
        "max_model_len": 1024,
        "max_num_batched_tokens": 200,
        "max_num_seqs": 4,
        "kv_cache_memory_bytes": 16 << 20,
        "gpu_memory_utilization": 0.1,
        "disable_log_stats": False,
        "additional_config": {} if kvcache is None else {"kvcache": kvcache},
    }
    try:
        llm = LLM(str(folder), kv_cache_dtype=cache_dtype, **usual | FOR_THE_DEVICE | options)
        try:
            yield llm
        finally:
            llm.llm_engine.engine_core.shutdown()
    finally:
        cleanup_dist_env_and_memory()
        gc.collect(2)


def answers(llm, prompts, tokens=8, adapter=None, **fields):
    """`fields` go with each prompt."""
    from vllm import SamplingParams

    greedy = SamplingParams(temperature=0, max_tokens=tokens, logprobs=10, ignore_eos=True)
    given = [{"prompt_token_ids": ids, **fields} for ids in prompts]
    outputs = llm.generate(given, greedy, lora_request=adapter, use_tqdm=False)
    return [
        Answer(
            output.prompt_token_ids,
            output.outputs[0].token_ids,
            [{t: x.logprob for t, x in place.items()} for place in output.outputs[0].logprobs],
            output.num_cached_tokens,
        )
        for output in outputs
    ]


def settle(llm):
    """Steps until the connector has nothing in flight. A server does so by itself."""
    scheduler = llm.llm_engine.engine_core.engine_core.scheduler

    def idle():
        llm.llm_engine.step()
        return not scheduler.has_requests()

    until(idle)


def counter(llm, name):
    return sum(metric.value for metric in llm.get_metrics() if metric.name == f"vllm:{name}")
