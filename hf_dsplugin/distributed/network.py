"""The address at which the ranks of other hosts can reach this one."""

import ipaddress
import os
import socket
import zlib
from collections.abc import Iterable

import psutil

from hf_dsplugin.errors import SettingError
from hf_dsplugin.machine.findings import selects_interface

LOOPBACK = "127.0.0.1"
NCCL_INTERFACE, GLOO_INTERFACE = "NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"

_BRIDGES = ("docker", "br-", "virbr")  # to this host's own containers and virtual machines


def host_identity() -> str:
    """Equal on ranks that share a loopback interface. The name alone won't do: cloned machines share theirs."""
    addresses = sorted(entry.address for entries in psutil.net_if_addrs().values() for entry in entries)
    return f"{socket.gethostname()}-{zlib.crc32(repr(addresses).encode()):x}"


def listen(address: str, backlog: int | None = None) -> socket.socket:
    """A server socket on a free port of this address alone."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, 0), family=family, backlog=backlog)


def address_towards(host: str | None) -> str | None:
    """This host's address on the route to another. None if there is no route, or `host` resolves to loopback."""
    if not host:
        return None
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)  # picks a route and sends nothing
            own = str(probe.getsockname()[0])
    except OSError:
        return None
    return own if _is_outward(own) else None


def choose_interface(routed: Iterable[str | None], on_gpu: bool) -> tuple[str, str]:
    """The interface and address to offer to other hosts, which are never loopback.

    The user's variables choose first, the device's own before the other. Among what they leave, the first of the
    `routed` addresses wins.
    """
    outward = _outward_interfaces()
    if not outward:
        raise SettingError("This job spans several hosts, but this one has no network interface besides loopback.")
    for variable in (NCCL_INTERFACE, GLOO_INTERFACE) if on_gpu else (GLOO_INTERFACE, NCCL_INTERFACE):
        outward = _selected(variable, outward) or outward
    address = next((address for address in routed if address in outward), None) or next(iter(outward))
    return outward[address], address


def check_interface(variable: str) -> None:
    """Refuses a choice with which NCCL or gloo would offer loopback to other hosts, or would find no interface."""
    outward = _outward_interfaces()
    if os.environ.get(variable) and not _selected(variable, outward):
        raise SettingError(
            f"{variable}={os.environ[variable]} names no interface that leads to the job's other hosts. "
            f"This host has {', '.join(dict.fromkeys(outward.values()))}."
        )


def _selected(variable: str, interfaces: dict[str, str]) -> dict[str, str]:
    if not (choice := os.environ.get(variable)):
        return {}
    pattern = choice if variable == NCCL_INTERFACE else f"={choice}"  # gloo takes exact names only
    return {address: name for address, name in interfaces.items() if selects_interface(pattern, name)}


def _outward_interfaces() -> dict[str, str]:
    """Each usable address with its interface's name, the likeliest first."""
    is_up = {name for name, status in psutil.net_if_stats().items() if status.isup}
    found = [
        (entry.address, name)
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if name in is_up and entry.family in (socket.AF_INET, socket.AF_INET6) and _is_outward(entry.address)
    ]
    return dict(sorted(found, key=lambda pair: (pair[1].startswith(_BRIDGES), ":" in pair[0])))


def _is_outward(address: str) -> bool:
    parsed = ipaddress.ip_address(address)
    return not (parsed.is_loopback or (parsed.version == 6 and parsed.is_link_local))
