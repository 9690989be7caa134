"""The queue, stores written in Python, URLs and the directory."""

import os
import random
import shutil
import subprocess
import sys
import time

import pytest
from store_checks import (
    FAILED,
    FULL,
    MISSING,
    OK,
    TIMED_OUT,
    DictStore,
    check_acts_as_a_dict,
    statuses,
)
from store_servers import isolated

from kvcache.stores import Answer, StoreQueue, has_valkey, open_store


def test_a_python_store_acts_as_a_dict():
    check_acts_as_a_dict(DictStore())


def test_a_directory_acts_as_a_dict(tmp_path):
    check_acts_as_a_dict(open_store(f"file://{tmp_path}/new/folder"))
    assert (tmp_path / "new/folder").stat().st_mode & 0o777 == 0o700
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["folder"]


def test_a_full_queue_refuses_at_once():
    store = DictStore()
    store.running.clear()
    with StoreQueue(store, threads=1, max_waiting=1, timeout=60) as queue:
        running = queue.put(["a"], [b"1"])
        store.entered.wait()
        waiting, refused = queue.put(["b"], [b"2"]), queue.put(["c"], [b"3"])
        done = [request.done() for request in (running, waiting, refused)]
        store.running.set()
        assert done == [False, False, True]
        assert statuses(running.wait() + waiting.wait() + refused.wait()) == [OK, OK, FULL]
    assert store.values == {"a": b"1", "b": b"2"}
    with pytest.raises(ValueError, match="closed"):
        queue.exists(["a"])


def test_a_request_that_timed_out_stays_so():
    store = DictStore()
    store.values["a"] = b"1"
    store.running.clear()
    with StoreQueue(store, timeout=0.01) as queue:
        request = queue.get(["a"], 1)
        answers = request.wait()
        store.running.set()
    assert answers == request.wait() == [Answer(TIMED_OUT, b"", "no answer within the time-out")]


@pytest.mark.parametrize(
    ("get", "words"),
    [
        (lambda *_: int("secret"), "raised ValueError at " + __file__),
        (lambda *_: sys.exit("secret"), "raised SystemExit"),
        (lambda *_: None, "an Answer for each key"),
        (lambda *_: [Answer(OK)], "an Answer for each key"),
        (lambda *_: [Answer(9)] * 2, "an Answer for each key"),
        (lambda *_: [Answer(OK, 5)] * 2, "an Answer for each key"),
    ],
)
def test_a_broken_python_store_fails_its_batch(get, words):
    store = DictStore()
    store.get = get
    with StoreQueue(store) as queue:
        answers = queue.get(["a", "b"], 8).wait()
    assert statuses(answers) == [FAILED, FAILED]
    assert words in answers[1].error
    assert "secret" not in answers[1].error


def test_the_interpreter_can_exit_during_a_python_store_s_call():
    code = """if True:
        import time
        from store_checks import DictStore
        from kvcache.stores import StoreQueue
        store = DictStore()
        store.put = lambda *_: store.entered.set() or time.sleep(0.1) or print("ended")
        queue = StoreQueue(store)
        queue.put(["a"], [b"1"])
        store.entered.wait()
    """
    here = os.path.dirname(__file__)
    assert subprocess.check_output([sys.executable, "-c", code], cwd=here, timeout=60) == b"ended\n"


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda s: s.put("ab", [b"1", b"2"]), TypeError, "keys: got str"),
        (lambda s: s.put(["a"], ["1"]), TypeError, "values: got str"),
        (lambda s: s.put(["a"], []), ValueError, "values: got 0"),
        (lambda s: s.get(["a"], -1), ValueError, "max_bytes: got -1"),
        (lambda s: StoreQueue(s, threads=0), ValueError, "threads: got 0"),
        (lambda s: StoreQueue(s, max_waiting=0), ValueError, "max_waiting: got 0"),
        (lambda s: StoreQueue(s, timeout=float("inf")), ValueError, "timeout: got"),
        (lambda s: StoreQueue(s, timeout="1"), TypeError, "timeout: got str"),
        (lambda s: StoreQueue({}), TypeError, "store: got dict"),
    ],
)
def test_bad_arguments(tmp_path, call, error, words):
    with pytest.raises(error, match=words):
        call(open_store(f"file://{tmp_path}"))


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("/secret", "no scheme"),
        ("http://:secret@127.0.0.1", "unknown scheme"),
        ("file://secret/folder", "absolute path"),
        ("file://", "absolute path"),
        ("file:///dev/null/x?capacity=secret", "capacity: needs"),
        ("file:///dev/null/x?secret=1", "takes capacity"),
        ("file:///dev/null/x", "Not a directory"),
        ("mooncake://:secret@127.0.0.1", "needs mooncake://HOST"),
        ("mooncake://127.0.0.1?secret=1", "unknown option"),
        ("mooncake://127.0.0.1?metadata_server=redis://:secret@127.0.0.1", "no credential"),
        ("valkey://user:secret", "bad port"),
        ("valkey://user:12/secret@127.0.0.1", "%2F"),
        ("valkey://user:secret%@127.0.0.1", "%25"),
        ("valkey://:secret@127.0.0.1:70000", "bad port"),
        ("valkey://:secret@", "got 0 hosts"),
        ("valkey://:secret@127.0.0.1:1,127.0.0.1:2", "cluster=true"),
        ("valkey://127.0.0.1/secret", "database"),
        ("valkey://127.0.0.1?password=secret", "unknown option"),
        ("valkey://127.0.0.1?password_env=secret", "environment variable"),
        ("valkey://127.0.0.1?timeout_ms=0", "timeout_ms: needs"),
        ("valkey://:secret@127.0.0.1?ca=/dev/null", "unknown option"),
        ("valkeys://:secret@127.0.0.1?ca=/dev/null", "ca: needs"),
        ("valkeys://:secret@127.0.0.1?key=/dev/null", "no cert"),
    ],
)
def test_a_bad_url_is_refused_and_not_repeated(url, words):
    if url.startswith("valkey") and not has_valkey():
        pytest.skip("no Valkey back end")
    with pytest.raises(ValueError, match=words) as refusal:
        open_store(url)
    assert "secret" not in str(refusal.value)


def test_urls_as_people_type_them(tmp_path):
    folder = tmp_path / "kv cache@é"
    assert open_store(folder.as_uri()).put(["a"], [b"1"]) == [Answer(OK)]
    for url in (f"file://{folder}/", f" FILE://{folder}?capacity=1.5gb\n", f"file://{folder}?"):
        assert open_store(url).get(["a"], 1) == [Answer(OK, b"1")]


@pytest.mark.parametrize(
    ("capacity", "fits"),
    [("8192", OK), ("8k", OK), ("8KiB", OK), ("8 kB", FULL), ("0.01MB", OK), ("8191B", FULL)],
)
def test_capacities(tmp_path, capacity, fits):
    store = open_store(f"file://{tmp_path}?capacity={capacity}")
    assert statuses(store.put(["a"], [bytes(8192)])) == [fits]


def stored_bytes(folder):
    return sum(path.stat().st_size for path in folder.glob("*.kvr*"))


def test_a_directory_evicts_what_was_used_least_recently(tmp_path):
    (tmp_path / "notes.txt").write_bytes(bytes(100_000))
    store = open_store(f"file://{tmp_path}?capacity=40KiB")
    keys = [str(i) for i in range(10)]
    assert statuses(store.put(keys, [bytes(4096)] * 10)) == [OK] * 10
    store.exists(["9"])
    store.get(["8"], 4096)
    assert statuses(store.put(["new", "huge"], [bytes(8192), bytes(40961)])) == [OK, FULL]
    # Within a call, later keys count as more recent.
    assert statuses(store.exists(keys)) == [MISSING] * 2 + [OK] * 8

    open_store(f"file://{tmp_path}?capacity=16KiB")
    assert 0 < stored_bytes(tmp_path) <= 16384
    assert (tmp_path / "notes.txt").exists()


def put_each(store, keys):
    assert statuses(store.put(keys, [b"1"] * len(keys))) == [OK] * len(keys)


def keys_in(folder):
    return {path.stem for path in folder.glob("*.kvr")}


def test_a_put_at_capacity_looks_at_few_files_and_removes_only_what_it_must(tmp_path):
    store = open_store(f"file://{tmp_path}?capacity={4000 * 4096}")
    put_each(store, [str(i) for i in range(4000)])
    # An abandoned draft is removed when it is looked at, so these count the looks.
    for i in range(4000):
        (tmp_path / f"{i}.kvr-draft").touch()
    put_each(store, ["new"])
    assert len(list(tmp_path.glob("*.kvr-draft"))) > 3900
    assert len(keys_in(tmp_path)) >= 4000


def test_stores_that_share_a_large_directory_share_its_bound_and_its_order(tmp_path):
    stores = [open_store(f"file://{tmp_path}?capacity={3000 * 4096}") for _ in range(3)]
    keys = [str(i) for i in range(7500)]
    for i, key in enumerate(keys):
        put_each(stores[i % 3], [key])
        if i % 1000 == 0:
            stores[0].exists(["0"])
    assert keys_in(tmp_path) == {"0", *keys[-2999:]}


def test_a_directory_evicts_although_every_record_has_just_been_used(tmp_path):
    store = open_store(f"file://{tmp_path}?capacity={4000 * 4096}")
    keys = [str(i) for i in range(4000)]
    put_each(store, keys)
    store.exists(keys[::-1])
    put_each(store, ["new"])
    (evicted,) = set(keys) - keys_in(tmp_path)
    assert int(evicted) > 3600


@pytest.mark.parametrize("count", [10, 2000])
@pytest.mark.parametrize("lost", ["the directory", "*.kvr", "kvcache.usage"])
def test_a_directory_counts_anew_after_a_deletion(tmp_path, lost, count):
    folder = tmp_path / "a/b"
    store = open_store(f"file://{folder}?capacity={count * 4096}")
    put_each(store, [f"old-{i}" for i in range(count)])
    if lost == "the directory":
        shutil.rmtree(tmp_path / "a")
    for path in folder.glob(lost):
        path.unlink()
    keys = [f"new-{i}" for i in range(count)]
    put_each(store, keys)
    assert keys_in(folder) <= set(keys)
    assert len(keys_in(folder)) >= (count if lost == "the directory" else 0.85 * count)
    assert folder.stat().st_mode & 0o777 == 0o700


def test_a_directory_of_the_first_release_keeps_its_records_and_its_bound(tmp_path):
    for i in range(4):
        (tmp_path / f"{i}.kvr").write_bytes(b"old")
        os.utime(tmp_path / f"{i}.kvr", (i, i))
    (tmp_path / "kvcache.usage").write_bytes((4 * 4096).to_bytes(8, "little"))
    store = open_store(f"file://{tmp_path}?capacity=16KiB")
    assert store.get(["0"], 3) == [Answer(OK, b"old")]
    put_each(store, ["new"])
    assert keys_in(tmp_path) == {"0", "2", "3", "new"}


WRITER = """if True:
    import itertools, sys
    from kvcache.stores import open_store
    store = open_store(sys.argv[1])
    for i in itertools.count():
        assert store.put([f"{sys.argv[2]}-{i % 7}"], [bytes([i % 256]) * (1 << 20)])[0].status == 0
        if i == 8:
            print(flush=True)
"""


def test_killed_writers_leave_whole_records_within_the_capacity(tmp_path):
    url = f"file://{tmp_path}?capacity=10MiB"
    rng = random.Random(0)
    for _ in range(4):
        writers = [
            subprocess.Popen([sys.executable, "-c", WRITER, url, name], stdout=subprocess.PIPE)
            for name in "abc"
        ]
        try:
            assert [writer.stdout.readline() for writer in writers] == [b"\n"] * 3
            time.sleep(rng.random() / 50)
        finally:
            for writer in writers:
                writer.kill()
                writer.communicate()
        assert [writer.returncode for writer in writers] == [-9] * 3
        assert 5 << 20 <= stored_bytes(tmp_path) <= 10 << 20
        for record in tmp_path.glob("*.kvr"):
            value = record.read_bytes()
            assert value == value[:1] * (1 << 20) != b""

    (tmp_path / "1-2.kvr-draft").write_bytes(b"abandoned")
    open_store(url)
    assert list(tmp_path.glob("*.kvr-draft")) == []


def fill_the_disk(folder):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "small", folder], check=True)
    store = open_store(f"file://{folder}")
    keys = [str(i) for i in range(12)]
    values = [bytes([i]) * 100_000 for i in range(12)]
    assert statuses(store.put(keys, values)) == [OK] * 12
    # It gave up its oldest records, so that new ones still get in.
    assert store.get(keys, 100_000) == [Answer(MISSING)] * 2 + [Answer(OK, v) for v in values[2:]]

    # A restart on a disk with no byte free still reads.
    (folder / "kvcache.usage").unlink()
    with (folder / "other").open("wb", buffering=0) as other:
        assert other.write(bytes(1 << 20)) < 1 << 20
    assert open_store(f"file://{folder}").get(["2"], 100_000) == [Answer(OK, values[2])]

    assert store.put(["huge"], [bytes(2 << 20)]) == [Answer(FULL, error="No space left on device")]
    assert list(folder.glob("*.kvr-draft")) == []


def test_a_full_disk(tmp_path):
    isolated("--mount", fill_the_disk, tmp_path)
