"""The ranks that a plan is for: this machine's, or described ones."""

from collections import Counter
from dataclasses import dataclass, replace

import torch

from hf_dsplugin.errors import SettingError
from hf_dsplugin.sharding.memory import available_bytes

MAX_RANKS = 1024


@dataclass(frozen=True)
class Hardware:
    budgets: tuple[int, ...]  # by rank
    nodes: int = 1
    on_gpu: bool = True

    @classmethod
    def described(cls, nodes: int, per_node: int | None, sizes: list[int]) -> "Hardware":
        """`sizes` lists one card, one node's cards, or all of them."""
        if per_node is None and nodes > 1 and len(sizes) % nodes == 0:
            raise SettingError("Give --gpus-per-node: --gpu-memory could list one node's cards, or all of them.")
        per_node = per_node or (len(sizes) if len(sizes) > 1 else max(torch.cuda.device_count(), 1))
        ranks = nodes * per_node
        if ranks > MAX_RANKS:
            raise SettingError(f"A plan covers at most {MAX_RANKS} ranks, not {ranks}.")
        if len(sizes) not in (1, per_node, ranks) or not all(sizes):
            raise SettingError(f"--gpu-memory needs one positive size, {per_node} (a node's cards) or {ranks} (all).")
        return cls(tuple(sizes * (ranks // len(sizes))), nodes)

    @classmethod
    def like_this_machine(cls, nodes: int, per_node: int | None, cpu_ranks: int) -> "Hardware":
        gpus = torch.cuda.device_count()
        if (per_node or max(gpus, 1)) > gpus and ((per_node or 1) > 1 or nodes > 1):
            raise SettingError("Give --gpu-memory: this machine does not have those GPUs to measure.")
        if not gpus:
            alike = cls.described(1, cpu_ranks, [available_bytes(torch.device("cpu"), cpu_ranks)])
            return replace(alike, on_gpu=False)
        sizes = [available_bytes(torch.device("cuda", index), 1) for index in range(per_node or gpus)]
        return cls.described(nodes, len(sizes), sizes)

    @property
    def ranks(self) -> int:
        return len(self.budgets)

    @property
    def node_of_rank(self) -> list[int]:
        return [rank * self.nodes // self.ranks for rank in range(self.ranks)]

    def __str__(self) -> str:
        if not self.on_gpu:
            return f"{self.ranks} CPU rank{'s' * (self.ranks > 1)}"
        cards = Counter(f"{budget / 1e9:.3g} GB" for budget in self.budgets)
        if len(cards) == 1 and self.nodes > 1:
            return f"{self.nodes} nodes of {self.ranks // self.nodes} x {next(iter(cards))}"
        listed = " + ".join(f"{count} x {size}" for size, count in cards.items())
        return f"{listed} on {self.nodes} nodes" if self.nodes > 1 else listed
