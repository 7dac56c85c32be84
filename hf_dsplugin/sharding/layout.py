"""Chooses `tp_size`, or refuses a load that can't fit and says what would."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Literal

from hf_dsplugin.errors import DoesNotFitError
from hf_dsplugin.sharding.memory import Planner, size_text
from hf_dsplugin.sharding.plan import Format
from hf_dsplugin.sharding.workspace import Workload

Alternatives = Callable[[], Mapping[str, Mapping[str, Format]]]  # smaller formats, by the setting that asks for them


def choose_layout(planner: Planner, requested: int | Literal["auto"], workload: Workload) -> tuple[Planner, int]:
    """`tp_size`, and the planner with where weights are to rest. They may still not fit."""
    if requested != "auto":
        planner.plan(requested, 0)  # a model that can't be split says so before the number of ranks is questioned
        return planner, requested
    tp_size = planner.smallest_tp_size(workload)
    if planner.survey.max_tp_size == 1 and not planner.weights_fit(1):
        resting = replace(planner.resting, partitioned=True)
        partitioned = Planner(planner.model, planner.formats, planner.nodes, planner.budgets, planner.on_gpu, resting)
        if partitioned.weights_fit(1):
            return partitioned, 1
    return planner, tp_size


def check_fit(planner: Planner, tp_size: int, alternatives: Alternatives) -> None:
    if planner.weights_fit(tp_size):
        return
    needs = planner.needs(tp_size, Workload())
    rank = max(range(len(needs)), key=lambda rank: needs[rank].resident - planner.budgets[rank])
    raise DoesNotFitError(
        f"The weights don't fit: with tp_size={tp_size}, rank {rank} needs {size_text(needs[rank].resident)} and has "
        f"{size_text(planner.budgets[rank])}. {advice(planner, alternatives)}"
    )


def advice(planner: Planner, alternatives: Alternatives) -> str:
    cures = list(_cures(planner, alternatives))
    return f"What would fit: {'; or '.join(cures)}." if cures else "Nothing would fit: it needs larger devices."


def _cures(planner: Planner, alternatives: Alternatives) -> Iterator[str]:
    model, ranks, resting = planner.model, len(planner.nodes), planner.resting
    changes = [("", planner.formats, resting), *((name, formats, resting) for name, formats in alternatives().items())]
    if ranks > 1 and not resting.partitioned:
        changes.append(("zero_stage=3", planner.formats, replace(resting, partitioned=True)))
    if not resting.offload:
        place = "cpu" if planner.on_gpu else "disk"
        changes.append((f'offload="{place}"', planner.formats, replace(resting, offload=place)))
    for setting, formats, other_resting in changes:
        other = Planner(model, formats, planner.nodes, planner.budgets, planner.on_gpu, other_resting)
        if size := next((size for size in other.tp_sizes() if other.weights_fit(size)), None):
            yield f"{setting} with tp_size={size}" if setting else f"tp_size={size}"
    size = 2 * ranks
    while size <= planner.survey.max_tp_size:
        if Planner(model, planner.formats, [""] * size, [min(planner.budgets)] * size).weights_fit(size):
            yield f"{size} ranks with tp_size={size}"
            return
        size *= 2
