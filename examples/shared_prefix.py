"""One process prefills a prompt, and a second gets all of it from a store.

python shared_prefix.py prefill file:///tmp/kv
python shared_prefix.py hit file:///tmp/kv      # Or valkey://HOST, or mooncake://HOST.
"""

import hashlib
import sys

import numpy as np

import kvcache
from kvcache import stores

LAYERS, TOKENS = 4, 1024
role, url = sys.argv[1:]
cache = kvcache.Cache(kvcache.PageLayout("fp8", dim=128), layers=LAYERS, num_pages=64)
# A server would leave max_hit alone, to get the last token's logits.
prompt = kvcache.Prompt(np.arange(TOKENS), max_hit=TOKENS)

with stores.StoreTier(cache, url, stores.RecordOrigin("example-model")) as tier:
    fetch = tier.fetch(prompt)
    fetch.wait()  # A server would run other requests' steps meanwhile.
    tier.import_fetched(fetch)
    sequence = cache.add_sequence(prompt)
    hit = cache.length(sequence)

    if hit < TOKENS:
        if role != "prefill":
            sys.exit(f"The store had only {hit} of {TOKENS} tokens.")
        batch = cache.reserve({sequence: TOKENS - hit})
        for layer in range(LAYERS):
            # Unseeded, so the other process can get these bytes only from the store.
            rows = np.random.default_rng().standard_normal((TOKENS - hit, 128), np.float32)
            cache.store(layer, batch.slots, rows)
        cache.commit(batch)
        tier.save(sequence)
        tier.flush()

pages = np.stack([cache.pages(layer)[cache.page_table(sequence)] for layer in range(LAYERS)])
print(f"hit {hit} of {TOKENS} tokens; SHA-256 of the pages {hashlib.sha256(pages).hexdigest()}")
