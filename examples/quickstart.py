import numpy as np  # Or PyTorch or CuPy, on the CPU or a GPU.

import kvcache

layout = kvcache.PageLayout("fp8", dim=128)
pages = np.zeros((16, layout.page_bytes), np.uint8)
slots, keys = np.array([5, 70, 71]), np.ones((3, 128), np.float16)
kvcache.store(layout, pages, slots, keys)
assert np.allclose(kvcache.dequantize(layout, pages, slots), keys)
