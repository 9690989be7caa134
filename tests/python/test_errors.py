import contextlib
import random
import subprocess
import sys

import numpy as np
import pytest
import torch

import kvcache

LAYOUT = kvcache.PageLayout("fp8", 16, rows_per_page=4)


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
            {"num_pages": 1, "layers": 1, "memory": None, "max_batch_tokens": 1},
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


def test_no_argument_crashes_the_interpreter():
    choices = list(junk())
    chance = random.Random(0)
    refused = 0
    for function, arguments, options in calls():
        function(*arguments, **options)
        for _ in range(400):
            changed = dict(enumerate(arguments)) | options
            for key in chance.choices(list(changed), k=chance.randint(1, 2)):
                changed[key] = chance.choice(choices)
            named = {key: changed.pop(key) for key in options}
            refused += 1
            # The array libraries raise the last two, for a result that is too large.
            with contextlib.suppress(
                TypeError, ValueError, AttributeError, MemoryError, RuntimeError
            ):
                function(*changed.values(), **named)
                refused -= 1
    assert refused > 5000


def test_import_needs_no_array_library_and_the_command_runs():
    program = "import sys, kvcache; assert not {'torch', 'cupy', 'numpy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
    shown = subprocess.check_output([sys.executable, "-m", "kvcache", "layout", "fp8"], text=True)
    assert "8448 bytes" in shown


def test_the_package_shows_only_its_own_names():
    shown = {name for name in vars(kvcache) if not name.startswith("_")}
    assert shown - {"compat", "hf", "stores", "torch_ops"} == set(kvcache.__all__)
    assert kvcache.OutOfPagesError.__module__ == "kvcache"
    subprocess.run([sys.executable, "-c", "import kvcache; kvcache.stores.StoreTier"], check=True)
