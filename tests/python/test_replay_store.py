import json
import subprocess
import sys

import pytest
from store_servers import ROOT, Valkey

TRACE = ROOT / "tests/tools/trace.jsonl"


def replay(trace, *options):
    command = [sys.executable, "-m", "kvcache", "replay", trace, "--json", "--device", "cpu"]
    return subprocess.run([*command, *options], capture_output=True, text=True, check=False)


def tokens_by_tier(trace, url, *options):
    done = replay(trace, "--pages", "24", "--store", url, *options)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    rates = [report[f"{tier}_hit_rate"] for tier in ("device", "host", "store")]
    assert sum(rates) == pytest.approx(report["hit_rate"])
    return [round(rate * report["prompt_tokens"]) for rate in rates]


def check_second_run_starts_warm(url):
    assert sum(tokens_by_tier(TRACE, url)) == 1024
    # Every whole page of the four prompts. The first 512 tokens recur twice.
    device, host, store = tokens_by_tier(TRACE, url)
    assert (device + store, host) == (640 + 1024 + 64 + 512, 0)
    assert store >= 640 + 512 + 64


def test_a_second_run_starts_warm_from_a_directory(tmp_path):
    check_second_run_starts_warm(tmp_path.as_uri())


def test_a_second_run_starts_warm_from_valkey_until_it_dies(tmp_path):
    with Valkey(tmp_path, password="s3cret") as server:
        url = f"valkey://:s3cret@{server.address}"
        check_second_run_starts_warm(url)
        server.kill()
        done = replay(TRACE, "--store", url)
    report = json.loads(done.stdout)
    assert (report["store_hit_rate"], report["store_failed"] > 0) == (0, True)
    assert done.stderr.count("Connection refused") == 1
    assert "s3cret" not in done.stdout + done.stderr


def test_traces_share_a_store_and_each_token_is_owed_to_one_tier(tmp_path):
    def trace_of(*prompts):
        requests = (
            {"input_length": 512 * len(ids), "output_length": 0, "hash_ids": ids} for ids in prompts
        )
        (tmp_path / "trace").write_text("\n".join(map(json.dumps, requests)))
        return tmp_path / "trace"

    url = (tmp_path / "store").as_uri()
    assert tokens_by_tier(trace_of([7, 8]), url) == [0, 0, 0]
    # The second prompt pushes the first to the host, and the third goes on from it in the store.
    trace = trace_of([7], [1, 2, 2**63 - 1], [7, 8], [7, 9])
    assert tokens_by_tier(trace, url, "--host-pages", "64") == [512, 512, 1024]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--store", ""], "no scheme"),
        (["--store", "file://relative"], "absolute path"),
        (["--store", "file:///dev/null/x", "--metadata-only"], "leave out --metadata-only"),
    ],
)
def test_bad_options(options, words):
    done = replay(TRACE, *options)
    assert done.returncode != 0
    assert words in done.stderr
