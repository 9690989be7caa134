import gzip
import json

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import kvcache

ROWS = kvcache.PageLayout("fp32", 16, rows_per_page=4)
CONFIG = {"num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 64, "name": "é"}


def run(cache, lib, sequence, tokens, **options):
    """Stores each token as a row of its id, and returns the ids that the sequence then reads."""
    batch = cache.reserve({sequence: len(tokens)}, **options)
    cache.await_layer(0)
    rows = np.repeat(np.array(tokens, np.float32)[:, None], 16, axis=1)
    if len(tokens):
        cache.store(0, batch.slots, lib.array(rows))
    length = cache.reserved_length(sequence)
    out = cache.dequantize(0, kvcache.PaddedSequences(batch.page_table, batch.lengths, length))
    cache.commit(batch)
    return lib.numpy(out)[0, :, 0].tolist()


def make(lib, groups=ROWS, **options):
    return kvcache.Cache(groups, device=lib.device, library=lib.name, **options)


def test_hits_forks_and_truncation(lib):
    cache = make(lib, num_pages=8, max_events=8)
    prompt = kvcache.Prompt(list(range(10)), model="m", salt=b"\xff")
    first = cache.add_sequence(prompt)
    run(cache, lib, first, range(10))
    assert cache.lookup(prompt) == kvcache.Match(8, 0, 8)
    assert cache.lookup(range(10)).tokens == 0
    keys = cache.keys_of(prompt)
    assert keys == cache.published_keys(first)
    assert cache.take_events()[1] == kvcache.PrefixEvent(
        1, True, "device", ("block", keys[1]), keys[0]
    )

    second = cache.add_sequence(prompt)
    assert run(cache, lib, second, [8, 9]) == list(range(10))
    child = cache.fork(first, 6)
    assert run(cache, lib, child, [66, 77]) == [0, 1, 2, 3, 4, 5, 66, 77]
    cache.append_tokens(child, 6, torch.tensor([66, 77]))
    assert len(set(cache.published_keys(child)) - set(keys)) == 1
    cache.truncate(second, 3)
    assert run(cache, lib, second, [33]) == [0, 1, 2, 33]
    assert run(cache, lib, first, []) == list(range(10))
    cache.audit()
    assert cache.metrics()["hit_tokens_total"] == 8
    assert 'kvcache_pages{group="0"} 8\n' in cache.prometheus()


def test_a_batch_has_what_kernels_need(lib):
    groups = [
        kvcache.CacheGroup(ROWS, num_pages=8, window=3),
        kvcache.CacheGroup(ROWS, num_pages=8, ratio=2),
    ]
    cache = make(lib, groups, max_sequence_tokens=16)
    a, b = cache.add_sequence(), cache.add_sequence()
    cache.commit(cache.reserve({a: 8}))
    batch = cache.reserve({a: (3, 2), b: 1})
    window, entries = batch.groups
    expected = [
        (batch.positions, [8, 9, 10, 0]),
        (batch.offsets, [0, 3, 4]),
        (batch.starts, [8, 0]),
        (batch.unsettled, [2, 0]),
        (window.page_table, [[-1, 1, 0, -1], [2, -1, -1, -1]]),
        (window.csr_offsets, [0, 2, 3]),
        (window.csr_pages[:3], [1, 0, 2]),
        (window.last_page_rows, [3, 1]),
        (entries.slots, [-1, 4, -1, -1]),
        (entries.rows, [5, 0]),
    ]
    for array, values in expected:
        assert lib.numpy(array).tolist() == values
    assert (batch.max_length, cache.padded_batch(2, 4).max_length) == (11, 16)
    cache.commit(batch, [1, 1])
    assert (cache.length(a), cache.free_pages(1)) == (9, 7)
    with pytest.raises(ValueError, match="no longer retain"):
        cache.truncate(a, 2)
    cache.abort(cache.reserve([(b, 4, 4)]))
    assert cache.reserved_length(b) == 1


def test_the_host_tier(lib):
    cache = make(lib, num_pages=3, host_pages=8)
    first = cache.add_sequence(range(9))
    run(cache, lib, first, range(9))
    cache.suspend(first)
    other = cache.add_sequence()
    run(cache, lib, other, [-1] * 12)
    with pytest.raises(kvcache.OutOfPagesError):
        cache.resume(first)
    cache.release(other)
    assert cache.find(kvcache.Entry("block", cache.keys_of(range(4))[0])) == "host"
    pin = cache.pin(range(8))
    assert run(cache, lib, pin, [], by_layer=True) == list(range(8))
    cache.resume(first)
    assert run(cache, lib, first, [9], by_layer=True) == list(range(10))
    assert cache.memory("host").shape[0] == 8 * ROWS.page_bytes


def test_payloads_move_a_prefix(lib):
    source, target = make(lib, num_pages=3), make(lib, num_pages=3)
    sequence = source.add_sequence(range(8))
    run(source, lib, sequence, range(8))
    entries = [kvcache.Entry("block", key) for key in source.published_keys(sequence)]
    payloads = lib.array(np.zeros((2, source.payload_bytes()), np.uint8))
    source.export_payloads(entries, payloads)
    assert_array_equal(lib.numpy(payloads).ravel(), lib.numpy(source.memory())[:512])
    assert source.fingerprint == target.fingerprint
    target.import_payloads(entries, payloads)
    assert run(target, lib, target.add_sequence(range(9)), [8]) == list(range(9))
    with pytest.raises(ValueError, match="32 bytes"):
        target.import_payloads([("block", b"short")], payloads)


@pytest.mark.gpu
def test_pages_copy_to_and_from_pinned_memory():
    pages = torch.randint(0, 255, (4, ROWS.page_bytes), dtype=torch.uint8, device="cuda")
    host = torch.zeros(2, ROWS.page_bytes, dtype=torch.uint8).pin_memory()
    near, far = torch.tensor([[3, 1], [0, 1]], device="cuda")
    kvcache.copy_pages(ROWS, host, far, pages, near)
    back = torch.zeros_like(pages)
    kvcache.copy_pages(ROWS, back, far, host, far)
    assert torch.equal(back[:2], pages[near])
    with pytest.raises(ValueError, match="pageable"):
        kvcache.copy_pages(
            ROWS, torch.zeros(2, ROWS.page_bytes, dtype=torch.uint8), far, pages, near
        )


def test_an_allocator_agrees_with_a_cache():
    group = kvcache.CacheGroup(ROWS, num_pages=6, host_pages=6)
    allocator, cache = kvcache.PageAllocator([group.pool], eviction="lru"), kvcache.Cache([group])
    steps = []
    for pool in allocator, cache:
        parent = pool.add_sequence()
        pool.commit(pool.reserve({parent: 6}))
        child = pool.fork(parent)
        pool.commit(pool.reserve({child: 0}))
        steps.append(pool.reserve({child: 3}))
    plan = steps[0]
    assert plan.sequences == [kvcache.PlannedSequence(child, 1, 6, 9, 0)]
    assert plan.groups[0].tables == [kvcache.PlannedTable(0, 1, cache.page_table(child)[1:], 9, 6)]
    allocator.commit(plan)
    allocator.suspend(parent)
    assert allocator.transfers() == kvcache.Transfers(
        1, [kvcache.TransferGroup([(0, 0), (1, 1)], [], [], [])]
    )


def test_an_allocator_plans_imports_and_exports():
    allocator = kvcache.PageAllocator([kvcache.PoolSpec(8, rows_per_page=n) for n in (4, 2)])
    entries = [kvcache.Entry("block", key) for key in allocator.keys_of(range(8))]
    with pytest.raises(ValueError, match="not on the device"):
        allocator.export_entries(entries)
    allocator.import_entries(entries)
    imports = allocator.transfers().groups[1].imports
    assert allocator.pages_in_entry(1) == 2
    pages = allocator.page_table(allocator.add_sequence(range(9)), 1)
    assert imports == list(zip(pages, range(4), strict=True))
    allocator.export_entries(entries)
    assert allocator.transfers().groups[1] == kvcache.TransferGroup([], imports, [], [])


@pytest.mark.parametrize(
    ("tokens", "options", "error"),
    [
        ([1.5], {}, TypeError),
        ([[1, 2]], {}, TypeError),
        ("text", {}, TypeError),
        ([2**31], {}, ValueError),
        ([1], {"salt": 5}, TypeError),
        ([1], {"media": [(0, "digest")]}, TypeError),
        ([1], {"media": [(1, b"digest")]}, ValueError),
        ([1], {"max_hit": -1}, ValueError),
    ],
)
def test_a_bad_prompt_is_refused(tokens, options, error):
    with pytest.raises(error, match="got"):
        kvcache.PageAllocator([kvcache.PoolSpec(1)]).add_sequence(kvcache.Prompt(tokens, **options))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_model_from_a_saved_config(tmp_path, encoding):
    text = json.dumps(CONFIG, indent=1, ensure_ascii=False)
    (tmp_path / "config.json").write_text(text, encoding, newline="\r\n")
    model = kvcache.Model.from_config(tmp_path, value_format="nvfp4")
    assert model.groups == kvcache.Model.from_config(CONFIG, value_format="nvfp4").groups
    capacity = model.fit(1 << 20)
    assert model.fit("1 MiB") == capacity
    assert capacity.bytes_per_token == 2 * 2 * (36 + 22)
    assert kvcache.Cache(capacity.groups).free_pages() * 64 == capacity.tokens == 4480


def test_a_wrong_kind_of_config_is_named_with_its_path(tmp_path):
    path = tmp_path / "config.json"
    path.write_bytes(gzip.compress(json.dumps(CONFIG).encode()))
    with pytest.raises(ValueError, match=r"config\.json: .*gzip"):
        kvcache.Model.from_config(path)


def test_a_preset():
    model = kvcache.Model.preset("v4-flash", state_dtype=torch.bfloat16)
    site = model.site_of(4, "csa_state")
    assert site.layer == 1
    assert model.groups[site.group].group.window == kvcache.Window(4, stride=4, tail_only=True)
    with pytest.raises(ValueError, match='host_memory: got "lots"'):
        model.fit("60GiB", host_memory="lots")
    assert "csa_state (21 x bf16)" in repr(model)
    with pytest.raises(ValueError, match="deepseek-v4-pro"):
        kvcache.Model.preset("v5")
    with pytest.raises(TypeError, match="'fromat'"):
        kvcache.Model.preset("gqa", fromat="fp8")
