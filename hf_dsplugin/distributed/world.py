"""This process among the ranks of its job: its device, its links, and the groups that it belongs to."""

import atexit
import logging
import os
import sys
import threading
from collections import Counter
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from hf_dsplugin.distributed import default_group, network, preflight, rendezvous
from hf_dsplugin.distributed.channel import Channel
from hf_dsplugin.distributed.group import Group
from hf_dsplugin.distributed.links import Header, Link, connect_all
from hf_dsplugin.distributed.mesh import Mesh
from hf_dsplugin.distributed.progress import Progress
from hf_dsplugin.distributed.routes import routes_for, sharing_a_gpu
from hf_dsplugin.distributed.trial import Party, Seat
from hf_dsplugin.distributed.waiting import stopwatch
from hf_dsplugin.errors import UnsupportedError

logger = logging.getLogger("hf_dsplugin")

_TICK_SECONDS = 0.25


def uses_gpus() -> bool:
    return os.environ.get("ACCELERATE_USE_CPU", "").lower() not in ("1", "true", "yes") and torch.cuda.is_available()


def _pick_device(rank: int) -> torch.device:
    if not uses_gpus():
        return torch.device("cpu")
    # A device other than 0 is the user's own choice.
    index = torch.cuda.current_device() or int(os.environ.get("LOCAL_RANK", rank)) % torch.cuda.device_count()
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _check_system() -> None:
    if sys.platform == "win32":
        raise UnsupportedError("hf_dsplugin does not run on Windows. Use Linux, which WSL 2 provides.")


class World:
    """One to a process, like the process group underneath it. Get it from `join`."""

    def __init__(self, timeout: float) -> None:
        _check_system()
        self.rank, self.size = rendezvous.rank_and_size()
        self.device = _pick_device(self.rank)
        self.route = routes_for(self.device.type)[0]
        self.timeout = timeout  # of the latest plugin in use, for a wait that belongs to none
        self.latest_tp_size: int | None = None
        self.main_runs_alone = False  # inside `run_on_main`
        self._links: dict[int, Link] = {}
        self._channels: dict[str, Channel] = {}
        self._early: dict[str, list[tuple[int, Header, bytes]]] = {}  # for channels that a peer opened first
        self._delivering = threading.Lock()
        self._groups: dict[tuple[str, tuple[int, ...]], Group] = {}
        self._store: dist.Store | None = None
        self._address, self._is_prepared = network.LOOPBACK, False
        self._progress = Progress(self.rank, self.size)
        self._makes_default_group = default_group.is_expected()

        host = network.host_identity()
        on_gpu = self.device.type == "cuda"
        ranks: list[dict[str, Any]] = [
            {
                "host": host,
                "node": f"{host}/{os.environ.get('GROUP_RANK', 0)}",
                "device": f"cuda/{torch.cuda.get_device_properties(self.device).uuid}" if on_gpu else f"cpu/{host}",
                "address": network.address_towards(os.environ.get("MASTER_ADDR")),
            }
        ]
        if self.size > 1 or self._makes_default_group:
            self._store = rendezvous.open_store(self.rank, timeout)
            roll_call = partial(rendezvous.roll_call, self._store, rank=self.rank, size=self.size, timeout=timeout)
            ranks = roll_call("ranks", value=ranks[0])
            if any(entry["host"] != host for entry in ranks):
                with rendezvous.reporting_failure(self._store, self.rank):
                    self._address = self._outward_address(ranks)
            self._links = connect_all(
                self.rank, self.size, self._address, lambda v: roll_call("links", value=v), timeout
            )

        self.nodes: list[str] = [entry["node"] for entry in ranks]
        sharers = Counter(entry["device"] for entry in ranks)
        self.ranks_on_device = sharers[ranks[self.rank]["device"]]
        self.gpus = sum(device.startswith("cuda") for device in sharers)  # of the whole job
        self.ranks_on_host = sum(entry["host"] == host for entry in ranks)
        self.channel = self._open_channel("world", tuple(range(self.size)))
        if on_gpu and len(sharers) < self.size:
            self._share_gpus(len(sharers), one_host=self.ranks_on_host == self.size)
        if self._store is not None:
            self._start()

    def party(self) -> Party:
        """For a trial of a route, inside a call on `channel`."""
        seat = Seat(self.rank, str(self.device))
        return Party([seat], self.size, self.channel.share, self._address, len(set(self.nodes)) == 1)

    def prepare(self, timeout: float) -> None:
        """Collective, until it has succeeded once. Settles the route, which the default process group follows."""
        if self._is_prepared:
            return
        with self.channel.call(timeout):
            is_wanted = self.size > 1 and any(self.channel.share(preflight.is_wanted(self.gpus)))
            is_uniform = len(set(self.channel.share(self.device.type))) == 1  # a load refuses mixed devices
            self._check_interface()
            if is_wanted and is_uniform:
                self.route = preflight.choose_route(self.party(), self.nodes)
                self._check_interface()
            self.channel.share(None)  # so that no rank is left inside torch's rendezvous by another's refusal
            if self._makes_default_group and self._store:
                default_group.make(self.channel, self._store, "nccl" if self.route.can_capture else "gloo")
        self._is_prepared = True

    def tp_group(self, mesh: Mesh) -> Group:
        return self._group("tp", mesh.tp_group(self.rank), mesh)

    def dp_group(self, mesh: Mesh, partitioned: bool) -> Group:
        """The ranks that hold one copy of this rank's slices between them."""
        return self._group("dp", mesh.dp_group(self.rank) if partitioned else (self.rank,), mesh)

    def shared_groups(self, axis: str) -> list[Group]:
        """The "tp" or "dp" groups in use that have other ranks in them."""
        return [group for (kind, _), group in self._groups.items() if kind == axis and group.size > 1]

    def _outward_address(self, ranks: list[dict[str, Any]]) -> str:
        """Debian resolves a host's own name to loopback. There, the route to another host's rank shows the way."""
        own = ranks[self.rank]
        others = (entry.get("address") for entry in ranks if entry["host"] != own["host"])
        routed = [own["address"], *map(network.address_towards, others)]
        interface, address = network.choose_interface(routed, self.device.type == "cuda")
        if not os.environ.get(network.GLOO_INTERFACE):  # gloo would go by the host's name too
            os.environ[network.GLOO_INTERFACE] = interface
        return address

    def _check_interface(self) -> None:
        if self.ranks_on_host < self.size:
            network.check_interface(network.NCCL_INTERFACE if self.route.can_capture else network.GLOO_INTERFACE)

    def _group(self, axis: str, ranks: tuple[int, ...], mesh: Mesh) -> Group:
        if (axis, ranks) not in self._groups:
            channel = self._open_channel(f"{axis}{len(ranks)}-{ranks[0]}", ranks)
            one_node = len({self.nodes[rank] for rank in ranks}) == 1
            dp_rank = mesh.dp_rank(self.rank)
            self._groups[axis, ranks] = Group(channel, self._store, self.device, dp_rank, one_node, self.route)
        return self._groups[axis, ranks]

    def _open_channel(self, name: str, ranks: tuple[int, ...]) -> Channel:
        with self._delivering:
            channel = self._channels[name] = Channel(name, self.rank, ranks, self._links, self._progress.idle)
            for message in self._early.pop(name, ()):
                channel.receive(*message)
        return channel

    def _share_gpus(self, gpus: int, one_host: bool) -> None:
        os.environ.update(sharing_a_gpu(self.rank, one_host))
        if self.rank == 0:
            logger.warning(f"{self.size} ranks share {gpus} GPU{'s' * (gpus > 1)}: results are right, but slow.")

    def _start(self) -> None:
        self._asks_about_work = dict.fromkeys(self._links, False)
        self._exited: set[int] = set()
        self._leaving = threading.Event()
        for peer, link in self._links.items():
            link.start(partial(self._receive, peer), partial(self._lose, peer))
        threading.Thread(target=self._watch, daemon=True, name="dsplugin-watch").start()
        atexit.register(self._leave, os.getpid())

    def _receive(self, peer: int, header: Header, payload: bytes) -> None:
        idle = self._progress.idle[peer]
        idle.heard = 0.0
        if "heartbeat" in header:
            idle.stepped, idle.worked, self._asks_about_work[peer] = header["heartbeat"]
        elif header.get("exit"):
            self._exited.add(peer)
        else:
            with self._delivering:
                channel = self._channels.get(header["channel"])
                if channel is None and ("round" in header or "fault" in header):  # a mere position is sent again
                    self._early.setdefault(header["channel"], []).append((peer, header, payload))
            if channel:
                channel.receive(peer, header, payload)

    def _lose(self, peer: int) -> None:
        if peer in self._exited:
            cause = f"Rank {peer} has exited. Every rank must make each call, or use plugin.run_on_main."
        else:
            cause = f"Rank {peer} died, or its machine can't be reached."
            if not self._leaving.is_set():
                logger.error(cause)
        for channel in list(self._channels.values()):
            channel.lose(peer, cause)

    def _watch(self) -> None:
        """Sends the heartbeats, and keeps the deadline of every open call."""
        lap, progress = stopwatch(), self._progress
        while not self._leaving.wait(_TICK_SECONDS):
            elapsed, channels = lap(), list(self._channels.values())
            asks = any(channel.waits_for_work for channel in channels)
            # Waiting takes the CPU too, when it polls or spins in CUDA.
            waits = any(channel.awaited or channel.is_polling for channel in channels)
            progress.tick(elapsed, measures_work=(asks or any(self._asks_about_work.values())) and not waits)
            for channel in channels:
                channel.watch(elapsed)
                progress.inherit(channel.awaited)
            for link in self._links.values():
                link.send({"heartbeat": [progress.own.stepped, progress.own.worked, asks]})

    def _leave(self, pid: int) -> None:
        if os.getpid() != pid:
            return
        self._leaving.set()
        for link in self._links.values():
            link.send({"exit": True})
            link.flush(1)
        for group in self._groups.values():
            group.disconnect(wait=True)
        default_group.destroy()


_world: World | None = None
_joining = threading.Lock()


def join(timeout: float) -> World:
    """The first call waits for every rank of the job."""
    global _world
    with _joining:
        _world = _world or World(timeout)
        _world.timeout = timeout
        _world.prepare(timeout)
    return _world


def joined_world() -> World | None:
    """None in a program that has yet to use a plugin."""
    return _world
