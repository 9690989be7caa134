import signal
import subprocess

import pytest
from store_checks import (
    FAILED,
    FULL,
    MISSING,
    OK,
    TIMED_OUT,
    check_acts_as_a_dict,
    check_kill_in_mid_transfer,
    statuses,
)
from store_servers import MovingAddress, Valkey, make_certificates, until, valkey_cluster

from kvcache.stores import Answer, open_store

PASSWORD = "s3cret/@ %"
ESCAPED = "s3cret%2F%40%20%25"


def error_of(url):
    store = open_store(url)
    (answer,) = store.exists(["a"])
    assert answer.status == FAILED
    assert "s3cret" not in answer.error + repr(store) + store.name
    return answer.error


def connections_of(server):
    return int(server.ask("info", "stats").split("total_connections_received:")[1].split()[0])


def test_a_server_acts_as_a_dict(tmp_path):
    with Valkey(tmp_path) as server:
        store = open_store(f"redis://{server.address}/3")
        check_acts_as_a_dict(store)
        assert server.ask("-n", 3, "get", "kvcache:a") == "value"
        assert statuses(store.exists(["b"] * 3000 + ["a"])) == [MISSING] * 3000 + [OK]
        server.ask("-n", 3, "rpush", "kvcache:list", "x")
        assert statuses(store.get(["list", "a"], 8)) == [FAILED, OK]


def test_passwords(tmp_path, monkeypatch):
    monkeypatch.setenv("KV_PASSWORD", "other")
    with Valkey(tmp_path, password=PASSWORD) as server:
        server.ask("acl", "setuser", "ann", "on", ">other", "~kvcache:*", "+get", "+set", "+touch")
        at = server.address
        assert open_store(f"valkey://:{ESCAPED}@{at}").put(["a"], [b"1"]) == [Answer(OK)]
        for url in (f"{ESCAPED}@{at}", f"ann:other@{at}", f"ann@{at}?password_env=KV_PASSWORD"):
            store = open_store(f"valkey://{url}")
            assert store.get(["a"], 1) + store.exists(["a"]) == [Answer(OK, b"1"), Answer(OK)]
            assert repr(store) == f"<RecordStore valkey://{at}>"
        assert "NOAUTH" in error_of(f"valkey://{at}")
        assert "WRONGPASS" in error_of(f"valkey://:s3cret@{at}")


@pytest.mark.parametrize("query", ["", "?cluster=true"])
def test_a_server_that_quotes_the_password_is_not_quoted(tmp_path, query):
    with Valkey(tmp_path, "--rename-command", "AUTH", "") as server:
        assert "unknown command" in error_of(f"valkey://:{'s3cret' * 40}@{server.address}{query}")


def test_tls(tmp_path):
    tls, other = make_certificates(tmp_path / "tls"), make_certificates(tmp_path / "other")
    with Valkey(tmp_path, password=PASSWORD, tls=tls) as server:
        base = f"valkeys://:{ESCAPED}@{server.address}"
        own = f"cert={tls}/node.pem&key={tls}/node.key"
        url = f"{base}?{own}&ca={tls}/ca.pem"
        check_acts_as_a_dict(open_store(url))
        assert open_store(f"{url}&server_name=kv.test").exists(["a"]) == [Answer(OK)]
        assert "hostname mismatch" in error_of(f"{url}&server_name=other.test")
        assert "IP address mismatch" in error_of(f"{url}&server_name=127.0.0.2")
        assert "certificate" in error_of(f"{base}?{own}&ca={other}/ca.pem")
        assert "certificate" in error_of(f"{base}?{own}")
        assert error_of(f"{base}?ca={tls}/ca.pem")
        check_kill_in_mid_transfer(open_store(url), server.kill)


def test_a_server_that_dies_and_comes_back(tmp_path):
    with Valkey(tmp_path) as server:
        store = open_store(f"valkey://{server.address}")
        check_kill_in_mid_transfer(store, server.kill)
        assert store.exists(["a"]) == [Answer(FAILED, error="Connection refused")]
        for _ in range(2):  # The second time, the store holds a dead connection.
            server.start()
            assert statuses(store.exists(["a"]) + store.put(["a"], [b"1"])) == [MISSING, OK]
            server.kill()


@pytest.mark.parametrize("address_moves_late", [False, True])
def test_a_failover_behind_one_address(tmp_path, address_moves_late):
    with Valkey(tmp_path) as old, Valkey(tmp_path) as new, MovingAddress(old) as front:
        store = open_store(f"valkey://{front.address}")
        assert store.put(["a"], [b"1"]) == [Answer(OK)]
        old.ask("replicaof", "127.0.0.1", new.port)
        if address_moves_late:
            assert store.put(["b"], [b"2"])[0].error.startswith("READONLY")
        front.server = new
        assert store.put(["b", "c"], [b"2", b"3"]) == [Answer(OK)] * 2
        assert new.ask("get", "kvcache:c") == "3"


@pytest.mark.parametrize("max_bytes", [3, 4 << 20])  # One pipeline, or one for each key.
def test_only_a_silent_nodes_own_keys_time_out(tmp_path, max_bytes):
    with valkey_cluster(tmp_path) as nodes:
        # The only node that the URL names is the one to fall silent.
        store = open_store(f"valkey://{nodes[0].address}?cluster=true&timeout_ms=500")
        keys = [str(i) for i in range(300 if max_bytes == 3 else 30)]
        until(lambda: statuses(store.put(keys, [key.encode() for key in keys])) == [OK] * len(keys))
        own = nodes[0].ask("keys", "*").split()
        expected = [TIMED_OUT if f"kvcache:{key}" in own else OK for key in keys]
        connections = connections_of(nodes[0])

        nodes[0].process.send_signal(signal.SIGSTOP)
        for _ in range(2):
            answers = store.get(keys, max_bytes)
            assert statuses(answers) == expected
            assert all(
                a.value == k.encode() for k, a in zip(keys, answers, strict=True) if not a.error
            )
        nodes[0].process.send_signal(signal.SIGCONT)
        # A time-out costs a connection. The second call may spend one on the map, and one is ours.
        assert connections_of(nodes[0]) <= connections + 3
        until(lambda: statuses(store.exists(keys)) == [OK] * len(keys))


def test_a_late_reply_is_not_taken_for_the_next_one(tmp_path):
    with Valkey(tmp_path) as server:
        open_store(f"valkey://{server.address}").put(["a", "b"], [b"1", b"2"])
        store = open_store(f"valkey://{server.address}?timeout_ms=100")
        server.process.send_signal(signal.SIGSTOP)
        assert statuses(store.get(["a"], 1)) == [TIMED_OUT]
        server.process.send_signal(signal.SIGCONT)
        while statuses(answers := store.get(["b"], 1)) == [TIMED_OUT]:
            assert server.process.poll() is None
        assert answers == [Answer(OK, b"2")]


def test_a_full_server(tmp_path):
    with Valkey(tmp_path, "--maxmemory", "4mb", "--maxmemory-policy", "noeviction") as server:
        store = open_store(f"valkey://{server.address}")
        answers = store.put([str(i) for i in range(64)], [bytes(100_000)] * 64)
        assert (answers[0].status, answers[-1].status) == (OK, FULL)
        assert store.get(["0"], 100_000) == [Answer(OK, bytes(100_000))]


def test_a_value_past_the_servers_limit_fails_alone(tmp_path):
    with Valkey(tmp_path) as server:
        store = open_store(f"valkey://{server.address}?timeout_ms=60000")
        answers = store.put(["a", "b", "c"], [b"1", bytes((512 << 20) + 1), b"3"])
        assert statuses(answers) == [OK, FAILED, OK]
        assert "proto-max-bulk-len" in answers[1].error
        assert statuses(store.exists(["a", "b", "c"])) == [OK, MISSING, OK]


def test_exists_counts_as_a_use(tmp_path):
    with Valkey(tmp_path, "--maxmemory-policy", "allkeys-lfu", "--lfu-log-factor", 0) as server:
        store = open_store(f"valkey://{server.address}")
        store.put(["asked", "idle"], [b"1", b"2"])
        store.exists(["asked"] * 10)
        asked, idle = (int(server.ask("object", "freq", f"kvcache:{k}")) for k in ("asked", "idle"))
        assert asked > idle + 5


def test_a_child_process_inherits_no_connection(tmp_path):
    def inherited():
        listing = subprocess.check_output(["ls", "-l", "/proc/self/fd"], close_fds=False)
        return listing.count(b"socket:")

    with valkey_cluster(tmp_path) as nodes:
        before = inherited()
        stores = [open_store(f"valkey://{nodes[0].address}{q}") for q in ("", "?cluster=true")]
        for store in stores:
            assert MISSING in statuses(store.exists([str(i) for i in range(20)]))
        assert inherited() == before


def test_a_cluster_with_a_password_and_tls(tmp_path):
    tls = make_certificates(tmp_path / "tls")
    with valkey_cluster(tmp_path, password=PASSWORD, tls=tls) as nodes:
        options = f"cert={tls}/node.pem&key={tls}/node.key&ca={tls}/ca.pem"
        single = f"valkeys://:{ESCAPED}@{nodes[0].address}?{options}"
        check_acts_as_a_dict(open_store(f"{single}&cluster=true"))
        assert all(int(node.ask("dbsize")) > 0 for node in nodes)
        errors = {a.error for a in open_store(single).exists([str(i) for i in range(20)])}
        assert errors == {"", "the server is in a cluster: add ?cluster=true"}
        assert "mismatch" in error_of(f"{single}&cluster=true&server_name=other.test")
        assert "WRONGPASS" in error_of(f"{single.replace(ESCAPED, 's3cret')}&cluster=true")


def test_a_cluster_that_moves_a_slot_and_loses_a_node(tmp_path):
    with valkey_cluster(tmp_path) as nodes:
        url = f"valkey://{','.join(node.address for node in nodes)}?cluster=true"
        store = open_store(url)
        keys = [str(i) for i in range(30)]
        stored = [Answer(OK, key.encode()) for key in keys]
        store.put(keys, [key.encode() for key in keys])

        source, target = nodes[0], nodes[1]
        name = source.ask("randomkey")
        slot = source.ask("cluster", "keyslot", name)
        target.ask("cluster", "setslot", slot, "importing", source.ask("cluster", "myid"))
        source.ask("cluster", "setslot", slot, "migrating", target.ask("cluster", "myid"))
        assert source.ask("migrate", "127.0.0.1", target.port, name, 0, 60000) == "OK"
        assert store.get(keys, 2) == stored
        for node in (target, source, nodes[2]):
            node.ask("cluster", "setslot", slot, "node", target.ask("cluster", "myid"))
        assert store.get(keys, 2) == stored

        hasty = open_store(f"{url}&timeout_ms=100")
        until(lambda: hasty.get(keys, 2) == stored)
        nodes[2].process.send_signal(signal.SIGSTOP)
        assert TIMED_OUT in statuses(hasty.get(keys, 2))
        nodes[2].process.send_signal(signal.SIGCONT)
        until(lambda: hasty.get(keys[::-1], 2) == stored[::-1])

        lost = nodes[2].ask("keys", "*").split()
        check_kill_in_mid_transfer(store, nodes[2].kill)
        for key, answer, whole in zip(keys, store.get(keys, 2), stored, strict=True):
            assert answer.status == FAILED if f"kvcache:{key}" in lost else answer == whole
        nodes[2].start()
        until(lambda: statuses(store.put(keys, [b"1"] * 30)) == [OK] * 30)
