from __future__ import annotations

import abc
import enum
import functools
import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple

from kvcache import _arrays, _core

_PUT, _GET, _EXISTS = range(3)


class KeyStatus(enum.IntEnum):
    OK = 0
    MISSING = 1
    FULL = 2
    TIMED_OUT = 3
    FAILED = 4


class Answer(NamedTuple):
    """What became of one key. `error` is logged, so it must hold no credential."""

    status: KeyStatus
    value: bytes = b""
    error: str = ""


class RecordStore(abc.ABC):
    """Keeps bytes by key. Subclass it for a back end of your own.

    Each method answers every key, in order. Calls block, come from several threads at once, and
    must return in the end. A store may forget any key at any time. An exception fails the batch.
    """

    @property
    def name(self) -> str:
        """For logs, and so with no credential."""
        return type(self).__name__

    @abc.abstractmethod
    def put(self, keys: Sequence[str], values: Sequence[bytes]) -> Sequence[Answer]:
        """Replaces each value. A reader sees all of one or none."""

    @abc.abstractmethod
    def get(self, keys: Sequence[str], max_bytes: int) -> Sequence[Answer]:
        """The caller has no use for a value longer than `max_bytes`."""

    @abc.abstractmethod
    def exists(self, keys: Sequence[str]) -> Sequence[Answer]:
        """It should count as a use of each key: a tier does not put again what exists."""

    def __repr__(self) -> str:
        return f"<RecordStore {self.name}>"


class _BuiltIn(RecordStore):
    def __init__(self, native: _core.Store) -> None:
        self._native = native

    @property
    def name(self) -> str:
        return self._native.name()

    def put(self, keys: Sequence[str], values: Sequence[bytes]) -> list[Answer]:
        return _answers(self._native.call(*_checked(_PUT, keys, values)))

    def get(self, keys: Sequence[str], max_bytes: int) -> list[Answer]:
        return _answers(self._native.call(*_checked(_GET, keys, max_bytes=max_bytes)))

    def exists(self, keys: Sequence[str]) -> list[Answer]:
        return _answers(self._native.call(*_checked(_EXISTS, keys)))


def open_store(url: str) -> RecordStore:
    """Opens file:///PATH, valkey[s]://[USER:PASSWORD@]HOST[:PORT][/DB] or mooncake://HOST[:PORT].

    docs/tiers.md has the options. No error repeats the URL.
    """
    _arrays.expect("url", url, (str,), "a str")
    if url.strip().lower().startswith("mooncake://"):
        from kvcache.stores._mooncake import MooncakeStore

        return MooncakeStore.from_url(url)
    return _BuiltIn(_core.open_store(url))


class StoreRequest:
    """A call in the background."""

    def __init__(self, native: _core.Request, /) -> None:
        self._native = native

    def done(self) -> bool:
        """True once the call has ended or its time is up."""
        return self._native.done()

    def wait(self) -> list[Answer]:
        """Blocks until done. If time ran out, a put may still take effect."""
        return _answers(self._native.wait())


class StoreQueue:
    """Makes a store, or the URL of one, asynchronous.

    No method blocks: with `max_waiting` requests not yet started, every key of the next is FULL.
    `timeout` seconds after its submission, every key of an unfinished request is TIMED_OUT.
    """

    def __init__(
        self,
        store: RecordStore | str,
        *,
        threads: int = 2,
        max_waiting: int = 256,
        timeout: float = 10.0,
    ) -> None:
        options = {"threads": threads, "max_waiting": max_waiting, "timeout": timeout}
        self._native = _core.Queue(native_store(store), options)

    def put(self, keys: Sequence[str], values: Sequence[bytes]) -> StoreRequest:
        return StoreRequest(self._native.submit(*_checked(_PUT, keys, values)))

    def get(self, keys: Sequence[str], max_bytes: int) -> StoreRequest:
        return StoreRequest(self._native.submit(*_checked(_GET, keys, max_bytes=max_bytes)))

    def exists(self, keys: Sequence[str]) -> StoreRequest:
        return StoreRequest(self._native.submit(*_checked(_EXISTS, keys)))

    def close(self) -> None:
        """Fails the requests that have not started, and waits for the others.

        After Ctrl-C, or from inside the store's own call, the closing ends in the background.
        """
        self._native.close()

    def __enter__(self) -> StoreQueue:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def native_store(store: RecordStore | str) -> _core.Store:
    _arrays.expect("store", store, (RecordStore, str), "a RecordStore or a URL")
    opened = open_store(store) if isinstance(store, str) else store
    if isinstance(opened, _BuiltIn):
        return opened._native
    return _core.Store(str(opened.name), functools.partial(_serve, opened))


def _checked(
    op: int, keys: Sequence[str], values: Sequence[bytes] = (), max_bytes: int = 0
) -> tuple[int, Sequence[str], Sequence[bytes], int]:
    for name, given, kind in (("keys", keys, str), ("values", values, bytes)):
        _arrays.expect(name, given, (list, tuple), f"a list of {kind.__name__}")
        for element in given:
            _arrays.expect(name, element, (kind,), f"a list of {kind.__name__}")
    if op == _PUT and len(values) != len(keys):
        raise ValueError(f"values: got {len(values)}, needs one for each of {len(keys)} keys")
    if not 0 <= _arrays.integer("max_bytes", max_bytes) < 2**40:
        raise ValueError(f"max_bytes: got {max_bytes}, needs 0 or more, and less than 2**40")
    return op, keys, values, max_bytes


def _answers(native: list[dict[str, Any]]) -> list[Answer]:
    return [
        Answer(KeyStatus(one["status"]), one["value"], one["error"].decode(errors="replace"))
        for one in native
    ]


def _serve(
    store: RecordStore, op: int, keys: list[str], values: list[bytes], max_bytes: int
) -> list[Answer]:
    try:
        if op == _PUT:
            answers = store.put(keys, values)
        else:
            answers = store.get(keys, max_bytes) if op == _GET else store.exists(keys)
    except BaseException as error:
        # Its message is not ours, and might quote a URL.
        place = traceback.extract_tb(error.__traceback__)[-1]
        problem = f"it raised {type(error).__name__} at {place.filename}:{place.lineno}"
    else:
        try:
            return [
                Answer(KeyStatus(answer.status), _as_bytes(answer.value), str(answer.error))
                for answer, _ in zip(answers, keys, strict=True)
            ]
        except (AttributeError, TypeError, ValueError):
            problem = "it must return an Answer for each key"
    return [Answer(KeyStatus.FAILED, error=problem)] * len(keys)


def _as_bytes(value: bytes) -> bytes:
    return value if type(value) is bytes else memoryview(value).tobytes()
