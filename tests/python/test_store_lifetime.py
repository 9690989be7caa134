"""Tiers, queues and publishers across fork, close, Ctrl-C, collection and exit.

What could crash or hang runs in a process of its own: `run(scene)` calls a function of this file.
"""

import contextlib
import gc
import logging
import os
import signal
import subprocess
import sys
import threading
import time
import weakref

import numpy as np
import pytest
from store_checks import DictStore, statuses
from store_servers import Valkey

import kvcache
from kvcache.stores import KeyStatus, RecordOrigin, StoreQueue, StoreTier, open_store

LAYOUT = kvcache.PageLayout("fp8", 16)
PROMPT = list(range(200))


def run(scene, *arguments):
    command = [sys.executable, "-W", "ignore", __file__, scene.__name__, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=30, check=False)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def new_tier(store):
    cache = kvcache.Cache(LAYOUT, num_pages=16)
    return StoreTier(cache, store, RecordOrigin("m"), fetch_bytes="1MiB", save_bytes="1MiB")


def start_save(tier):
    sequence = tier.cache.add_sequence(PROMPT)
    tier.cache.commit(tier.cache.reserve({sequence: len(PROMPT)}))
    tier.save(sequence)


def stuck_store():
    store = DictStore()
    store.running.clear()
    return store


def failing_tier():
    """Its next flush logs a warning."""
    store = DictStore()
    store.exists = None
    tier = new_tier(store)
    start_save(tier)
    return tier


def on_warning(action):
    handler = logging.Handler()
    handler.lock = None  # Or logging's own shutdown would wait for the handler.
    handler.emit = lambda _: action()
    logging.getLogger("kvcache").handlers = [handler]


def thread_count():
    return len(os.listdir("/proc/self/task"))


def await_thread_count(count):
    deadline = time.monotonic() + 5
    while thread_count() > count:
        assert time.monotonic() < deadline, "threads are left"
        time.sleep(0.002)


def in_child(action):
    """The child leaves as a program does, through atexit and finalization."""
    if (child := os.fork()) == 0:
        signal.alarm(10)
        action()
        sys.exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0


def fork_beside_threads(folder):
    store = stuck_store()
    idle, tier, queue = new_tier(f"file://{folder}"), new_tier(store), StoreQueue(store)
    fetch, request = tier.fetch(PROMPT), queue.exists(["a"])
    store.entered.wait()

    def use():
        calls = [idle.poll, tier.flush, tier.metrics, lambda: tier.fetch(PROMPT)]
        calls += [fetch.wait, fetch.progress, fetch.cancel, request.wait, request.done]
        for call in [*calls, lambda: queue.exists(["a"])]:
            with pytest.raises(RuntimeError, match="a forked child needs one of its own"):
                call()
        for owner in idle, tier, queue:
            owner.close()
        with StoreQueue(DictStore()) as own:
            assert statuses(own.exists(["a"]).wait()) == [KeyStatus.MISSING]

    try:
        in_child(lambda: None)
        in_child(use)
    except AssertionError:
        os._exit(1)
    store.running.set()
    assert statuses(request.wait()) == [KeyStatus.MISSING]


def test_a_forked_child_exits_and_is_refused_its_parent_s_objects(tmp_path):
    run(fork_beside_threads, tmp_path)


def fork_with_connection(url):
    store = open_store(url)
    store.put(["a"], [b"1"])

    def get():
        assert store.get(["a"], 1)[0].value == b"1"

    in_child(get)
    get()


def test_a_forked_child_does_not_share_a_store_s_connection(tmp_path):
    def connections():
        stats = server.ask("INFO", "stats")
        return int(stats.split("total_connections_received:")[1].split()[0])

    with Valkey(tmp_path) as server:
        before = connections()
        run(fork_with_connection, f"valkey://{server.address}")
        assert connections() - before == 3  # The parent, the child, and this question.


def close_during_flush(how):
    before = thread_count()
    tier = failing_tier()
    during = []

    def close():
        if how == "thread":
            closer = threading.Thread(target=tier.close)
            closer.start()
            closer.join()
        elif how == "signal":
            signal.signal(signal.SIGUSR1, lambda *_: tier.close())
            signal.raise_signal(signal.SIGUSR1)
        else:
            tier.close()
        during.append(thread_count())

    on_warning(close)
    with contextlib.suppress(ValueError):
        tier.flush()
    assert during[0] >= before + 4  # The tier was still whole.
    with pytest.raises(ValueError, match="closed"):
        tier.poll()
    await_thread_count(before)


@pytest.mark.parametrize("how", ["log handler", "signal", "thread"])
def test_a_tier_closed_during_a_call_lasts_until_it_returns(how):
    run(close_during_flush, how)


def close_from_store():
    before = thread_count()
    store, both = DictStore(), threading.Barrier(2)
    queue, exists = StoreQueue(store), store.exists

    def close_and_answer(keys):
        both.wait()
        queue.close()
        both.wait(2)
        return exists(keys)

    store.exists = close_and_answer
    for request in [queue.exists(["a"]), queue.exists(["b"])]:
        assert statuses(request.wait()) == [KeyStatus.MISSING]
    await_thread_count(before)


def test_a_store_can_close_its_own_queue():
    run(close_from_store)


def exit_beside_daemon(inside, folder):
    class SlowExit:
        """Lets the daemon ask for the GIL while the interpreter finalizes."""

        def __del__(self, sleep=time.sleep):
            sleep(0.1)

    class SlowArray(np.ndarray):
        def __dlpack__(self, **_):
            spin()

    def spin():
        while True:
            time.sleep(0.001)

    def python_store_after_atexit():
        store = DictStore()
        store.exists = lambda _: spin()
        with contextlib.suppress(SystemExit):
            while True:
                queue.exists(["a"]).wait()
        StoreQueue(store).exists(["a"]).wait()

    def loop():
        while True:
            call()

    rows = np.ones((4096, 128), np.float32)
    directory = open_store(f"file://{folder}")
    queue, tier = StoreQueue(directory), failing_tier()
    on_warning(spin)
    call = {
        "store": lambda: directory.put(["a"], [b"1"]),
        "queue": lambda: queue.put(["a"], [b"1"]).wait(),
        "new queue": lambda: StoreQueue(directory).close(),
        "late queue": python_store_after_atexit,
        "log handler": tier.flush,
        "operation": lambda: kvcache.quantize(rows, "nvfp4"),
        "array": lambda: kvcache.quantize(rows.view(SlowArray), "nvfp4"),
    }[inside]
    sys.modules["slow_exit"] = SlowExit()
    threading.Thread(target=loop, daemon=True).start()
    time.sleep(0.1)


@pytest.mark.parametrize(
    "inside", ["store", "queue", "new queue", "late queue", "log handler", "operation", "array"]
)
def test_the_interpreter_can_exit_while_a_daemon_thread_is_inside(inside, tmp_path):
    run(exit_beside_daemon, inside, tmp_path)


def interrupt_waits():
    store = stuck_store()
    tier, queue = new_tier(store), StoreQueue(store)
    fetch, request = tier.fetch(PROMPT), queue.exists(["a"])
    start_save(tier)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for wait in fetch.wait, request.wait, tier.flush, tier.close, queue.close:
        start = time.monotonic()
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        with pytest.raises(KeyboardInterrupt):
            wait()
        if time.monotonic() - start > 2:
            os._exit(1)
    # The store is still stuck, and the exit does not wait for it again.


def test_ctrl_c_ends_every_wait():
    run(interrupt_waits)


def interrupt_log_handler():
    tier = failing_tier()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    on_warning(lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        tier.flush()


def test_ctrl_c_in_a_log_handler_is_not_lost():
    run(interrupt_log_handler)


@pytest.mark.parametrize("make", [new_tier, StoreQueue])
def test_a_store_that_refers_to_its_owner_is_collected(make):
    before = thread_count()
    store = DictStore()
    store.owner = make(store)
    alive = weakref.ref(store)
    owner = store.owner
    del store
    gc.collect()
    assert alive() is not None

    del owner
    gc.collect()
    assert alive() is None
    await_thread_count(before)


def drop_while_store_is_stuck():
    before = thread_count()
    store = stuck_store()
    queue = StoreQueue(store, timeout=20)
    request = queue.exists(["a"])
    store.entered.wait()
    del queue
    assert not request.done()
    store.running.set()
    assert statuses(request.wait()) == [KeyStatus.MISSING]
    await_thread_count(before)


def test_dropping_a_queue_does_not_wait_for_ever():
    run(drop_while_store_is_stuck)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
