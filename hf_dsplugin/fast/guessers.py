"""Where guesses come from: the text so far, or a smaller model. Each learns in a call how often it is right.

Costs are in plain steps, and from a model rather than a clock, so that every rank of a group guesses alike.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence

import torch

from hf_dsplugin.distributed.group import Group
from hf_dsplugin.fast.fused import FusedStepper
from hf_dsplugin.fast.speculation import best_count
from hf_dsplugin.fast.steppers import Prompt

# How often the token after a match is right, by the length of the match. The text then corrects these.
_PRIORS = (0.0, 0.1, 0.25, 0.4, 0.5, 0.6, 0.65, 0.7, 0.75, 0.8, 0.8, 0.85, 0.9)
_MEMORY = 0.9  # of a running rate
_CANDIDATES = 16  # the latest occurrences of an n-gram, of which the one with the longest match is taken


class Lookup:
    """Guesses that the text goes on as it did after an earlier occurrence of its last tokens."""

    def __init__(self, most: int, ngram: int, stepper: FusedStepper) -> None:
        self._most, self._ngram, self._stepper = most, ngram, stepper
        self._after: dict[tuple[int, ...], list[int]] = defaultdict(list)  # the positions that follow an n-gram
        self._chances = list(_PRIORS)
        self._indexed = self._seen = 0
        self._source = self._matched = 0  # the next token's earlier position, and how many before it agree

    def is_promising(self, ids: Sequence[int]) -> bool:
        return self._count(ids, self._most) > 0

    def guess(self, ids: Sequence[int], most: int) -> list[int]:
        count = self._count(ids, min(most, self._most))
        return list(itertools.islice(itertools.cycle(ids[self._source : self._source + count]), count))

    def _count(self, ids: Sequence[int], most: int) -> int:
        self._follow(ids)
        if not self._matched:
            return 0
        chances = (self._chances[min(self._matched + ahead, len(_PRIORS) - 1)] for ahead in range(most))
        return best_count(chances, *self._stepper.checking_cost())

    def _follow(self, ids: Sequence[int]) -> None:
        """Scores the guess for every new token, also where none was checked: that costs no pass."""
        for length in range(self._seen + 1 if self._seen else len(ids), len(ids) + 1):
            is_right = self._matched > 0 and ids[self._source] == ids[length - 1]
            if self._matched:
                kind = min(self._matched, len(_PRIORS) - 1)
                self._chances[kind] += (1 - _MEMORY) * (is_right - self._chances[kind])
            if is_right and self._matched >= len(_PRIORS):
                self._source, self._matched = self._source + 1, self._matched + 1
            else:
                self._search(ids, length, [self._source + 1] if is_right else [])
        self._seen = len(ids)

    def _search(self, ids: Sequence[int], length: int, sources: list[int]) -> None:
        for end in range(self._indexed + 1, length):
            for size in range(1, min(self._ngram, end) + 1):
                self._after[tuple(ids[end - size : end])].append(end)
        self._indexed = length - 1
        found = (self._after.get(tuple(ids[length - size : length])) for size in range(min(self._ngram, length), 0, -1))
        sources += next(filter(None, found), [])[: -_CANDIDATES - 1 : -1]

        def agreement(source: int) -> int:
            reach = min(source, 2 * len(_PRIORS))
            return next((back for back in range(reach) if ids[source - 1 - back] != ids[length - 1 - back]), reach)

        self._source = max(sources, key=agreement, default=0)
        self._matched = agreement(self._source)


class Draft:
    """Guesses an assistant model's greedy tokens."""

    def __init__(self, most: int, assistant: FusedStepper, stepper: FusedStepper, group: Group) -> None:
        self._most, self._assistant, self._stepper, self._group = most, assistant, stepper, group
        self._share = max(group.channel.share(assistant.step_cost() / stepper.step_cost()))
        self._right, self._tried = 1.6, 2.0  # fading counts, which start from a hope
        self._guesses: list[int] = []
        self._start = 0  # where they began
        self._pause = self._resume_at = 0

    def is_promising(self, ids: Sequence[int]) -> bool:
        return len(ids) + 1 >= self._resume_at

    def guess(self, ids: Sequence[int], most: int) -> list[int]:
        if len(ids) < self._resume_at:
            return []
        agreeing = [guess == token for guess, token in zip(self._guesses, ids[self._start :], strict=False)]
        right = [*agreeing, False].index(False)
        for is_right in agreeing[: right + 1]:
            self._right, self._tried = _MEMORY * self._right + is_right, _MEMORY * self._tried + 1
        base, each = self._stepper.checking_cost()
        count = best_count([self._right / self._tried] * min(most, self._most), base, each + self._share)
        cached = self._start + min(right, max(0, len(self._guesses) - 1))  # its last guess was never fed to it
        if count:
            self._pause = 0
        else:  # one guess now and then tells whether the text has become easier
            self._pause = min(256, 2 * self._pause or 16)
            count, self._resume_at = 1, len(ids) + self._pause

        if self._start:
            logits = self._assistant.rewrite(cached, ids[cached:], 1)
        else:
            logits = self._assistant.add([Prompt(list(ids), len(ids) + 1)])  # type: ignore[assignment]
        tokens = [self._assistant.vocabulary.best(logits)]
        while len(tokens) < count:
            tokens.append(self._assistant.vocabulary.best(self._assistant.step(tokens[-1])))
        self._group.settle()
        # Each rank may hold its own assistant, and round differently.
        self._guesses, self._start = self._group.channel.share(torch.cat(tokens).tolist())[0], len(ids)
        return self._guesses
