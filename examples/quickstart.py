import numpy as np  # Or PyTorch or CuPy, on the CPU or a GPU.

import kvcache

layout = kvcache.PageLayout("nvfp4", dim=128, heads=8)
key_pages, value_pages = np.zeros((2, 16, layout.page_bytes), np.uint8)
rows = np.ones((3, 8, 128), np.float16)
kvcache.store_kv(layout, key_pages, value_pages, np.array([320, 321, 322]), rows, rows)  # Page 5.

page_table, lengths = np.array([[5]]), np.array([3])
source = kvcache.AttentionSource(layout, key_pages, value_pages, page_table, lengths)
assert np.allclose(kvcache.attend(source, np.ones((1, 32, 128), np.float16)), 1)
