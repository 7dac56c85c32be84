"""What a profile found, and its chart."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from itertools import accumulate
from typing import Any, get_args

from rich.console import RenderableType
from rich.text import Text

from hf_dsplugin.distributed.timeline import Phase
from hf_dsplugin.profiling.accounting import PARTS, Spent
from hf_dsplugin.sharding.memory import size_text
from hf_dsplugin.terminal import bare_table, plain_console

_BAR_WIDTH = 20
_MARKS = {"compute": ("█", "green"), "transfer": ("▓", "blue"), "waiting": ("▒", "red"), "host": ("·", "yellow")}


@dataclass
class ModelFacts:
    """One rank's part of the profiled model."""

    tp_size: int
    weight_bytes: int
    step_bytes: int  # of weights, that a step of decoding has to read
    working_bytes: int  # that a default call needs besides weights
    capacity: int  # what the rank could hold
    paged: bool  # by ZeRO-3 or offload
    quantized: bool


@dataclass
class RankProfile:
    rank: int
    on_gpu: bool
    shares_gpu: bool
    phases: dict[str, Spent]
    memory_bandwidth: float  # the device's, in bytes a second
    own_forward: bool  # whether decoding ran the model's own forward
    model: ModelFacts | None  # None unless exactly one of the plugin's models ran

    @property
    def decoding(self) -> dict[str, Any] | None:
        """A step gives every sequence one token, with the same number of collectives whatever the batch."""
        if (spent := self.phases.get("decode")) is None or not spent.forwards:
            return None
        steps_a_second = spent.forwards / spent.wall
        return {
            "tokens_per_second": spent.rows / spent.wall,
            "collectives_per_token": spent.collectives / spent.forwards,
            "bytes_per_token": spent.collective_bytes / spent.rows,
            "bandwidth_share": self.model and self.model.step_bytes * steps_a_second / self.memory_bandwidth,
        }


@dataclass
class Profile:
    """Filled when the block ends, in the same way on every rank."""

    ranks: list[RankProfile] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return {"ranks": [asdict(rank) | {"decoding": rank.decoding} for rank in self.ranks], "advice": self.advice}

    def show(self, *remarks: str) -> None:
        console = plain_console()
        for part in (*self._tables(), *remarks):
            console.print(part)
            console.line()
        for line in self.advice:
            console.print(line, style="bold")

    def _tables(self) -> Iterator[RenderableType]:
        chart = bare_table("phase", ">rank", "", ">ms", *(f">{_MARKS[part][0]} {part}" for part in PARTS))
        whole = max(sum(spent.wall for spent in rank.phases.values()) for rank in self.ranks)
        for phase in get_args(Phase):
            rows = {rank.rank: spent for rank in self.ranks if (spent := rank.phases.get(phase)) and spent.wall}
            if phase == "other" and all(spent.wall < whole / 100 for spent in rows.values()):
                continue
            for row, (rank, spent) in enumerate(rows.items()):
                shares = [getattr(spent, part) / spent.wall for part in PARTS]
                wall = f"{spent.wall * 1e3:,.1f}"
                chart.add_row("" if row else phase, str(rank), _bar(shares), wall, *(f"{s:.0%}" for s in shares))
        yield chart

        decoding = bare_table(">rank", ">tokens/s", ">collectives a token", ">bytes a token", ">memory bandwidth")
        for entry in self.ranks:
            if figures := entry.decoding:
                share, peak = figures["bandwidth_share"], f"{entry.memory_bandwidth / 1e9:,.0f} GB/s"
                decoding.add_row(
                    str(entry.rank),
                    f"{figures['tokens_per_second']:,.1f}",
                    f"{figures['collectives_per_token']:.0f}",
                    size_text(figures["bytes_per_token"]),
                    "-" if share is None else f"{share:.0%} of {peak}",
                )
        if decoding.rows:
            yield decoding


def _bar(shares: list[float]) -> Text:
    bar = Text(no_wrap=True)
    for (mark, colour), edge in zip(_MARKS.values(), accumulate(shares), strict=True):
        bar.append(mark * (round(_BAR_WIDTH * edge) - len(bar)), colour)
    return bar
