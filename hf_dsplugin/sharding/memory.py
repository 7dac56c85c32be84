"""The memory planner: what each rank needs, from the plan that the loader follows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import psutil
import torch
from transformers import PreTrainedModel

from hf_dsplugin.distributed.mesh import Mesh
from hf_dsplugin.sharding.blocks import make_blocks
from hf_dsplugin.sharding.plan import Format, Plan, make_plan
from hf_dsplugin.sharding.survey import survey
from hf_dsplugin.sharding.workspace import Workload, max_context, working_bytes


@dataclass(frozen=True)
class Resting:
    """Where weights rest between uses."""

    partitioned: bool = False
    offload: str | None = None

    def replicas(self, dp_size: int) -> int:
        """How many ranks hold one copy between them."""
        return dp_size if self.partitioned else 1

    def applies(self, dp_size: int) -> bool:
        return self.offload is not None or self.replicas(dp_size) > 1


@dataclass(frozen=True)
class Need:
    """One rank's bytes."""

    weights: int
    buffers: int
    kv_cache: int
    workspace: int

    @property
    def resident(self) -> int:
        return self.weights + self.buffers

    @property
    def peak(self) -> int:
        return self.resident + self.kv_cache + self.workspace


def available_bytes(device: torch.device, ranks_on_device: int) -> int:
    if device.type == "cpu":
        return psutil.virtual_memory().available // ranks_on_device
    free, total = torch.cuda.mem_get_info(device)
    allocated = torch.cuda.memory_allocated(device)
    cap = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return min(free // ranks_on_device + torch.cuda.memory_reserved(device), cap) - allocated


def size_text(nbytes: float) -> str:
    unit, name = next(((u, n) for u, n in ((2**30, "GiB"), (2**20, "MiB")) if nbytes >= u), (2**10, "KiB"))
    return f"{nbytes / unit:.1f} {name}"


class Planner:
    """An empty model on a set of ranks, each with its node and its own budget."""

    def __init__(
        self,
        model: PreTrainedModel,
        formats: Mapping[str, Format],
        nodes: Sequence[str],
        budgets: Sequence[int],
        on_gpu: bool = True,
        resting: Resting | None = None,
    ) -> None:
        self.resting = resting or Resting()
        self.model, self.formats, self.nodes, self.budgets, self.on_gpu = model, formats, nodes, budgets, on_gpu
        self.survey = survey(model)
        self._plans: dict[tuple[int, int], Plan] = {}
        self._held: dict[tuple[int, int], tuple[int, int]] = {}  # the same for every workload of a search
        stored = model.state_dict().keys()
        self._buffers = sum(buffer.nbytes for name, buffer in model.named_buffers() if name not in stored)

    def plan(self, tp_size: int, tp_rank: int) -> Plan:
        if (tp_size, tp_rank) not in self._plans:
            self._plans[tp_size, tp_rank] = make_plan(self.model, self.formats, tp_size, tp_rank, self.survey)
        return self._plans[tp_size, tp_rank]

    def needs(self, tp_size: int, workload: Workload) -> list[Need]:
        """By rank."""
        return [need for need, _ in self._needs_and_budgets(tp_size, workload)]

    def weights_fit(self, tp_size: int) -> bool:
        return all(need.resident <= budget for need, budget in self._needs_and_budgets(tp_size, Workload()))

    def fits(self, tp_size: int, workload: Workload) -> bool:
        return all(need.peak <= budget for need, budget in self._needs_and_budgets(tp_size, workload))

    def tp_sizes(self) -> list[int]:
        ranks = len(self.nodes)
        return [size for size in range(1, min(ranks, self.survey.max_tp_size) + 1) if ranks % size == 0]

    def smallest_tp_size(self, workload: Workload) -> int:
        """The smallest with room for the workload; else the smallest that holds the weights; else the largest."""
        sizes = self.tp_sizes()
        roomy = next((size for size in sizes if self.fits(size, workload)), None)
        return roomy or next((size for size in sizes if self.weights_fit(size)), sizes[-1])

    def longest_context(self, tp_size: int, batch_size: int) -> int:
        low, high = 0, max_context(self.model) or 1 << 20
        while low < high:
            middle = (low + high + 1) // 2
            low, high = (middle, high) if self.fits(tp_size, Workload(batch_size, middle)) else (low, middle - 1)
        return low

    def _needs_and_budgets(self, tp_size: int, workload: Workload) -> Iterator[tuple[Need, int]]:
        """Lazily: the first rank that doesn't fit spares the plans of the others."""
        mesh = Mesh.arrange(self.nodes, tp_size)
        need_of = cache(lambda tp_rank: self._need(self.plan(tp_size, tp_rank), workload))
        return ((need_of(mesh.tp_rank(rank)), budget) for rank, budget in enumerate(self.budgets))

    def _need(self, plan: Plan, workload: Workload) -> Need:
        if (key := (plan.tp_size, plan.tp_rank)) not in self._held:
            self._held[key] = self._weights_and_buffers(plan)
        kv_cache, workspace = working_bytes(self.model, plan, workload, self.on_gpu) if plan.architecture else (0, 0)
        return Need(*self._held[key], kv_cache, workspace)

    def _weights_and_buffers(self, plan: Plan) -> tuple[int, int]:
        weights, buffers = plan.weight_bytes, self._buffers
        if self.resting.applies(dp_size := len(self.nodes) // plan.tp_size):
            replicas = self.resting.replicas(dp_size)
            blocks = make_blocks(plan, {name for name, t in plan.tensors.items() if not t.tied_to}, replicas)
            in_blocks = sum(tensor.nbytes for block in blocks for tensor in block.tensors.values())
            weights -= in_blocks - (0 if self.resting.offload else sum(block.nbytes for block in blocks) // replicas)
            buffers += streaming_buffers(replicas) * max(block.nbytes for block in blocks)
        return weights, buffers


def streaming_buffers(replicas: int) -> int:
    """The block in use and the next; and, with replicas, one that only another rank asked for."""
    return 2 if replicas == 1 else 3
