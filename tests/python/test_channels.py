import numpy as np
import pytest

import kvcache


def test_channels_mend_outliers_and_are_undone_on_read(lib, rng):
    offset = (20 * rng.standard_normal((3, 64))).astype(np.float32)
    scale = np.exp(rng.standard_normal((3, 64))).astype(np.float32)
    keys = (rng.standard_normal((50, 3, 64)) * scale + offset).astype(np.float32)
    layout = kvcache.PageLayout("nvfp4", 64, heads=3)
    pages, slots = lib.pages(layout, 1), lib.array(np.arange(50))

    def error(**options):
        kvcache.store(layout, pages, slots, lib.array(keys), **options)
        read = lib.numpy(kvcache.dequantize(layout, pages, slots, **options))
        return np.sqrt(np.mean(((read - keys) / scale) ** 2))

    assert error() > 1
    assert error(channel_offset=lib.array(offset), channel_scale=lib.array(scale)) < 0.11


@pytest.mark.parametrize(
    ("table", "error", "words"),
    [
        (2.0, TypeError, "channel_scale"),
        (np.ones(16, np.float32), ValueError, r"channel_scale: got .*needs float32 of \[32\]"),
        (np.zeros(32, np.float32), ValueError, "channel_scale: got 0 at index 0"),
    ],
)
def test_a_bad_table_is_refused(table, error, words):
    with pytest.raises(error, match=words):
        kvcache.quantize(np.ones((2, 32), np.float32), channel_scale=table)
