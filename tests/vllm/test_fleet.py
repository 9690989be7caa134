"""KvcacheConnector with a store, through which engines share their prefixes."""

import os
import shutil
import signal

from engines import FOR_THE_DEVICE, answers, connector, counter, engine, prompts_of, settle
from servers import served
from store_servers import ROOT, Valkey, until
from test_offloading import BLOCK_BYTES, PROMPT, offloading
from transformers import AutoTokenizer

import kvcache


def test_a_second_vllm_hits_what_a_server_prefilled_through_valkey(smollm, tmp_path):
    prompt = AutoTokenizer.from_pretrained(smollm)((ROOT / "LICENSE").read_text()).input_ids[:140]
    with Valkey(tmp_path) as valkey:
        options = {"max_model_len": 256, "block_size": 64, **FOR_THE_DEVICE}
        options["kv_transfer_config"] = connector(store=f"valkey://{valkey.address}", timeout=60)
        with served(smollm, tmp_path, **options) as first:
            (cold,) = first.complete([prompt], 8)
            until(lambda: valkey.ask("dbsize") == "2")
        with engine(smollm, "auto", kv_cache_memory_bytes=64 << 20, **options) as second:
            (hit,) = answers(second, [prompt])
            assert counter(second, "kvcache_store_fetched_records") == 2
    assert (cold.cached_tokens, hit.cached_tokens) == (0, 128)
    assert hit.tokens == cold.tokens


def alone(llm, prompt, **fields):
    (answer,) = answers(llm, [prompt], **fields)
    settle(llm)
    return answer


def test_a_corrupt_slow_or_dead_store_only_shortens_hits(llama, tmp_path):
    (prompt,) = prompts_of(330)
    with Valkey(tmp_path) as valkey:
        options = {"store": f"valkey://{valkey.address}", "timeout": 1, "eviction": "lru"}
        with offloading(llama, host_memory=10 * BLOCK_BYTES, **options) as llm:
            alone(llm, prompt[:140])
            start = set(valkey.ask("keys", "*").split())
            tokens = alone(llm, prompt).tokens
            end = set(valkey.ask("keys", "*").split()) - start

            def hit_from_the_store():
                alone(llm, PROMPT, cache_salt=os.urandom(8).hex())  # It fills the host pool.
                assert llm.reset_prefix_cache()
                answer = alone(llm, prompt)
                assert answer.tokens == tokens
                return answer.cached_tokens

            assert hit_from_the_store() == 320
            for key in end:
                valkey.ask("setrange", key, 1000, "rust")
            assert hit_from_the_store() == 128
            assert counter(llm, "kvcache_store_rejected") == 1
            assert hit_from_the_store() == 320

            valkey.process.send_signal(signal.SIGSTOP)
            assert hit_from_the_store() == 0
            valkey.process.send_signal(signal.SIGCONT)
            until(lambda: hit_from_the_store() == 320)
            valkey.kill()
            assert hit_from_the_store() == 0
            assert counter(llm, "kvcache_store_failed") > 0
            assert counter(llm, "kvcache_offload_held_pages") == 0


def test_only_engines_that_write_the_same_bytes_share_records(llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "model")
    store = f"file://{tmp_path}/records?capacity=64MiB"

    def hit(**options):
        with offloading(folder, store=store, timeout=60, **options) as llm:
            return alone(llm, PROMPT).cached_tokens

    assert [hit(), hit(compress="nvfp4"), hit(compress="nvfp4")] == [0, 0, 640]
    (folder / "model.safetensors").touch()
    assert hit() == 0


def test_a_hit_needs_the_records_of_every_rank(llama, tmp_path):
    ranks = min(kvcache.cuda_device_count(), 2) or 2
    records = tmp_path / "records"
    options = {"store": f"file://{records}?capacity=64MiB", "timeout": 60, "eviction": "lru"}
    parallel = {"tensor_parallel_size": ranks}
    with offloading(llama, "auto", parallel, host_memory=10 * BLOCK_BYTES, **options) as llm:
        alone(llm, PROMPT[:260])
        start = set(records.glob("*.kvr"))
        tokens = alone(llm, PROMPT[:330]).tokens
        fifth_block = sorted(set(records.glob("*.kvr")) - start)
        assert len(fifth_block) == ranks
        fifth_block[-1].unlink()
        alone(llm, PROMPT, cache_salt="another")
        assert llm.reset_prefix_cache()
        hit = alone(llm, PROMPT[:330])
    assert (hit.cached_tokens, hit.tokens) == (256, tokens)
