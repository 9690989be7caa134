"""Publishing the prefix cache's events over ZeroMQ."""

from __future__ import annotations

from collections.abc import Sequence

from kvcache import _checks, _core
from kvcache._prefix import PrefixEvent


class EventPublisher:
    """Sends prefix events to cache-aware routers, over ZeroMQ in vLLM's format.

    One thread at a time may use it, in the process that made it. As a context manager, it closes on
    exit.

    Args:
        endpoint: The ZeroMQ address, where a port of `*` takes a free one. Events hold prompts'
            tokens and nothing authenticates readers, so open it only to a network that you trust.
        connect: Whether to connect to a subscriber that binds. By default the publisher binds.
        topic: The topic of each message.
        data_parallel_rank: The rank that each message names, as in vLLM.
        as_arrays: Whether each event is an array, as older releases of vLLM send it, and not a map.

    Raises:
        RuntimeError: If `libzmq.so.5` cannot be loaded.
    """

    def __init__(
        self,
        endpoint: str = "tcp://127.0.0.1:5557",
        *,
        connect: bool = False,
        topic: str = "",
        data_parallel_rank: int | None = None,
        as_arrays: bool = False,
    ) -> None:
        self._native = _core.Publisher(
            {
                "endpoint": endpoint,
                "connect": connect,
                "topic": topic,
                "data_parallel_rank": data_parallel_rank,
                "as_arrays": as_arrays,
            }
        )

    @property
    def endpoint(self) -> str:
        """The ZeroMQ address, with the port that was chosen for `*`."""
        return self._native.endpoint()

    def publish(self, events: Sequence[PrefixEvent]) -> None:
        """Sends the events of one `take_events` call as one message, and never waits.

        The cache must have `detailed_events`. Checkpoints are left out. After a gap in the events'
        numbers, the publisher reports that all blocks were cleared, so that a router never counts
        on a block whose eviction it missed.
        """
        self._native.publish(_checks.tuple_of("events", events, PrefixEvent))

    def close(self) -> None:
        """Closes the socket, after waiting up to a second for subscribers to get what was sent."""
        self._native.close()

    def __enter__(self) -> EventPublisher:
        """Returns the publisher."""
        return self

    def __exit__(self, *_: object) -> None:
        """Calls `close`."""
        self.close()
