"""Real servers for the store tests. None can be reached but through 127.0.0.1."""

import contextlib
import fcntl
import importlib.util
import os
import random
import select
import shutil
import socket
import socketserver
import struct
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from kvcache import stores

ROOT = Path(__file__).resolve().parents[2]


def missing(what):
    if os.environ.get("KVCACHE_REQUIRE_SERVERS"):
        pytest.fail(f"KVCACHE_REQUIRE_SERVERS is set, and there is no {what}")
    pytest.skip(f"no {what}")


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


def free_ports(count):
    """From below the ephemeral range, where no other socket takes them while a server starts."""
    ephemeral = int(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()[0])
    ports = set()
    while len(ports) < count:
        port = random.SystemRandom().randrange(ephemeral // 2, ephemeral)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            ports.add(port)
    return list(ports)


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Server(contextlib.AbstractContextManager):
    def __init__(self, command, port, folder):
        self.command, self.port, self.folder = [str(word) for word in command], port, folder
        self.start()

    def start(self):
        log = self.folder / f"{self.port}.log"
        with log.open("a") as out:
            self.process = subprocess.Popen(self.command, cwd=self.folder, stdout=out, stderr=out)
        until(lambda: self.process.poll() is not None or listening(self.port))
        assert self.process.poll() is None, log.read_text()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __exit__(self, *exception):
        self.kill()


def valkey_program(name):
    if not stores.has_valkey():
        missing("Valkey back end")
    found = shutil.which(name, path=f"{ROOT}/build/valkey/bin:{os.environ['PATH']}")
    return found or missing(name)


class Valkey(Server):
    """With `tls`, a folder from make_certificates, `port` takes TLS and a client's certificate."""

    def __init__(self, folder, *options, password=None, tls=None, cluster=False):
        port, bus = free_ports(2)
        command = [valkey_program("valkey-server"), "--bind", "127.0.0.1", "--save", "", *options]
        self.client = [valkey_program("valkey-cli"), "-h", "127.0.0.1", "-p", port]
        if tls:
            command += ["--port", 0, "--tls-port", port, "--tls-ca-cert-file", tls / "ca.pem"]
            command += ["--tls-cert-file", tls / "node.pem", "--tls-key-file", tls / "node.key"]
            self.client += ["--tls", "--cacert", tls / "ca.pem"]
            self.client += ["--cert", tls / "node.pem", "--key", tls / "node.key"]
        else:
            command += ["--port", port]
        if password:
            command += ["--requirepass", password]
            self.client += ["--no-auth-warning", "-a", password]
        if cluster:
            command += ["--cluster-enabled", "yes", "--cluster-port", bus]
            command += ["--cluster-config-file", f"{port}.conf", "--cluster-node-timeout", 60000]
            command += ["--tls-cluster", "yes"] if tls else []
        self.address = f"127.0.0.1:{port}"
        super().__init__(command, port, folder)

    def ask(self, *words):
        command = [str(word) for word in (*self.client, *words)]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


@contextlib.contextmanager
def valkey_cluster(folder, **options):
    with contextlib.ExitStack() as stack:
        nodes = [stack.enter_context(Valkey(folder, cluster=True, **options)) for _ in range(3)]
        nodes[0].ask("--cluster", "create", *(node.address for node in nodes), "--cluster-yes")
        until(lambda: all("cluster_state:ok" in node.ask("cluster", "info") for node in nodes))
        yield nodes


class MovingAddress(socketserver.ThreadingTCPServer):
    """Passes each new connection on to `server`, which may change. Older ones stay put."""

    daemon_threads = True

    def __init__(self, server):
        super().__init__(("127.0.0.1", 0), socketserver.BaseRequestHandler)
        self.server, self.address = server, f"127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def finish_request(self, request, client_address):
        target = ("127.0.0.1", self.server.port)
        with contextlib.suppress(ConnectionError), socket.create_connection(target) as onward:
            while True:
                source = select.select([request, onward], [], [])[0][0]
                if not (data := source.recv(1 << 16)):
                    return
                (onward if source is request else request).sendall(data)

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


def make_certificates(folder):
    """ca.pem, and node.pem and node.key for 127.0.0.1 and kv.test."""
    folder.mkdir()
    openssl = shutil.which("openssl") or missing("openssl")
    new = [
        openssl,
        "req",
        "-x509",
        "-newkey",
        "ec",
        "-pkeyopt",
        "ec_paramgen_curve:P-256",
        "-nodes",
    ]
    signed = ["-CA", "ca.pem", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE"]
    signed += ["-addext", "subjectAltName=IP:127.0.0.1,DNS:kv.test"]
    for name, more in (("ca", []), ("node", signed)):
        files = ["-subj", f"/CN={name}", "-keyout", f"{name}.key", "-out", f"{name}.pem"]
        subprocess.run([*new, *files, *more], cwd=folder, check=True, capture_output=True)
    return folder


def isolated(namespace, function, folder):
    """Runs function(folder) in a new process, with a private "--net" or "--mount" namespace."""
    unshare = ["unshare", "--map-root-user", namespace]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"], check=False).returncode:
        pytest.skip("no private namespaces")
    module, name = function.__module__, function.__name__
    code = f"import sys, pathlib; sys.path.insert(0, {str(Path(__file__).parent)!r}); "
    code += f"import {module}; {module}.{name}(pathlib.Path(sys.argv[1]))"
    command = [*unshare, sys.executable, "-c", code, folder]
    done = subprocess.run(command, capture_output=True, text=True, check=False, timeout=240)
    assert done.returncode == 0, done.stderr[-4000:]


def with_mooncake(function, folder):
    """Mooncake's clients listen on every address, so they get a network with only loopback."""
    if importlib.util.find_spec("mooncake") is None:
        missing("mooncake package")
    isolated("--net", function, folder)


class MooncakeMaster(Server):
    """For a function that with_mooncake runs."""

    def __init__(self, folder):
        with socket.socket() as control:
            # A new namespace's loopback is down. These are SIOCGIFFLAGS, SIOCSIFFLAGS and IFF_UP.
            request = struct.Struct("16sH22x")
            states = [
                request.unpack(fcntl.ioctl(control, 0x8913, request.pack(name.encode(), 0)))
                for _, name in socket.if_nameindex()
            ]
            assert not any(flags & 1 for _, flags in states), "this network is not private"
            fcntl.ioctl(control, 0x8914, request.pack(b"lo", 1))
        package = Path(importlib.util.find_spec("mooncake").submodule_search_locations[0])
        port, metrics_port = free_ports(2)
        command = [package / "mooncake_master", "--rpc_address=127.0.0.1", f"--rpc_port={port}"]
        command += ["--metrics_host=127.0.0.1", f"--metrics_port={metrics_port}"]
        self.url = f"mooncake://127.0.0.1:{port}"
        super().__init__(command, port, folder)

    def lend(self, size):
        """A client that holds records for as long as it lives."""
        return stores.open_store(f"{self.url}?global_segment_size={size}")
