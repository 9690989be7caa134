"""What every back end must do."""

import random
import threading

from kvcache.stores import Answer, KeyStatus, RecordStore, StoreQueue

OK, MISSING, FULL, TIMED_OUT, FAILED = KeyStatus


class DictStore(RecordStore):
    def __init__(self):
        self.values = {}
        self.running = threading.Event()  # Clear it to hang every call.
        self.running.set()
        self.entered = threading.Event()

    def put(self, keys, values):
        self._enter()
        self.values.update(zip(keys, values, strict=True))
        return [Answer(OK)] * len(keys)

    def get(self, keys, max_bytes):
        self._enter()
        return [Answer(OK, self.values[k]) if k in self.values else Answer(MISSING) for k in keys]

    def exists(self, keys):
        self._enter()
        return [Answer(OK if key in self.values else MISSING) for key in keys]

    def _enter(self):
        self.entered.set()
        self.running.wait()


class LruStore(DictStore):
    """It keeps the `capacity` values that were used last, and counts the keys it is asked about."""

    def __init__(self, capacity):
        super().__init__()
        self.capacity, self.asked, self._lock = capacity, 0, threading.Lock()

    def put(self, keys, values):
        return self._use(super().put, keys, values)

    def get(self, keys, max_bytes):
        return self._use(super().get, keys, max_bytes)

    def exists(self, keys):
        return self._use(super().exists, keys)

    def _use(self, call, keys, *arguments):
        with self._lock:
            self.asked += len(keys)
            answers = call(keys, *arguments)
            for key in keys:
                if key in self.values:
                    self.values[key] = self.values.pop(key)
            while len(self.values) > self.capacity:
                del self.values[next(iter(self.values))]
            return answers


def statuses(answers):
    return [answer.status for answer in answers]


def check_acts_as_a_dict(store, shortest=0):
    """Random batches, through a queue, against a dict."""
    rng = random.Random(0)
    model = {}
    with StoreQueue(store, timeout=60) as queue:
        for _ in range(60):
            keys = [f"key-{i}" for i in rng.sample(range(40), rng.choice([0, 1, 3, 20]))]
            op = rng.choice(["put", "get", "exists"])
            if op == "put":
                values = [rng.randbytes(rng.choice([shortest, 1, 4097, 300_000])) for _ in keys]
                assert queue.put(keys, values).wait() == [Answer(OK)] * len(keys)
                model.update(zip(keys, values, strict=True))
            elif op == "get":
                expected = [Answer(OK, model[k]) if k in model else Answer(MISSING) for k in keys]
                assert queue.get(keys, 300_000).wait() == expected
            else:
                expected = [Answer(OK if key in model else MISSING) for key in keys]
                assert queue.exists(keys).wait() == expected

        keys = ["a", "../b", "", "c" * 129, "d" * 128]
        assert statuses(queue.put(keys, [b"value"] * 5).wait()) == [OK, FAILED, FAILED, FAILED, OK]
        too_long = Answer(FAILED, error="max_bytes: the value has 5 bytes")
        assert queue.get(["a"], 4).wait() == [too_long]


def check_kill_in_mid_transfer(store, kill):
    """The server dies under a stream of large puts and gets. No key gives a wrong byte."""
    values = [random.Random(i).randbytes(1 << 20) for i in range(8)]
    keys = [f"large-{i}" for i in range(8)]
    assert statuses(store.put(keys, values)) == [OK] * 8
    rounds = threading.Semaphore(0)
    outcomes = {}

    def transfer(name, call, expected):
        while (answers := call()) == expected:
            rounds.release()
        outcomes[name] = answers

    stored = [Answer(OK, value) for value in values]
    fresh = [f"fresh-{i}" for i in range(8)]
    threads = [
        threading.Thread(target=transfer, args=arguments, daemon=True)
        for arguments in (
            ("put", lambda: store.put(fresh, values), [Answer(OK)] * 8),
            ("get", lambda: store.get(keys, 1 << 20), stored),
        )
    ]
    for thread in threads:
        thread.start()
    for _ in range(4):
        assert rounds.acquire(timeout=60), outcomes
    kill()
    for thread in threads:
        thread.join(120)
    assert {FAILED, TIMED_OUT} & set(statuses(outcomes["put"]))
    for answer, whole in zip(outcomes["get"], stored, strict=True):
        assert answer == whole or (answer.status in (FAILED, TIMED_OUT) and answer.error)
