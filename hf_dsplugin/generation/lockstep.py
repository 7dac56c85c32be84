"""Greedy decoding and sampling for all of a group's requests at once, as one batch that rows join and leave.

Every rank computes every row's logits, and chooses tokens for its own request alone: processors, criteria and
streamers never leave their rank. One small collective a step tells everyone the choices. From those, each rank works
out the same next batch.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache

from hf_dsplugin.distributed.group import Group
from hf_dsplugin.fast.steppers import Stepper
from hf_dsplugin.fast.transfers import to_device
from hf_dsplugin.generation.chooser import STOP, Chooser
from hf_dsplugin.generation.heads import Heads
from hf_dsplugin.generation.jobs import Job
from hf_dsplugin.sharding.scope import Scope, entering

_REFILL = 8  # waiting rows join once one in this many has left: a prefill of a single prompt would waste the device


class Lockstep:
    def __init__(self, group: Group, stepper: Stepper, jobs: Sequence[Job], heads: Heads, config: Any) -> None:
        self._group, self._stepper, self._heads, self._config = group, stepper, heads, config
        # Those that can't wait come first, so that they all start at once.
        self._jobs = sorted(jobs, key=lambda job: (job.entry.is_rowwise, not job.entry.needs_lockstep))
        self._refill_at = 0  # running rows
        own = stepper.vocabulary.own
        ends = {id(job.entry): [token - own.start for token in job.entry.eos if token in own] for job in jobs}
        self._ends = {entry: to_device(tokens, group.device) for entry, tokens in ends.items() if tokens}
        self.cache: DynamicCache | None = None  # of this rank's request, if it asks for it

    def run(self, chooser: Chooser | None) -> None:
        """Collective. Returns when every request is finished; a rank with none serves the others'."""
        stepper, logits = self._stepper, None
        while self._jobs:
            logits = self._admit(logits)
            choices = self._decide(chooser, logits)
            tokens = self._leading_tokens(choices)
            # The next forward starts before the host reads these tokens, so the GPU never waits for the host.
            # If they end a row, that forward is wasted on it, but no processor, criterion or streamer has seen it.
            ahead = stepper.runs_ahead and not any(job.may_fork for job in self._jobs)
            if ahead := ahead and any(job.steps_left(row) > 1 for job in self._jobs for row in job.running):
                pending = choices.to("cpu", non_blocking=True)
                copied = torch.cuda.current_stream(choices.device).record_event()
                logits = stepper.step(tokens)
                self._group.wait_for(copied)
            else:
                self._group.settle()
                pending = choices
            on_host = pending.tolist()
            kept, following = self._commit(chooser, choices, on_host)
            if not self._jobs:
                return
            if is_changed := kept != list(range(len(tokens))):
                stepper.keep(kept)
            while stepper.is_crowded() and (place := self._evict()) is not None:
                stepper.keep([other for other in range(len(kept)) if other != place])
                del kept[place], following[place]
                is_changed = True
            if not kept:
                logits = None
            elif not ahead:  # after a fork, the same rows may have another rank's tokens to follow
                logits = stepper.step(to_device(following, self._group.device))
            elif is_changed:
                logits = logits[to_device(kept, self._group.device)]

    def share_choices(self, own: Tensor) -> Tensor:
        """-> [ranks, tokens and flags, rows]"""
        if self._group.size > 1:
            own = F.pad(own, (0, max(len(job.running) for job in self._jobs) - own.shape[1], 0, 2 - len(own)))
        return self._group.all_gather(own)

    def _placed(self) -> Iterator[tuple[Job, slice]]:
        """Each request that has rows in the batch, with their places."""
        start = 0
        for job in self._jobs:
            if job.running:
                yield job, slice(start, start := start + len(job.running))

    def _admit(self, logits: Tensor | None) -> Tensor:
        """Starts the waiting rows that there is room for. Gives the logits of the whole batch."""
        running = 0 if logits is None else len(logits)
        if running > self._refill_at or not any(job.waiting for job in self._jobs):
            assert logits is not None
            return logits
        added = self._stepper.add(itertools.chain.from_iterable(job.prompts() for job in self._jobs))
        parts = [part for part in (logits, added) if part is not None]
        logits = parts[0] if len(parts) == 1 else torch.cat(parts)
        self._refill_at = len(logits) - max(1, len(logits) // _REFILL)

        old, new = iter(range(running)), iter(range(running, len(logits)))
        order: list[int] = []  # a request's rows stay together
        for job in self._jobs:
            order += itertools.islice(old, len(job.running))
            for place in itertools.islice(new, len(job.waiting)):
                job.running.append(job.waiting.popleft())
                order.append(place)
        if order == sorted(order):
            return logits
        self._stepper.keep(order)
        return logits[to_device(order, self._group.device)]

    def _evict(self) -> int | None:
        """Sends the last row that can wait back to its queue, and gives the place that it had."""
        placed = list(self._placed())
        if not placed or placed[-1][1].stop == 1 or not placed[-1][0].entry.is_rowwise:
            return None
        job, places = placed[-1]
        job.waiting.appendleft(job.running.pop())
        self._refill_at = places.stop - 1 - max(1, places.stop // _REFILL)
        return places.stop - 1

    def _decide(self, chooser: Chooser | None, logits: Tensor) -> Tensor:
        """Collective. -> [ranks, tokens and flags, rows]"""
        vocabulary, placed = self._stepper.vocabulary, list(self._placed())
        for job, places in placed:
            self._bar_ends(job, logits[places])
        # Greedy decoding needs only each rank's best token, not its logits.
        best = vocabulary.best(logits) if all(job.entry.takes_best for job, _ in placed) else None
        if best is None:
            logits = vocabulary.whole(logits)

        own = None
        for job, places in placed:
            if chooser and self._group.rank in job.members:
                with entering(self._group, Scope.PRIVATE):
                    chooser.seat(job.running)
                    own = chooser.judge(chooser.choose(logits[places]) if best is None else best[places])
        if best is not None and vocabulary.is_split and not any(job.entry.has_criteria for job, _ in placed):
            choices = best.new_zeros(self._group.size, 1, len(best))  # every rank knows them already
            for job, places in placed:
                choices[job.members[0], 0, : len(job.running)] = best[places]
            return choices
        return self.share_choices(logits.new_zeros(2, 0, dtype=torch.long) if own is None else own)

    @torch.inference_mode()
    def _bar_ends(self, job: Job, logits: Tensor) -> None:
        """Keeps the rows that are short of their minimum length from ending."""
        short = [len(row.tokens) < job.entry.least[row.index] for row in job.running]
        if (ends := self._ends.get(id(job.entry))) is not None and any(short):
            if all(short):
                logits.index_fill_(1, ends, -math.inf)
            else:
                rows = to_device(short, self._group.device, torch.bool)[:, None]
                logits.index_copy_(1, ends, logits[:, ends].masked_fill(rows, -math.inf))

    def _leading_tokens(self, choices: Tensor) -> Tensor:
        tokens = [choices[job.members[0], 0, : len(job.running)] for job, _ in self._placed()]
        return tokens[0] if len(tokens) == 1 else torch.cat(tokens)

    def _commit(
        self, chooser: Chooser | None, choices: Tensor, on_host: list[list[list[int]]]
    ) -> tuple[list[int], list[int]]:
        """Decides this step for every request, alike on every rank. Gives the places and tokens that go on."""
        placed, going_on = dict(self._placed()), []
        kept: list[int] = []
        for whole in self._jobs:
            if (places := placed.get(whole)) is None:
                going_on.append(whole)
                continue
            for job in _forks(whole, on_host):
                leader, count, entry = job.members[0], len(job.running), job.entry
                flags = [0] * count
                for member in job.members:  # a row stops if any of its ranks says so
                    for theirs in on_host[member][1:]:
                        flags = [flag | other for flag, other in zip(flags, theirs, strict=False)]
                for row, token, flag in zip(job.running, on_host[leader][0], flags, strict=False):
                    row.tokens.append(token)
                    row.is_finished |= job.steps_left(row) <= 0 or token in entry.eos or bool(flag & STOP)
                if chooser and self._group.rank in job.members:
                    with entering(self._group, Scope.PRIVATE):
                        chooser.commit(job, choices[leader, 0, :count], flags)
                if job.waiting or not all(row.is_finished for row in job.running):
                    staying = [not (entry.is_rowwise and row.is_finished) for row in job.running]
                    kept += itertools.compress(range(places.start, places.stop), staying)
                    job.running = list(itertools.compress(job.running, staying))
                    going_on.append(job)
                elif entry.returns_cache:
                    self._export_cache(job, range(places.start, places.stop))
        self._jobs = going_on
        return kept, [row.tokens[-1] for job in going_on for row in job.running]

    def _export_cache(self, job: Job, places: range) -> None:
        """Collective. The request's rows as stock returns them: all heads, and padded as the request was."""
        cached = len(job.rows[0].tokens) - 1
        lengths = [len(prompt) + cached for prompt in job.entry.prompts]
        if is_own := self._group.rank in job.members:
            self.cache = DynamicCache(config=self._config)
        for layer, pair in enumerate(self._stepper.keys_and_values(places, lengths, job.entry.width + cached)):
            keys, values = map(self._heads.join_kv, pair)
            if is_own and self.cache is not None:
                self.cache.update(keys, values, layer)


def _forks(job: Job, choices: list[list[list[int]]]) -> list[Job]:
    """The job, or one for each set of its ranks that chose the same tokens."""
    sides: dict[tuple[int, ...], list[int]] = {}
    for member in job.members if job.may_fork else ():
        sides.setdefault(tuple(choices[member][0]), []).append(member)
    return [job.fork(members) for members in sides.values()] if len(sides) > 1 else [job]
