import random
import re
import resource
import subprocess
import sys

import numpy as np
import pytest
import torch

import kvcache

LAYOUT = kvcache.PageLayout("fp8", 16, rows_per_page=4)
NAMED = re.compile(r"[\w.\[\] ,]+: ")


def good_arguments():
    pages = np.zeros((2, LAYOUT.page_bytes), np.uint8)
    return {
        "layout": LAYOUT,
        "pages": pages,
        "slots": np.array([0, 5]),
        "rows": np.ones((2, 16), np.float32),
    }


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"layout": "fp8"}, TypeError, "layout: got str, needs a kvcache.PageLayout"),
        ({"rows": None}, TypeError, "rows: got NoneType, needs an array"),
        ({"slots": [0, 5]}, TypeError, "slots: got list"),
        ({"rows": np.ones((2, 16))}, TypeError, "rows: got float64.*never converts"),
        ({"rows": np.ones((2, 16), ">f4")}, TypeError, "rows: got an array that cannot be shared"),
        (
            {"rows": torch.ones(2, 16).to_sparse()},
            TypeError,
            "rows: got a tensor with no plain memory",
        ),
        ({"rows": np.ones((2, 32), np.float32)}, ValueError, r"needs shape \[2, 16\]"),
        ({"pages": np.frombuffer(bytes(160), np.uint8).reshape(2, 80)}, ValueError, "read-only"),
        ({"slots": np.array([0, 8])}, ValueError, "slots: got 8 at index 1"),
        ({"scales": 1}, TypeError, "unexpected keyword argument 'scales'"),
        ({"search": "fast"}, ValueError, "needs one of none, quick, thorough"),
        ({"rope": 1}, TypeError, r"needs \(cos, sin\)"),
    ],
)
def test_a_bad_argument_is_named_and_changes_nothing(change, error, message):
    arguments = good_arguments() | change
    with pytest.raises(error, match=message):
        kvcache.store(**arguments)
    assert not arguments["pages"].any()


def test_any_dlpack_producer_works_as_an_argument():
    class Producer:
        def __dlpack__(self, stream=None):
            return np.full((2, 16), 448, np.float32).__dlpack__()

    arguments = good_arguments() | {"rows": Producer()}
    kvcache.store(**arguments)
    assert arguments["pages"][0, 0] == 0x7E


def junk():
    class Liar:
        shape = (2, 16)

        def __dlpack__(self, **_):
            return 5

    freed = torch.ones(2, 16)
    freed.untyped_storage().resize_(0)
    yield from (
        None,
        -1,
        0,
        2**31,
        2**70,
        1.5,
        float("nan"),
        "x",
        "\ud800",
        b"x",
        (),
        (1, 2),
        [],
        {},
        {1: 2},
    )
    yield from (
        object(),
        Liar(),
        LAYOUT,
        kvcache.PageLayout.__new__(kvcache.PageLayout),
        ("padded", 1, 2, 3),
    )
    yield from (
        freed,
        torch.ones(2, 16, device="meta"),
        torch.ones(2, 16, dtype=torch.bool),
        torch.ones([1] * 9),
    )
    yield from (
        torch.tensor(3),
        torch.ones(1, dtype=torch.int64).expand(2**40),
        np.ones((2, 16), object),
    )
    for dtype in (np.uint8, np.int32, np.int64, np.float32):
        for shape in ((), (0,), (2,), (1, 2), (2, 0), (2, 16), (16, 16), (2, 80), (2, 4, 1, 16)):
            yield np.full(shape, 3, dtype)
    yield from (np.array([2**62, -(2**63)]), np.ones((2, 16), np.float32)[::-1, ::-1])


def calls():
    good = good_arguments()
    layout, pages, slots, rows = good.values()
    table, ones = np.array([[1, 0]]), np.ones((16, 8), np.float32)
    fp4 = kvcache.quantize(np.ones((2, 32), np.float32), "nvfp4")
    state = kvcache.state_layout_of(16, "float32", rows_per_page=2)
    state_pages = np.zeros((2, state.page_bytes), np.uint8)
    cache = kvcache.Cache(layout, num_pages=2, max_batch_tokens=8)

    def read(kind):
        return lambda a, b, c: kvcache.dequantize(layout, pages, kind(a, b, c))

    def compress_store(pages, table, state_table, kv, offsets, starts, ratio, unsettled):
        batch = {"offsets": offsets, "starts": starts, "ratio": ratio, "unsettled": unsettled}
        kvcache.compress_store(
            layout, pages, table, kv, rows, state=(state, state_pages, state_table), **batch
        )

    def attend(*fields, **settings):
        kvcache.attend(kvcache.AttentionSource(*fields, **settings), query)

    query, lse = rows[:, None], np.zeros((len(rows), 1), np.float32)
    source = layout, pages, pages, table, np.array([3])
    both = kvcache.Cache(layout, values=layout, num_pages=2, max_batch_tokens=8)
    softmax = {"softmax_scale": 1, "softcap": 2, "sink_logits": lse[0].copy(), "tree_mask": slots}
    softmax |= {"out": None, "lse": lse, "workspace": None, "max_splits": 1}
    encoding = {"rope": (ones, ones), "positions": slots, "norm_weight": rows[0], "rotation": 16}
    return [
        (kvcache.store, good.values(), encoding | {"faults": None, "scale": None}),
        (kvcache.store_kv, (layout, pages, pages, slots, rows, rows), {"key_options": {}}),
        (kvcache.store_quantized, (layout, pages, slots, kvcache.gather(layout, pages, slots)), {}),
        (kvcache.gather, (layout, pages, slots), {"out": None}),
        (kvcache.dequantize, (layout, pages, slots), {"out": rows, "dtype": None}),
        (read(kvcache.PaddedSequences), (table, np.array([3]), 4), {}),
        (read(kvcache.PackedSequences), (table, slots, 5), {}),
        (read(kvcache.Positions), (table, table, None), {}),
        (kvcache.copy_pages, (layout, pages, table[0], pages, table[0]), {}),
        (kvcache.clear_pages, (layout, pages, table[0]), {}),
        (attend, source, {"value_layout": layout, "key_coding": None, "window": 2, "causal": True}),
        (kvcache.attend, (kvcache.AttentionSource(*source), query), softmax | {"offsets": None}),
        (both.attend, (0, both.padded_batch(1, len(rows)), query), softmax | {"window": 2}),
        (kvcache.merge_attention, ([(query, lse)],), {"out": None, "lse": None}),
        (kvcache.attention_workspace_bytes, ("cpu", 1), {}),
        (kvcache.quantize, (rows, "kvfp4"), {"block_size": 16, "tiled": True, "clip_mask": None}),
        (fp4.dequantize, (table,), {"out": None, "rotation": None}),
        (lambda **fields: kvcache.Quantized(**fields).dequantize(), (), vars(fp4)),
        (kvcache.matmul, (fp4, fp4), {"alpha": 1, "out": None}),
        (kvcache.untile_scales, (kvcache.tile_scales(pages), 2, 80), {}),
        (kvcache.measure_error, (rows, rows), {}),
        (kvcache.compress, (rows, rows), {"ratio": 2, "overlap": False, "bias": rows, "out": None}),
        (compress_store, (pages, table, table, rows, np.array([0, 2]), np.array([1]), 2, None), {}),
        (kvcache.PageLayout, ("fp8", 16), {"heads": 1, "rows_per_page": 2, "head_order": "HND"}),
        (
            kvcache.Cache,
            (layout,),
            {
                "num_pages": 1,
                "layers": 1,
                "memory": None,
                "max_batch_tokens": 1,
                "key_coding": None,
            },
        ),
        (cache.reserve, ({cache.add_sequence(): 0},), {}),
        (cache.padded_batch, (1, 1), {}),
        (lambda *fields: cache.lookup(kvcache.Prompt(fields[0], media=fields[1])), ([1], ()), {}),
        (cache.import_payloads, ([], np.zeros((0, 16), np.uint8)), {}),
        (cache.find, (("block", bytes(32)),), {}),
        (
            lambda **fields: kvcache.PageAllocator([kvcache.PoolSpec(**fields)]),
            (),
            {"num_pages": 1, "rows_per_page": 2, "ratio": 1, "window": 3, "host_pages": 1},
        ),
        (kvcache.Model.preset("gqa").fit, ("1GiB",), {"host_memory": 0}),
        (kvcache.state_layout_of, (16, "float32"), {"overlap": True}),
        (kvcache.Model.preset, ("gqa",), {"format": "fp8", "tensor_parallel": 1}),
    ]


def test_any_argument_is_taken_or_refused_by_name():
    choices = list(junk())
    chance = random.Random(0)
    refused, unnamed = 0, set()
    for function, arguments, options in calls():
        function(*arguments, **options)
        for _ in range(400):
            changed = dict(enumerate(arguments)) | options
            for key in chance.choices(list(changed), k=chance.randint(1, 2)):
                changed[key] = chance.choice(choices)
            named = {key: changed.pop(key) for key in options}
            try:
                function(*changed.values(), **named)
            except (TypeError, ValueError) as error:
                refused += 1
                if not NAMED.match(str(error)):
                    unnamed.add(f"{function.__name__}: {error}")
            except (MemoryError, RuntimeError):
                pass  # From an array library, for a result that is too large.
    assert refused > 5000
    assert not unnamed


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda *_: kvcache.Cache(LAYOUT, num_pages=1e3), TypeError, "num_pages: got float"),
        (lambda *_: kvcache.PageLayout("fp8", 2**63), ValueError, f"dim: got {2**63}, needs"),
        (lambda cache, _: cache.release(None), TypeError, "sequence: got NoneType, needs an int"),
        (lambda cache, _: cache.release(-1), ValueError, "sequence: got -1, needs 0 to"),
        (lambda cache, one: cache.truncate(one, 1.5), TypeError, "length: got float"),
        (lambda cache, one: cache.reserve({one: 2**63}), ValueError, f"tokens: got {2**63}"),
        (lambda cache, _: cache.commit("1"), TypeError, "step: got str"),
    ],
)
def test_a_bad_number_is_named(call, error, message):
    cache = kvcache.Cache(LAYOUT, num_pages=8)
    with pytest.raises(error, match=message):
        call(cache, cache.add_sequence())


def test_numpy_integers_are_integers():
    cache = kvcache.Cache(LAYOUT, num_pages=np.int32(8))
    sequence = np.uint64(cache.add_sequence())
    cache.commit(np.int64(cache.reserve({sequence: np.int64(3)}).step))
    assert cache.length(sequence) == 3


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"num_pages": 2**24, "max_batch_tokens": -1}, "max_batch_tokens: got -1"),
        ({"num_pages": 2**28 + 1}, "num_pages: got 268435457"),
    ],
)
def test_limits_are_checked_before_memory_is_taken(limits, message):
    # Terabytes of pages: asking for them first would be a MemoryError.
    with pytest.raises(ValueError, match=message):
        kvcache.Cache(kvcache.PageLayout("fp8", 128, heads=32), **limits)


def test_an_output_that_overlaps_an_input_is_refused(lib):
    pages, slots = lib.pages(LAYOUT, 4), lib.array([0, 5])
    kvcache.store(LAYOUT, pages, slots, lib.array(np.ones((2, 16), np.float32)))
    before = lib.numpy(pages).copy()
    inside = pages.reshape(-1)[:128].view(lib.dtype("float32")).reshape(2, 16)
    with pytest.raises(ValueError, match=r"out: .*overlaps pages"):
        kvcache.dequantize(LAYOUT, pages, slots, out=inside)
    with pytest.raises(ValueError, match=r"pages: .*overlaps rows"):
        kvcache.store(LAYOUT, pages, slots, inside)
    assert (lib.numpy(pages) == before).all()


def test_a_config_that_outgrows_memory_is_an_error_of_the_command(tmp_path):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (100 << 20,) * 2)

    config = tmp_path / "config.json"
    config.write_bytes(b'{"a":[' + b"{}," * 5_592_390 + b"0]}")
    command = [sys.executable, "-m", "kvcache", "plan", config, "--memory", "1GiB", "--json"]
    result = subprocess.run(command, preexec_fn=cap, capture_output=True, text=True, check=False)
    assert result.returncode == 1
    assert "out of host memory" in result.stdout


@pytest.mark.parametrize(
    "arguments", [["layout", "{}"], ["eval", "{}.npy"], ["plan", "gqa", "--memory", "{}"], ["{}"]]
)
def test_the_command_escapes_what_it_repeats(arguments):
    arguments = [argument.format("é\x1b[2J\x9b") for argument in arguments]
    result = subprocess.run(
        [sys.executable, "-m", "kvcache", *arguments], capture_output=True, text=True, check=False
    )
    shown = result.stdout + result.stderr
    assert result.returncode != 0
    assert not {"\x1b", "\x9b"} & set(shown)
    assert "é\\x1b[2J" in shown or len(arguments) == 1


def test_import_needs_no_array_library_and_the_command_runs():
    program = "import sys, kvcache; assert not {'torch', 'cupy', 'numpy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
    shown = subprocess.check_output([sys.executable, "-m", "kvcache", "layout", "fp8"], text=True)
    assert "8448 bytes" in shown


def test_the_package_shows_only_its_own_names():
    shown = {name for name in vars(kvcache) if not name.startswith("_")}
    assert shown - {"compat", "hf", "offload", "stores", "torch_ops"} == set(kvcache.__all__)
    assert kvcache.OutOfPagesError.__module__ == "kvcache"
    subprocess.run([sys.executable, "-c", "import kvcache; kvcache.stores.StoreTier"], check=True)
