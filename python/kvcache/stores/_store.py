"""The interface of a store, the built-in stores, and the queue that makes one asynchronous."""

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
    """The outcome of a store's call for one key."""

    OK = 0
    """The value was put or got, or the key exists."""
    MISSING = 1
    """The store does not have the key."""
    FULL = 2
    """The store had no room for the value, or a `StoreQueue` had none for the request."""
    TIMED_OUT = 3
    """No answer came in time. A put may still take effect."""
    FAILED = 4
    """The call failed in any other way, which `Answer.error` describes."""


class Answer(NamedTuple):
    """A store's result for one key."""

    status: KeyStatus
    """Whether the call succeeded for the key."""
    value: bytes = b""
    """The key's value after a successful get, and otherwise empty."""
    error: str = ""
    """Why the call failed. It is logged, so it must hold no credential."""


class RecordStore(abc.ABC):
    """A place that keeps bytes by key. Subclass it for a back end of your own.

    Each method returns an `Answer` for every key, in order. Keys have up to 128 letters, digits,
    hyphens and underscores. Calls may block and come from several threads at once. A time-out
    cannot interrupt a call, so each must return in the end. An exception fails every key of its
    call.

    A store may forget any key at any time. If it evicts, it should lose the least recently used
    keys first. Every call is a use, and within a call later keys count as more recent.
    """

    @property
    def name(self) -> str:
        """The store's name in logs, which must hold no credential. The default is the class's."""
        return type(self).__name__

    @abc.abstractmethod
    def put(self, keys: Sequence[str], values: Sequence[bytes]) -> Sequence[Answer]:
        """Sets each key to its value, replacing any old one.

        A reader must see the whole of a value or none of it, and `exists` must see the key once
        this call has returned.
        """

    @abc.abstractmethod
    def get(self, keys: Sequence[str], max_bytes: int) -> Sequence[Answer]:
        """Returns each key's value in an `Answer`, or the status `MISSING`.

        The caller has no use for a value longer than `max_bytes`. The directory and Valkey stores
        answer `FAILED` for one.
        """

    @abc.abstractmethod
    def exists(self, keys: Sequence[str]) -> Sequence[Answer]:
        """Answers `OK` for each key that the store has, and `MISSING` for each other.

        It should count as a use of each key, since a `StoreTier` does not put again what exists.
        """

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
    """Opens a built-in store by its URL.

    The URL has one of these forms, and docs/tiers.md lists the options of each:

    - `file:///PATH` is a directory with a file for each record.
    - `valkey://[USER:PASSWORD@]HOST[:PORT][/DB]` is Valkey or Redis, and `valkeys://` adds TLS.
      `redis://` and `rediss://` mean the same. The server is not contacted until the first call.
    - `mooncake://HOST[:PORT]` is Mooncake Store, as `MooncakeStore.from_url` opens it.

    No error message repeats the URL, which may hold a password.

    Raises:
        ValueError: If the URL is invalid.
        RuntimeError: If the URL is Valkey's and `has_valkey()` is False.
    """
    _arrays.expect("url", url, (str,), "a str")
    if url.strip().lower().startswith("mooncake://"):
        from kvcache.stores._mooncake import MooncakeStore

        return MooncakeStore.from_url(url)
    return _BuiltIn(_core.open_store(url))


class StoreRequest:
    """A store's call that a `StoreQueue` runs in the background. Dropping it does not cancel it."""

    def __init__(self, native: _core.Request, /) -> None:
        self._native = native

    def done(self) -> bool:
        """Returns whether the call has ended or timed out, without blocking."""
        return self._native.done()

    def wait(self) -> list[Answer]:
        """Blocks until `done`, and returns an `Answer` for each key.

        If the time ran out, every key is `TIMED_OUT`, but a put may still take effect.
        """
        return _answers(self._native.wait())


class StoreQueue:
    """Runs a store's blocking calls on background threads.

    `put`, `get` and `exists` never block, and any thread may call them. As a context manager, the
    queue closes on exit.

    Args:
        store: A `RecordStore`, or a URL for `open_store`.
        threads: The number of threads that call the store.
        max_waiting: How many requests may wait for a thread. Every key of a further one is `FULL`.
        timeout: The seconds from a request's submission after which, if it is unfinished, every key
            is `TIMED_OUT`.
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
        """Submits `RecordStore.put`, which sets each key to its value."""
        return StoreRequest(self._native.submit(*_checked(_PUT, keys, values)))

    def get(self, keys: Sequence[str], max_bytes: int) -> StoreRequest:
        """Submits `RecordStore.get`. A key whose value is longer than `max_bytes` is `FAILED`."""
        return StoreRequest(self._native.submit(*_checked(_GET, keys, max_bytes=max_bytes)))

    def exists(self, keys: Sequence[str]) -> StoreRequest:
        """Submits `RecordStore.exists`, which asks which of the keys the store has."""
        return StoreRequest(self._native.submit(*_checked(_EXISTS, keys)))

    def close(self) -> None:
        """Fails the requests that have not started, and waits for the others.

        After Ctrl-C, or when called from inside the store's own call, the closing finishes in the
        background. Later requests raise `ValueError`.
        """
        self._native.close()

    def __enter__(self) -> StoreQueue:
        """Returns the queue."""
        return self

    def __exit__(self, *exception: object) -> None:
        """Calls `close`."""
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
