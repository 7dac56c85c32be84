"""This process among the ranks of its job: its device, its links, and the groups that it belongs to."""

import atexit
import logging
import os
import threading
import time
from collections import Counter
from functools import partial

import torch
import torch.distributed as dist

from hf_dsplugin.distributed import preflight, rendezvous
from hf_dsplugin.distributed.channel import Channel
from hf_dsplugin.distributed.group import Group
from hf_dsplugin.distributed.links import Header, Link, connect_all
from hf_dsplugin.distributed.mesh import Mesh
from hf_dsplugin.distributed.routes import routes_for, sharing_a_gpu
from hf_dsplugin.distributed.trial import Party, Seat
from hf_dsplugin.errors import RankError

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


class World:
    """One to a process, like the process group underneath it. Get it from `join`."""

    def __init__(self, timeout: float) -> None:
        self.rank, self.size = rendezvous.rank_and_size()
        self.device = _pick_device(self.rank)
        self.route = routes_for(self.device.type)[0]
        self.latest_tp_size: int | None = None
        self.main_runs_alone = False  # inside `run_on_main`
        self._links: dict[int, Link] = {}
        self._channels: dict[str, Channel] = {}
        self._groups: dict[tuple[str, tuple[int, ...]], Group] = {}
        self._store: dist.Store | None = None
        self._address, self._is_prepared = "127.0.0.1", False
        self._owns_process_group = {"RANK", "MASTER_ADDR"} <= os.environ.keys() and not dist.is_initialized()

        host = rendezvous.host_identity()
        on_gpu = self.device.type == "cuda"
        ranks = [
            {
                "host": host,
                "node": f"{host}/{os.environ.get('GROUP_RANK', 0)}",
                "device": f"cuda/{torch.cuda.get_device_properties(self.device).uuid}" if on_gpu else f"cpu/{host}",
            }
        ]
        if self.size > 1 or self._owns_process_group:
            self._store = rendezvous.open_store(self.rank, timeout)
            roll_call = partial(rendezvous.roll_call, self._store, rank=self.rank, size=self.size, timeout=timeout)
            ranks = roll_call("ranks", value=ranks[0])
            one_host = all(entry["host"] == host for entry in ranks)
            self._address = self._address if one_host else rendezvous.reachable_address()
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
            self._share_gpus(len(sharers), one_host)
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
        if self.size > 1:
            with self.channel.call(timeout):
                is_wanted = any(self.channel.share(preflight.is_wanted(self.gpus)))
                if is_wanted and len(set(self.channel.share(self.device.type))) == 1:  # a load refuses mixed devices
                    self.route = preflight.choose_route(self.party(), self.nodes)
        if self._owns_process_group:  # for the user's own `dist.barrier()`; we run nothing on it
            backend = "cpu:gloo,cuda:nccl" if self.route.can_capture else "gloo"
            try:
                dist.init_process_group(backend, store=self._store, rank=self.rank, world_size=self.size)
            except RuntimeError as error:
                cause = f"Rank {self.rank} can't start its process group: {error}"
                raise RankError(f"{cause}\n`hf-dsplugin doctor` checks the network's settings.") from None
        self._is_prepared = True

    def tp_group(self, mesh: Mesh) -> Group:
        return self._group("tp", mesh.tp_group(self.rank), mesh)

    def dp_group(self, mesh: Mesh, partitioned: bool) -> Group:
        """The ranks that hold one copy of this rank's slices between them."""
        return self._group("dp", mesh.dp_group(self.rank) if partitioned else (self.rank,), mesh)

    def shared_groups(self, axis: str) -> list[Group]:
        """The "tp" or "dp" groups in use that have other ranks in them."""
        return [group for (kind, _), group in self._groups.items() if kind == axis and group.size > 1]

    def _group(self, axis: str, ranks: tuple[int, ...], mesh: Mesh) -> Group:
        """Messages for a new group are dropped until all its ranks have it: exchange on `channel` before using it."""
        if (axis, ranks) not in self._groups:
            channel = self._open_channel(f"{axis}{len(ranks)}-{ranks[0]}", ranks)
            one_node = len({self.nodes[rank] for rank in ranks}) == 1
            dp_rank = mesh.dp_rank(self.rank)
            self._groups[axis, ranks] = Group(channel, self._store, self.device, dp_rank, one_node, self.route)
        return self._groups[axis, ranks]

    def _open_channel(self, name: str, ranks: tuple[int, ...]) -> Channel:
        self._channels[name] = Channel(name, self.rank, ranks, self._links)
        return self._channels[name]

    def _share_gpus(self, gpus: int, one_host: bool) -> None:
        os.environ.update(sharing_a_gpu(self.rank, one_host))
        if self.rank == 0:
            logger.warning(f"{self.size} ranks share {gpus} GPU{'s' * (gpus > 1)}: results are right, but slow.")

    def _start(self) -> None:
        self._silence = dict.fromkeys(self._links, 0.0)
        self._exited: set[int] = set()
        self._leaving = threading.Event()
        for peer, link in self._links.items():
            link.start(partial(self._receive, peer), partial(self._lose, peer))
        threading.Thread(target=self._watch, daemon=True, name="dsplugin-watch").start()
        atexit.register(self._leave, os.getpid())

    def _receive(self, peer: int, header: Header, payload: bytes) -> None:
        self._silence[peer] = 0.0
        if header.get("exit"):
            self._exited.add(peer)
        elif channel := self._channels.get(header["channel"]):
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
        last = time.monotonic()
        while not self._leaving.wait(_TICK_SECONDS):
            now = time.monotonic()
            elapsed, last = min(now - last, 1.0), now  # time that this rank spent suspended is no peer's fault
            for peer in self._silence:
                self._silence[peer] += elapsed
            for channel in list(self._channels.values()):
                channel.watch(elapsed, self._silence)

    def _leave(self, pid: int) -> None:
        if os.getpid() != pid:
            return
        self._leaving.set()
        for link in self._links.values():
            link.send({"exit": True})
            link.flush(1)
        for group in self._groups.values():
            group.disconnect(wait=True)
        if self._owns_process_group and dist.is_initialized():
            dist.destroy_process_group()


_world: World | None = None
_joining = threading.Lock()


def join(timeout: float) -> World:
    """The first call waits for every rank of the job."""
    global _world
    with _joining:
        _world = _world or World(timeout)
        _world.prepare(timeout)
    return _world
