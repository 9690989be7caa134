"""KvcacheConnector with a store, through which engines share their prefixes."""

import os
import random
import shutil
import signal

from engines import FOR_THE_DEVICE, answers, connector, counter, engine, prompts_of, settle
from oracle import UNQUANTIZED, Oracle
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
        options = {"store": f"valkey://{valkey.address}", "timeout": 3, "eviction": "lru"}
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


def test_random_traffic_gets_right_answers_and_leaves_nothing_held(llama, tmp_path):
    """The device, the host and the store all overflow, amid aborts, preemptions and a reset."""
    from vllm import SamplingParams

    chance, texts = random.Random(0), prompts_of(300, 301, 302, 303)
    store = f"file://{tmp_path}?capacity={14 * BLOCK_BYTES}"
    small = {"num_gpu_blocks_override": 9, "max_model_len": 400}
    with offloading(llama, "auto", small, host_memory=7 * BLOCK_BYTES, store=store) as llm:
        core, running, finished = llm.llm_engine, [], []
        greedy = SamplingParams(temperature=0, max_tokens=4, logprobs=1, ignore_eos=True)
        for step in range(200):
            if len(running) < 3:
                prompt = chance.choice(texts)[: chance.choice([127, 191, 255, 300])]
                running.append(str(step))
                core.add_request(running[-1], {"prompt_token_ids": prompt}, greedy)
            if chance.random() < 0.1:
                core.abort_request([running.pop(chance.randrange(len(running)))])
            if step == 140:
                llm.reset_prefix_cache(reset_connector=True)
            for output in core.step():
                if output.finished:
                    running.remove(output.request_id)
                    finished.append(output)
        settle(llm)
        assert counter(llm, "kvcache_offload_held_pages") == 0
        assert counter(llm, "kvcache_store_fetched_records") > 10
        assert counter(llm, "num_preemptions") > 0
    assert len(finished) > 15
    oracle = Oracle(llama)
    for output in finished:
        (answer,) = output.outputs
        rows = oracle.log_probabilities(UNQUANTIZED, output.prompt_token_ids, answer.token_ids)
        for row, token, scores in zip(rows, answer.token_ids, answer.logprobs, strict=True):
            assert abs(row[token] - scores[token].logprob) < 0.03
