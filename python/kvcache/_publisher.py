from __future__ import annotations

from collections.abc import Sequence

from kvcache import _checks, _core
from kvcache._prefix import PrefixEvent


class EventPublisher:
    """Sends prefix events to cache-aware routers, over ZeroMQ in vLLM's format.

    It needs libzmq.so.5. Use it in the process that made it.

    endpoint: a port of * takes a free one. Events hold prompts' tokens, and nothing authenticates
        readers.
    connect: to a subscriber that binds. By default the publisher binds.
    as_arrays: each event is an array, as in older vLLMs, and not a map.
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
        """With the port that was chosen."""
        return self._native.endpoint()

    def publish(self, events: Sequence[PrefixEvent]) -> None:
        """Sends all that one `take_events` gave, with `detailed_events`. It never waits.

        After a gap in their numbers it says that all was cleared, so that a router knows too little
        and never too much. Checkpoints are left out.
        """
        self._native.publish(_checks.tuple_of("events", events, PrefixEvent))

    def close(self) -> None:
        """Waits up to a second for subscribers to get what was published."""
        self._native.close()

    def __enter__(self) -> EventPublisher:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
