"""Two hosts in network namespaces, with the /etc/hosts of a new Debian machine. Nothing leads out of them."""

import contextlib
import ctypes
import os
import socket
import subprocess
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

# The first interface of each host leads nowhere, and the names resolve to the second.
NETWORKS = {"unused": "10.77.{host}0", "lan": "10.77.1", "fast": "10.77.2"}
_NEW_MOUNTS, _NEW_NAME = 0x20000, 0x4000000


def address(network, host):
    return f"{NETWORKS[network].format(host=host + 1)}.{host + 1}"


def _run(command):
    subprocess.run(command.split(), check=True, capture_output=True, timeout=60)


@dataclass
class Hosts:
    namespaces: list[str]
    folder: Path

    def enter(self, host):
        """Moves this process, before it has started any thread, to `node0` or `node1`."""
        libc = ctypes.CDLL(None, use_errno=True)
        with open(f"/run/netns/{self.namespaces[host]}") as namespace:
            assert libc.setns(namespace.fileno(), 0) == 0 == libc.unshare(_NEW_MOUNTS | _NEW_NAME)
        while not all(status.isup for status in psutil.net_if_stats().values() if "up" in status.flags.split(",")):
            time.sleep(0.05)  # the kernel reports a new link's carrier up to a second late
        socket.sethostname(f"node{host}")
        names = self.folder / f"hosts{host}"
        names.write_text(f"127.0.0.1 localhost\n127.0.1.1 node{host}\n{address('lan', 1 - host)} node{1 - host}\n")
        _run("mount --make-rprivate /")
        _run(f"mount --bind {names} /etc/hosts")
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.pop(variable, None)
        os.environ.update(MASTER_ADDR="node0", NCCL_HOSTID=f"node{host}")

    def unplug(self, host):
        _run(f"ip -n {self.namespaces[host]} link set lan down")


@contextlib.contextmanager
def two_hosts(folder):
    first, second = namespaces = [f"hf-dsplugin-{uuid.uuid4().hex[:8]}" for _ in range(2)]
    with contextlib.ExitStack() as cleanup:
        try:
            for name in namespaces:
                _run(f"ip netns add {name}")
                cleanup.callback(_run, f"ip netns delete {name}")
                _run(f"ip -n {name} link add unused type veth peer name dead-end")
            for network in ("lan", "fast"):
                _run(f"ip -n {first} link add {network} type veth peer name {network} netns {second}")
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("Network namespaces need Linux, root and iproute2")
        for host, name in enumerate(namespaces):
            for network in NETWORKS:
                _run(f"ip -n {name} address add {address(network, host)}/24 dev {network}")
            for interface in ("lo", "dead-end", *NETWORKS):
                _run(f"ip -n {name} link set {interface} up")
        yield Hosts(namespaces, folder)
