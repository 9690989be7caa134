"""Mooncake Store as a RecordStore."""

from __future__ import annotations

import importlib
import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import parse_qsl

from kvcache.stores._store import Answer, KeyStatus, RecordStore

# From Mooncake's ErrorCode.
_NO_SPACE, _INVALID, _RPC_FAILED, _RPC_TIMED_OUT = -200, -600, -900, -901
_STATUSES = {0: KeyStatus.OK, _NO_SPACE: KeyStatus.FULL, _RPC_TIMED_OUT: KeyStatus.TIMED_OUT}
_NOT_DELIVERED = "the key exists, but its transfer failed or did not fit in local_buffer_size"
_URL = re.compile(r"mooncake://([\w.-]+)(?::(\d{1,5}))?/?(?:\?(.*))?", re.IGNORECASE)
# By Mooncake's own names. A client that lends no memory takes no record with it when it exits.
_DEFAULTS = {
    "local_hostname": "127.0.0.1",
    "metadata_server": "P2PHANDSHAKE",
    "global_segment_size": "0",
    "local_buffer_size": str(256 << 20),
    "protocol": "tcp",
    "rdma_devices": "",
}


class MooncakeStore(RecordStore):
    """A `RecordStore` on Mooncake Store, where each key gets the prefix `kvcache:`.

    Use `from_url`, or wrap a client of your own.

    Args:
        client: A `mooncake.store.MooncakeDistributedStore` whose `setup` has been called.
        name: The store's name in logs.
    """

    def __init__(self, client: Any, name: str = "mooncake") -> None:
        self._client = client
        self._name = name

    @classmethod
    def from_url(cls, url: str) -> MooncakeStore:
        """Makes a Mooncake client, and joins it to the master that a URL names.

        Args:
            url: `mooncake://MASTER[:PORT][?NAME=VALUE&...]`, where the port is 50051 by default.
                The options are those of Mooncake's `setup`: `local_hostname`, `metadata_server`,
                `global_segment_size`, `local_buffer_size`, `protocol` and `rdma_devices`. By
                default the client lends no memory to the store, so another client must.

        Raises:
            ValueError: If the URL is malformed, has an unknown option, or has an `@` in an option.
                Mooncake logs its settings, so they must hold no credential.
            ImportError: If `mooncake-transfer-engine` is not installed.
            ConnectionError: If the client cannot join the master.
        """
        match = _URL.fullmatch(url.strip())
        if match is None:
            raise ValueError("url: needs mooncake://HOST[:PORT][?NAME=VALUE&...]")
        options = dict(parse_qsl(match[3] or "", keep_blank_values=True))
        if not options.keys() <= _DEFAULTS.keys():
            raise ValueError(
                f"url: got an unknown option; mooncake:// takes {', '.join(_DEFAULTS)}"
            )
        if any("@" in value for value in options.values()):
            raise ValueError("url: got an @, but Mooncake logs its settings: give it no credential")
        master = f"{match[1]}:{match[2] or 50051}"
        try:
            client = importlib.import_module("mooncake.store").MooncakeDistributedStore()
        except ImportError as error:
            raise ImportError(
                f"mooncake:// needs the package mooncake-transfer-engine: {error}"
            ) from error
        if code := client.setup({**_DEFAULTS, **options, "master_server_addr": master}):
            raise ConnectionError(f"url: could not join mooncake://{master}: error {code}")
        return cls(client, f"mooncake://{master}")

    @property
    def name(self) -> str:
        """The store's name in logs. From a URL, it has the master's address and no option."""
        return self._name

    def put(self, keys: Sequence[str], values: Sequence[bytes]) -> list[Answer]:
        """Sets each key to its value, one key at a time.

        A value must fit in `local_buffer_size`. Once an RPC has failed or timed out, the remaining
        keys get the same answer without being tried.
        """
        # Mooncake's put keeps an old value, and its batched upsert has one status for all keys.
        answers: list[Answer] = []
        for key, value in zip(_named(keys), values, strict=True):
            code = self._client.upsert(key, value)
            hint = f"; a value of {len(value)} bytes needs a larger local_buffer_size"
            answers.append(_answer(code, hint if code == _INVALID and value else ""))
            if code in (_RPC_FAILED, _RPC_TIMED_OUT):  # Each further key would wait as long.
                break
        return answers + answers[-1:] * (len(keys) - len(answers))

    def get(self, keys: Sequence[str], max_bytes: int) -> list[Answer]:
        """Returns each key's value, from one batched call. `max_bytes` is not used.

        A key that exists but could not be transferred is `FAILED`. All the values of one call must
        fit in `local_buffer_size`.
        """
        buffers = self._client.batch_get_buffer(_named(keys))
        values = [None if buffer is None else memoryview(buffer).tobytes() for buffer in buffers]
        # It does not say why a key gave nothing.
        empty = [key for key, value in zip(keys, values, strict=True) if value is None]
        reasons = (
            Answer(KeyStatus.FAILED, error=_NOT_DELIVERED)
            if answer.status == KeyStatus.OK
            else answer
            for answer in self.exists(empty)
        )
        return [next(reasons) if value is None else Answer(KeyStatus.OK, value) for value in values]

    def exists(self, keys: Sequence[str]) -> list[Answer]:
        """Answers `OK` or `MISSING` for each key, and renews the leases of those that exist."""
        found = {0: Answer(KeyStatus.MISSING), 1: Answer(KeyStatus.OK)}
        codes = self._client.batch_is_exist(_named(keys)) if keys else []
        return [found[code] if code in found else _answer(code) for code in codes]


def _named(keys: Sequence[str]) -> list[str]:
    return [f"kvcache:{key}" for key in keys]


def _answer(code: int, hint: str = "") -> Answer:
    error = f"error {code}{hint}" if code else ""
    return Answer(_STATUSES.get(code, KeyStatus.FAILED), error=error)
