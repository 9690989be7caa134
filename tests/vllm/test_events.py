"""EventPublisher, read by vLLM's own decoder."""

import msgspec
import pytest
import zmq
from vllm.distributed.kv_events import AllBlocksCleared, BlockRemoved, BlockStored, KVEventBatch
from vllm.v1.core.kv_cache_utils import maybe_convert_block_hash

import kvcache

ANY_PORT = "tcp://127.0.0.1:*"
DECODER = msgspec.msgpack.Decoder(KVEventBatch)


class Link:
    """An allocator, its publisher, and a subscriber that has joined."""

    def __init__(self, socket, publisher, **pool):
        self.socket, self.publisher = socket, publisher
        pools = [kvcache.PoolSpec(2, rows_per_page=4, **pool)]
        self.allocator = kvcache.PageAllocator(pools, max_events=8, detailed_events=True)
        # ZeroMQ drops what is published before a subscription has arrived.
        for self.sent in range(1, 1000):
            self.allocator.drop_cached()
            publisher.publish(self.allocator.take_events())
            if socket.poll(20):
                break
        while int.from_bytes(socket.recv_multipart()[1], "big") < self.sent - 1:
            pass

    def serve(self, tokens, **fields):
        sequence = self.allocator.add_sequence(kvcache.Prompt(tokens, **fields))
        left = len(tokens) - self.allocator.length(sequence)
        self.allocator.commit(self.allocator.reserve({sequence: left}))
        self.allocator.release(sequence)
        keys = self.allocator.keys_of(kvcache.Prompt(tokens, **fields))
        return [maybe_convert_block_hash(key) for key in keys]

    def relay(self):
        self.publisher.publish(self.allocator.take_events())
        topic, number, payload = self.socket.recv_multipart()
        assert number == self.sent.to_bytes(8, "big")
        self.sent += 1
        return topic, payload


@pytest.fixture
def socket():
    with zmq.Context() as context, context.socket(zmq.SUB) as subscriber:
        subscriber.subscribe(b"")
        subscriber.rcvtimeo = 20000
        yield subscriber


def stored(key, parent, tokens, medium="GPU", adapter=None):
    return BlockStored([key], parent, list(tokens), len(tokens), None, medium, adapter)


def test_vllm_reads_stores_moves_and_clearings(socket):
    with kvcache.EventPublisher(ANY_PORT, topic="kv@é", data_parallel_rank=3) as publisher:
        socket.connect(publisher.endpoint)
        link = Link(socket, publisher, host_pages=4)
        head, tail = link.serve(range(8), adapter="lóra")
        topic, payload = link.relay()
        batch = DECODER.decode(payload)
        assert (topic.decode(), batch.data_parallel_rank) == ("kv@é", 3)
        assert batch.events == [
            stored(head, None, range(4), adapter="lóra"),
            stored(tail, head, range(4, 8), adapter="lóra"),
        ]
        (other,) = link.serve([9] * 4, adapter=b"\xff")
        link.allocator.invalidate()
        assert DECODER.decode(link.relay()[1]).events == [
            stored(tail, None, [], "CPU"),
            BlockRemoved([tail], "GPU"),
            stored(other, None, [9] * 4, adapter="\\xff"),
            AllBlocksCleared(),
        ]
    with pytest.raises(ValueError, match="closed"):
        publisher.publish([])


def test_a_router_that_binds_is_told_to_forget_after_lost_events(socket):
    socket.bind(ANY_PORT)
    with kvcache.EventPublisher(socket.last_endpoint.decode(), connect=True) as publisher:
        link = Link(socket, publisher)
        for first in range(4):
            link.serve([first] * 8)
        assert AllBlocksCleared() not in DECODER.decode(link.relay()[1]).events
        link.serve([7] * 4)
        assert DECODER.decode(link.relay()[1]).events[0] == AllBlocksCleared()


def test_as_arrays_each_event_has_the_fields_in_vllm_s_order(socket):
    with kvcache.EventPublisher(ANY_PORT, as_arrays=True) as publisher:
        socket.connect(publisher.endpoint)
        link = Link(socket, publisher)
        (key,) = link.serve(range(4), adapter="lora")
        _, [[tag, *fields]], rank = msgspec.msgpack.decode(link.relay()[1])
    assert (tag, rank) == ("BlockStored", None)
    assert BlockStored(*fields) == stored(key, None, range(4), adapter="lora")


@pytest.mark.parametrize("endpoint", ["", "127.0.0.1:5557", "tcp://127.0.0.1:*\0"])
def test_a_bad_endpoint_is_named(endpoint):
    with pytest.raises(ValueError, match="endpoint: got"):
        kvcache.EventPublisher(endpoint)
