"""The names that the library takes or gives as strings."""

import dataclasses
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import kvcache
from kvcache import offload, stores
from kvcache.integrations.vllm._offloading import options as connector
from kvcache.integrations.vllm._settings import CONNECTOR, DTYPES, Options


def read() -> Iterator[str]:
    yield from (f"{name}: format" for name in kvcache.FORMATS)
    yield from (f"{name}: vLLM dtype" for name in DTYPES)
    yield from (f"kvcache.{field.name}: vLLM option" for field in dataclasses.fields(Options))
    for field in dataclasses.fields(connector.Options):
        yield f"{CONNECTOR}.{field.name}: vLLM connector option"
    cache = kvcache.Cache(kvcache.PageLayout("fp8", dim=16), num_pages=1, device="cpu")
    with (
        tempfile.TemporaryDirectory() as folder,
        stores.StoreTier(cache, Path(folder).as_uri(), stores.RecordOrigin("model")) as tier,
    ):
        text = cache.prometheus() + tier.prometheus()
    with offload.OffloadPool([[offload.EngineLayer(np.zeros((1, 16), np.uint8))]], 256) as pool:
        text += pool.prometheus() + offload.OffloadIndex(1).prometheus()
    for line in text.splitlines():
        if line.startswith("# TYPE "):
            name, kind = line.split()[2:]
            yield f"{name}: {kind}"
