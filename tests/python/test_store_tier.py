"""The tier and records from Python, and the example through each back end."""

import gc
import subprocess
import sys

import numpy as np
import pytest
from store_checks import DictStore, LruStore
from store_servers import ROOT, MooncakeMaster, Valkey, isolated, valkey_cluster, with_mooncake

import kvcache
from kvcache import stores

ORIGIN = stores.RecordOrigin("model")
PROMPT = kvcache.Prompt(np.arange(257))


def check_example(url):
    first, second = (
        subprocess.check_output(
            [sys.executable, ROOT / "examples/shared_prefix.py", role, url], text=True, timeout=120
        ).split(";")
        for role in ("prefill", "hit")
    )
    assert (first[0], second[0]) == ("hit 0 of 1024 tokens", "hit 1024 of 1024 tokens")
    assert first[1] == second[1]


def test_the_example_through_a_directory(tmp_path):
    check_example(tmp_path.as_uri())


def test_the_example_through_valkey(tmp_path):
    with Valkey(tmp_path, password="secret") as server:
        check_example(f"valkey://:secret@{server.address}")


def test_the_example_through_a_valkey_cluster(tmp_path):
    with valkey_cluster(tmp_path) as nodes:
        check_example(f"valkey://{nodes[0].address}?cluster=true")


def run_the_example_through_mooncake(folder):
    with MooncakeMaster(folder) as master:
        lender = master.lend(64 << 20)
        check_example(master.url)
        del lender


def test_the_example_through_mooncake(tmp_path):
    with_mooncake(run_the_example_through_mooncake, tmp_path)


def new_cache(device="cpu", library=None):
    layout = kvcache.PageLayout("fp8", dim=128)
    return kvcache.Cache(layout, layers=2, num_pages=32, device=device, library=library)


def prefill(cache, prompt=PROMPT, array=np.asarray):
    """A token's rows depend on its id alone."""
    sequence = cache.add_sequence(prompt)
    tokens = prompt.tokens[cache.length(sequence) :]
    batch = cache.reserve({sequence: len(tokens)})
    for layer in range(2):
        rows = np.sin(np.outer(tokens + layer, np.arange(128))).astype(np.float32)
        cache.store(layer, batch.slots, array(rows))
    cache.commit(batch)
    return sequence


def save(store, prompt=PROMPT):
    with stores.StoreTier(new_cache(), store, ORIGIN) as tier:
        tier.save(prefill(tier.cache, prompt))
        tier.flush()
        return tier.metrics()


def load(tier, prompt=PROMPT, max_tokens=None):
    fetch = tier.fetch(prompt)
    fetch.wait()
    return tier.import_fetched(fetch, max_tokens)


def check_hit(cache, tokens, prompt=PROMPT, numpy=np.asarray):
    sequence = cache.add_sequence(prompt)
    assert cache.length(sequence) == tokens
    reference = new_cache()
    expected = reference.page_table(prefill(reference, prompt))[: tokens // 64]
    for layer in range(2):
        got = numpy(cache.pages(layer))[cache.page_table(sequence)]
        np.testing.assert_array_equal(got, reference.pages(layer)[expected])
    cache.release(sequence)


def test_a_python_store_carries_a_prefix(lib):
    store = DictStore()
    with stores.StoreTier(new_cache(lib.device, lib.name), store, ORIGIN) as tier:
        tier.save(prefill(tier.cache, array=lib.array))
        tier.flush()
    with stores.StoreTier(new_cache(lib.device, lib.name), store, ORIGIN) as tier:
        assert repr(tier) == "<StoreTier of DictStore>"
        assert tier.fetch(PROMPT).wait() == stores.FetchProgress(True, 256, False)
        assert load(tier, max_tokens=130) == 128
        assert load(tier) == 256
        check_hit(tier.cache, 256, numpy=lib.numpy)
        assert tier.metrics()["store_hit_tokens_total"] == 256
        assert "\nkvcache_store_rejected_total 0\n" in tier.prometheus()


@pytest.mark.parametrize("damage", [lambda b: b[:-1], lambda b: b"", lambda b: b[:-1] + b"\xff"])
def test_a_damaged_file_shortens_the_hit_until_it_is_saved_again(tmp_path, damage, caplog):
    save(tmp_path.as_uri())
    tier = stores.StoreTier(new_cache(), tmp_path.as_uri(), ORIGIN)
    (third,) = tmp_path.glob(f"*-b-{tier.cache.keys_of(PROMPT)[2].hex()}.kvr")
    whole = third.read_bytes()
    third.write_bytes(damage(whole))
    assert load(tier) == load(tier) == 128
    check_hit(tier.cache, 128)
    assert tier.metrics()["store_rejected_total"] == 2
    assert [record.levelname for record in caplog.records] == ["WARNING"]

    tier.save(prefill(tier.cache))
    tier.flush()
    assert third.read_bytes() == whole


def test_a_server_that_dies_between_two_records(tmp_path, caplog):
    with Valkey(tmp_path, password="s3cret") as server:
        url = f"valkey://:s3cret@{server.address}"
        save(url)
        valkey, doomed = stores.open_store(url), DictStore()
        doomed.exists = valkey.exists

        def get(keys, max_bytes):
            first = valkey.get(keys[:2], max_bytes)
            server.kill()
            return [*first, *valkey.get(keys[2:], max_bytes)]

        doomed.get = get
        with stores.StoreTier(new_cache(), doomed, ORIGIN) as tier:
            assert load(tier) == 128
            check_hit(tier.cache, 128)
            assert tier.metrics()["store_failed_total"] == 2
        caplog.clear()

        assert save(url)["store_failed_total"] == 4
        assert caplog.messages == [
            f"store valkey://{server.address} failed (Connection refused); "
            "kvcache_store_failed_total counts from here on"
        ]


def save_to_a_full_disk(folder):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=256k", "small", folder], check=True)
    prompt = kvcache.Prompt(np.arange(1025))
    metrics = save(folder.as_uri(), prompt)
    assert metrics["store_failed_total"] == 0
    tier = stores.StoreTier(new_cache(), folder.as_uri(), ORIGIN)
    assert load(tier, prompt) == 768
    check_hit(tier.cache, 768, prompt)


def test_a_full_disk_shortens_the_hit(tmp_path):
    isolated("--mount", save_to_a_full_disk, tmp_path)


def llama_cache(blocks):
    """With Llama-3-8B's blocks, of 4 MiB."""
    layout = kvcache.PageLayout("fp8", dim=128, heads=8)
    return kvcache.Cache(layout, values=layout, layers=32, num_pages=blocks + 1)


def prompt_of(blocks, seed=0):
    return np.arange(blocks * 64 + 1) + seed * 100_000


def save_unwritten(tier, prompt):
    cache = tier.cache
    sequence = cache.add_sequence(prompt)
    cache.commit(cache.reserve({sequence: len(prompt) - cache.length(sequence)}))
    tier.save(sequence)
    tier.flush()
    cache.release(sequence)
    cache.drop_cached()


@pytest.fixture(params=["directory", "own"])
def tier_of_20_blocks(request, tmp_path):
    cache = llama_cache(40)
    url = f"{tmp_path.as_uri()}?capacity={20 * (cache.payload_bytes() + 4096)}"
    with stores.StoreTier(cache, LruStore(20) if request.param == "own" else url, ORIGIN) as tier:
        yield tier


@pytest.mark.parametrize("last_use", ["save", "longer save", "fetch"])
def test_a_full_store_loses_the_end_of_a_prefix(tier_of_20_blocks, last_use):
    tier, prompt = tier_of_20_blocks, prompt_of(16)
    if last_use == "longer save":
        save_unwritten(tier, prompt_of(6))
    save_unwritten(tier, prompt)
    if last_use == "fetch":
        assert load(tier, prompt) == 16 * 64
        tier.cache.drop_cached()
    save_unwritten(tier, prompt_of(9, seed=1))
    assert load(tier, prompt) == 11 * 64


def test_a_store_keeps_the_start_of_a_prefix_that_it_cannot_hold(tier_of_20_blocks):
    for _ in range(2):
        save_unwritten(tier_of_20_blocks, prompt_of(40))
        assert load(tier_of_20_blocks, prompt_of(40)) >= 10 * 64


def test_the_touches_of_a_save_grow_only_as_its_length_does():
    cache = kvcache.Cache(kvcache.PageLayout("fp8", dim=16), num_pages=501)
    store, one_record = LruStore(500), stores.RECORD_HEADER_BYTES + cache.payload_bytes()
    with stores.StoreTier(cache, store, ORIGIN, save_bytes=one_record) as tier:
        save_unwritten(tier, prompt_of(500))
    assert len(store.values) == 500
    assert store.asked <= (1 + 1 + 8 + 1) * 500


def test_a_fetch_longer_than_the_staging_is_whole_and_so_is_one_beside_it(tmp_path):
    with stores.StoreTier(llama_cache(80), tmp_path.as_uri(), ORIGIN, timeout=120) as tier:
        prompts = prompt_of(70), prompt_of(8, seed=1)
        for prompt in prompts:
            save_unwritten(tier, prompt)
        fetches = []
        for prompt in prompts:
            fetches.append(tier.fetch(prompt))
            assert fetches[-1].wait() == stores.FetchProgress(True, len(prompt) - 1, False)
        assert [tier.import_fetched(fetch) for fetch in fetches] == [70 * 64, 8 * 64]
        assert tier.metrics()["store_overflow_bytes"] == 0


def test_lifetimes():
    store = DictStore()
    save(store)
    tier = stores.StoreTier(new_cache(), store, ORIGIN)
    for end in (lambda fetch: fetch.cancel(), lambda fetch: None):
        fetch = tier.fetch(PROMPT)
        fetch.wait()
        assert tier.metrics()["store_staging_bytes"] > 0
        end(fetch)
        del fetch
        assert tier.metrics()["store_staging_bytes"] == 0

    fetch = tier.fetch(PROMPT)
    del tier, store
    gc.collect()
    assert fetch.wait().done


def test_bad_arguments():
    cache, store = new_cache(), DictStore()
    for arguments, options, error, words in (
        ((None, store, ORIGIN), {}, TypeError, "cache: got NoneType"),
        ((cache, store, "model"), {}, TypeError, "origin: got str"),
        ((cache, store, stores.RecordOrigin("")), {}, ValueError, "model: got none"),
        ((cache, store, stores.RecordOrigin("m", rank=1)), {}, ValueError, "rank: got 1"),
        ((cache, store, ORIGIN), {"fetch_bytes": 1}, ValueError, "fetch_bytes: got 1"),
        ((cache, store, ORIGIN), {"save_bytes": 1.5}, TypeError, "save_bytes: got float"),
        ((cache, store, ORIGIN), {"fetch_bytes": "1KiB"}, ValueError, "fetch_bytes: got 1024"),
    ):
        with pytest.raises(error, match=words):
            stores.StoreTier(*arguments, **options)
    with stores.StoreTier(cache, store, ORIGIN) as tier:
        fetch = tier.fetch([1, 2, 3])
        with pytest.raises(TypeError, match="max_tokens: got float"):
            tier.import_fetched(fetch, 1.5)
        fetch.cancel()
        with pytest.raises(ValueError, match="cancelled"):
            tier.import_fetched(fetch)
    with pytest.raises(ValueError, match="closed"):
        tier.poll()


def test_records_for_a_transport_of_one_s_own(device):
    torch = pytest.importorskip("torch")
    source, target = new_cache(device, "torch"), new_cache(device, "torch")
    sequence = prefill(source, array=lambda rows: torch.from_numpy(rows).to(device))
    entries = [kvcache.Entry("block", key) for key in source.published_keys(sequence)]
    width = stores.RECORD_HEADER_BYTES + source.payload_bytes("block")
    records = torch.empty(4, width, dtype=torch.uint8, pin_memory=device == "cuda")
    stores.export_records(source, ORIGIN, entries, records)

    header = stores.parse_record(records[3].numpy().tobytes())
    assert (header.entry, header.ranks, header.payload_bytes) == (entries[3], 1, width - 96)
    with pytest.raises(ValueError, match="another model, in row 0"):
        stores.import_records(target, stores.RecordOrigin("other"), entries, records)
    with pytest.raises(ValueError, match=r"records: got uint8\[3, "):
        stores.import_records(target, ORIGIN, entries, records[:3])
    stores.import_records(target, ORIGIN, entries, records)
    check_hit(target, 256, numpy=lambda pages: pages.cpu().numpy())
