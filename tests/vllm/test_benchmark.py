"""tools/bench_vllm, on small work. No time is checked."""

import json
import subprocess
import sys

import pytest
from engines import DTYPE, FOR_THE_DEVICE, saved_model
from store_servers import ROOT
from test_offloading import BLOCK_BYTES


def table_of(*arguments, **engine):
    engine |= {"dtype": DTYPE, "gpu_memory_utilization": 0.1, **FOR_THE_DEVICE}
    command = [sys.executable, "-m", "tools.bench_vllm", *arguments, "--engine", json.dumps(engine)]
    lines = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    columns, _, *rows = (line.strip("| ").split(" | ") for line in lines)
    return [dict(zip(columns, row, strict=True)) for row in rows]


@pytest.mark.slow
def test_speed_counts_the_tokens_that_fill_the_cache(tmp_path):
    model = saved_model(tmp_path, max_position_embeddings=4096)
    work = ["--model", model, "--sequences=2", "--length=600", "--dtypes", "kvcache_fp8"]
    sizes = {"num_gpu_blocks_override": 48, "max_num_batched_tokens": 1024}
    (row,) = table_of("speed", *work, **sizes, kv_cache_memory_bytes=1 << 24)
    assert row["Sequences"] == "4"  # Each takes 11 blocks.
    assert 4 * 600 < int(row["Tokens held"].replace(",", "")) <= 4 * 11 * 64


@pytest.mark.slow
def test_accuracy_compares_each_dtype_with_the_first(smollm):
    work = [ROOT / "LICENSE", "--model", smollm, "--sequences=2", "--length=24"]
    dtypes = ["--dtypes", "kvcache_fp8", "kvcache_nvfp4"]
    few_exact = {"kvcache": {"keep_first": 4, "keep_recent": 8}}
    engine = {"additional_config": few_exact, "kv_cache_memory_bytes": 1 << 26}
    first, second = table_of("accuracy", *work, *dtypes, **engine)
    assert (first["Change, %"], first["Top-1, %"]) == ("+0.00", "100.0")
    assert 1 < float(first["Perplexity"]) < 100
    assert 0 < float(second["Mean log-probability error"]) < 0.15


@pytest.mark.slow
def test_conversations_hit_more_in_a_compressed_pool(llama):
    work = ["--model", llama, "--length=256", "--conversations=4", "--kinds", "exact", "nvfp4"]
    memory = [f"--device-memory={10 * BLOCK_BYTES}", f"--host-memory={16 * BLOCK_BYTES}"]
    exact, compressed = table_of("conversations", *work, *memory, block_size=64)
    assert int(exact["Hit rate, %"]) < int(compressed["Hit rate, %"]) == 100


@pytest.mark.slow
def test_hit_accuracy_compares_each_kind_with_the_first(smollm):
    work = [ROOT / "LICENSE", "--model", smollm, "--sequences=2", "--length=80"]
    engine = {"block_size": 32, "kv_cache_memory_bytes": 1 << 26}
    first, second = table_of("hit-accuracy", *work, "--kinds", "exact", "nvfp4", **engine)
    assert (first["KL, nats"], first["Top-1, %"]) == ("0.0000", "100.0")
    assert 0 < float(second["KL, nats"]) < 0.5


def test_the_scheduler_benchmark_runs_ours_and_vllm_s():
    command = [sys.executable, ROOT / "tools/bench_scheduler.py", "--sequences=3", "--context=100"]
    rows = subprocess.check_output(command, text=True).splitlines()[-3:]
    assert [row.split("`")[1] for row in rows] == [
        "append_batch",
        "append_tokens",
        "KVCacheManager",
    ]
