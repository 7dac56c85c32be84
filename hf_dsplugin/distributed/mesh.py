"""Which ranks split a model between them, and which hold replicas."""

from collections.abc import Sequence
from dataclasses import dataclass

from hf_dsplugin.errors import SettingError


@dataclass(frozen=True)
class Mesh:
    """World = TP x DP. Pure arithmetic: it needs no process group."""

    tp_groups: tuple[tuple[int, ...], ...]

    @classmethod
    def arrange(cls, nodes: Sequence[str], tp_size: int) -> "Mesh":
        """Groups the ranks, given each rank's node. Only what a node has left over joins a group across nodes."""
        if len(nodes) % tp_size:
            raise SettingError(
                f"tp_size={tp_size} needs a multiple of {tp_size} ranks, but this job has {len(nodes)}. "
                f"Start it with `torchrun --nproc-per-node {tp_size}` or `accelerate launch`."
            )
        whole: list[int] = []
        left_over: list[int] = []
        for node in dict.fromkeys(nodes):
            ranks = [rank for rank, name in enumerate(nodes) if name == node]
            cut = len(ranks) - len(ranks) % tp_size
            whole += ranks[:cut]
            left_over += ranks[cut:]
        order = whole + sorted(left_over)
        return cls(tuple(sorted(tuple(order[i : i + tp_size]) for i in range(0, len(order), tp_size))))

    @property
    def tp_size(self) -> int:
        return len(self.tp_groups[0])

    @property
    def dp_size(self) -> int:
        return len(self.tp_groups)

    def dp_rank(self, rank: int) -> int:
        return next(index for index, group in enumerate(self.tp_groups) if rank in group)

    def tp_group(self, rank: int) -> tuple[int, ...]:
        return self.tp_groups[self.dp_rank(rank)]

    def dp_group(self, rank: int) -> tuple[int, ...]:
        """The ranks that hold the same slices as this one."""
        return tuple(group[self.tp_rank(rank)] for group in self.tp_groups)

    def tp_rank(self, rank: int) -> int:
        return self.tp_group(rank).index(rank)
