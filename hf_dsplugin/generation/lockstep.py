"""Greedy decoding and sampling for all of a group's requests at once, as one left-padded batch.

Every rank computes every row's logits, and chooses tokens for its own request alone: processors, criteria and
streamers never leave their rank. One small collective a step tells everyone the choices.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache

from hf_dsplugin.distributed.group import Group
from hf_dsplugin.fast.steppers import Stepper
from hf_dsplugin.generation.chooser import STOP, Chooser
from hf_dsplugin.generation.heads import Heads
from hf_dsplugin.generation.randomness import State
from hf_dsplugin.generation.scope import Scope, entering


@dataclass
class Entry:
    """One request, as every rank knows it."""

    members: list[int]  # the ranks that made it; the first one's tokens count
    ids: list[list[int]]
    starts: list[int]  # each row's padding
    max_length: int
    eos: list[int]
    returns_cache: bool
    has_own_processors: bool
    randomness: State | None
    finished: list[bool] = field(default_factory=list)

    @property
    def may_fork(self) -> bool:
        """Processors that look the same on several ranks may still choose differently."""
        return self.has_own_processors and len(self.members) > 1


class Lockstep:
    def __init__(self, group: Group, stepper: Stepper, entries: Sequence[Entry], heads: Heads, config: Any) -> None:
        self._group, self._stepper, self._heads, self._config = group, stepper, heads, config
        self._entries = [replace(entry, finished=[False] * len(entry.ids)) for entry in entries]
        self._width = max(len(entry.ids[0]) for entry in entries)  # of the batch's prompt
        self._rows = max(len(entry.ids) for entry in entries)  # of the largest request
        self._steps = 0
        self.cache: DynamicCache | None = None  # of this rank's request, if it asks for it

    def run(self, chooser: Chooser | None) -> None:
        """Collective. Returns when every request is finished; a rank with none serves the others'."""
        stepper, entries = self._stepper, self._entries
        ids = [[0] * (self._width - len(row)) + row for entry in entries for row in entry.ids]
        starts = [self._width - len(entry.ids[0]) + start for entry in entries for start in entry.starts]
        columns = self._width + max(self._steps_left(entry) for entry in entries)
        logits = stepper.start(torch.tensor(ids, device=self._group.device), starts, columns)

        while True:
            self._steps += 1
            choices = self.share_choices(self._choose(chooser, logits))
            tokens = self._leading_tokens(choices)
            # The next forward starts before the host reads these tokens, so the GPU never waits for the host.
            # If they end the call, that forward is wasted, but no processor, criterion or streamer has seen it.
            ahead = stepper.runs_ahead and not any(entry.may_fork for entry in self._entries)
            if ahead := ahead and any(self._steps_left(entry) > 0 for entry in self._entries):
                pending = choices.to("cpu", non_blocking=True)
                copied = torch.cuda.current_stream().record_event()
                logits = stepper.step(tokens)
                self._group.wait_for(copied)
            else:
                self._group.settle()
                pending = choices
            kept = self._commit(chooser, choices, pending.tolist())
            if not self._entries:
                return
            if kept != list(range(len(tokens))):
                stepper.keep(kept)
                logits = logits[kept]
            if not ahead:  # after a fork, the same rows may have another rank's tokens to follow
                logits = stepper.step(self._leading_tokens(choices))

    def share_choices(self, own: Tensor) -> Tensor:
        """-> [ranks, tokens and flags, rows]"""
        if self._group.size > 1:
            own = F.pad(own, (0, self._rows - own.shape[1], 0, 2 - len(own)))
        return self._group.all_gather(own)

    def _steps_left(self, entry: Entry) -> int:
        return entry.max_length - len(entry.ids[0]) - self._steps

    def _placed(self) -> list[tuple[Entry, range]]:
        """Each request with its rows of the batch."""
        placed, start = [], 0
        for entry in self._entries:
            placed.append((entry, range(start, start := start + len(entry.ids))))
        return placed

    def _choose(self, chooser: Chooser | None, logits: Tensor) -> Tensor:
        for entry, rows in self._placed():
            if chooser and self._group.rank in entry.members:
                with entering(self._group, Scope.PRIVATE):
                    return chooser.choose(logits[rows.start : rows.stop])
        return torch.zeros(2, self._rows, dtype=torch.long, device=logits.device)

    def _leading_tokens(self, choices: Tensor) -> Tensor:
        tokens = [choices[entry.members[0], 0, : len(entry.ids)] for entry in self._entries]
        return tokens[0] if len(tokens) == 1 else torch.cat(tokens)

    def _commit(self, chooser: Chooser | None, choices: Tensor, on_host: list[list[list[int]]]) -> list[int]:
        """Decides this step for every request, in the same way on every rank. Returns the rows that go on."""
        going_on: list[Entry] = []
        kept: list[int] = []
        for whole, rows in self._placed():
            for entry in _forks(whole, on_host):
                leader, count = entry.members[0], len(rows)
                tokens, flags = on_host[leader][0][:count], [0] * count
                for member in entry.members:  # a row stops if any of its ranks says so
                    for theirs in on_host[member][1:]:
                        flags = [flag | other for flag, other in zip(flags, theirs, strict=False)]
                at_limit = self._steps_left(entry) <= 0
                entry.finished = [
                    was or at_limit or token in entry.eos or bool(flag & STOP)
                    for was, token, flag in zip(entry.finished, tokens, flags, strict=True)
                ]
                if chooser and self._group.rank in entry.members:
                    with entering(self._group, Scope.PRIVATE):
                        chooser.commit(choices[leader, 0, :count], tokens, flags, entry.finished)
                if not all(entry.finished):
                    going_on.append(entry)
                    kept += rows
                elif entry.returns_cache:
                    self._export_cache(entry, rows)
        self._entries = going_on
        return kept

    def _export_cache(self, entry: Entry, rows: range) -> None:
        """Collective. The request's rows as stock returns them: all heads, and none of the batch's extra padding."""
        columns = slice(self._width - len(entry.ids[0]), self._width + self._steps - 1)
        if is_own := self._group.rank in entry.members:
            self.cache = DynamicCache(config=self._config)
        for layer, pair in enumerate(self._stepper.keys_and_values()):
            keys, values = (self._heads.join_kv(part[rows.start : rows.stop, :, columns]) for part in pair)
            if is_own and self.cache is not None:
                self.cache.update(keys, values, layer)


def _forks(entry: Entry, choices: list[list[list[int]]]) -> list[Entry]:
    """The entry, or one for each set of its ranks that chose the same tokens."""
    if not entry.may_fork:
        return [entry]
    sides: dict[tuple[int, ...], list[int]] = {}
    for member in entry.members:
        sides.setdefault(tuple(choices[member][0]), []).append(member)
    return [replace(entry, members=members) for members in sides.values()]
