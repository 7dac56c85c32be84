"""Elementwise writes need no traffic, so a rank could make one alone. Each tensor therefore sums up how it came about,
and the ranks compare that before they next compute with it together."""

import math
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from hf_dsplugin.distributed.group import Group
from hf_dsplugin.distributed.waiting import name_ranks
from hf_dsplugin.errors import DisagreementError
from hf_dsplugin.sharding.sketch import sketch

TOLERANCE = 1e-4  # how far the ranks' operands may differ, relatively: they may be computed on unlike cards


class History(NamedTuple):
    """What was done to a tensor since a group last found it alike on all its ranks."""

    operations: int = 0  # a digest
    operands: float = 0.0  # a sum of logarithms, so that rounding moves it little

    @classmethod
    def of(cls, value: Any) -> "History":
        """Of an operation's name, or of an operand that is not sharded."""
        if isinstance(value, Tensor):
            projection, norm = sketch([value])
            return cls(1, projection / norm + math.log(norm) if norm else 0.0)
        if isinstance(value, float) and value and math.isfinite(value):
            return cls(2 + (value > 0), math.log(abs(value)))
        return cls(zlib.crc32(str(value).encode()))

    @classmethod
    def combine(cls, parts: Iterable["History"]) -> "History":
        operations, operands = 0, 0.0
        for index, part in enumerate(parts):
            operations = (operations * 1_000_003 + part.operations + 1) % (1 << 61)
            operands += part.operands * (1 + index / 7)  # so that swapped operands count
        return cls(operations, math.remainder(operands, 1e6))

    def is_close(self, other: "History") -> bool:
        return self.operations == other.operations and abs(self.operands - other.operands) <= TOLERANCE


Histories = dict[Group, History]  # a group that is missing has found the tensor alike since its last change
Ledger = Mapping[str, Histories]  # by the name of the tensor


def unconfirmed(group: Group, ledger: Ledger) -> dict[str, History]:
    """What the group has yet to compare."""
    return {name: histories[group] for name, histories in ledger.items() if group in histories}


def confirm(group: Group, ledger: Ledger, by_rank: Sequence[Mapping[str, Any]]) -> None:
    """Raises unless every rank's `unconfirmed` is the same."""
    first, *others = by_rank
    for name in dict.fromkeys(name for histories in by_rank for name in histories):
        expected = History(*first.get(name, ()))
        ranks = zip(group.channel.ranks[1:], others, strict=True)
        if odd := [rank for rank, theirs in ranks if not expected.is_close(History(*theirs.get(name, ())))]:
            raise DisagreementError(
                f"{name} was not changed alike on {name_ranks(odd)} and on rank {group.channel.ranks[0]}, which "
                "compute with it together. Make each change on every rank, with the same values. To repair it, "
                "overwrite it on every rank, as load_state_dict does."
            )
    for name in first:
        ledger[name].pop(group, None)


def compare(group: Group, ledger: Ledger) -> None:
    """Collective."""
    confirm(group, ledger, group.channel.share(unconfirmed(group, ledger)))
