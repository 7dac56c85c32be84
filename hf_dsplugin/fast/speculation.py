"""Several tokens a pass: the fused decoder checks guesses at what comes next, and keeps the logits that followed them.

Tokens are still chosen one at a time, each from the logits that plain decoding would give. While the choices match the
guesses, those logits are there already. So processors, criteria, streamers and the draws see no difference.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

from torch import Tensor

from hf_dsplugin.fast.fused import FusedStepper
from hf_dsplugin.fast.steppers import Prompt

MOST_GUESSES = 31  # with the token before them, they fill a graph


class Guesser(Protocol):
    def is_promising(self, ids: Sequence[int]) -> bool:
        """Whether a guess after the next token is likely to pay. `ids` only ever grows."""

    def guess(self, ids: Sequence[int], most: int) -> list[int]:
        """The tokens that may follow: as many as pay, which may be none."""


def best_count(chances: Iterable[float], base: float, each: float) -> int:
    """How many guesses give most tokens for their cost. Each is right by its chance, if all before it are."""
    best, count, expected, survival = 1.0, 0, 1.0, 1.0
    for guesses, chance in enumerate(chances, 1):
        survival *= chance
        expected += survival
        if (rate := expected / (base + each * guesses)) > best:
            best, count = rate, guesses
    return count


class Speculation:
    """A stepper for one row. `tokens` is the list to which the loop appends each token as it reaches the host."""

    def __init__(self, stepper: FusedStepper, guesser: Guesser, tokens: list[int]) -> None:
        self._stepper, self._guesser, self._tokens = stepper, guesser, tokens
        self.vocabulary = stepper.vocabulary
        self._ids: list[int] = []  # the prompt, and the tokens that have reached the host
        self._prompt = self._limit = self._length = 0  # `_length` counts what the cache holds for good
        self._checked: deque[tuple[int, Tensor]] = deque()  # guesses, each with the logits after it

    @property
    def runs_ahead(self) -> bool:
        """A guess needs the latest token on the host. While guesses fail, the device does not wait for that."""
        return self._stepper.runs_ahead and not self._checked and not self._guesser.is_promising(self._known())

    def add(self, prompts: Iterable[Prompt]) -> Tensor | None:
        (prompt,) = prompts
        self._ids, self._limit = list(prompt.ids), prompt.limit
        self._prompt = self._length = len(prompt.ids)
        return self._stepper.add([prompt])

    def step(self, tokens: Tensor) -> Tensor:
        ids, start = self._known(), self._length
        self._length += 1
        is_known = len(ids) == self._length
        if is_known and self._checked and self._checked[0][0] == ids[-1]:
            return self._checked.popleft()[1]
        self._checked.clear()
        self._stepper.rewind(start)
        room = min(MOST_GUESSES, self._limit - self._length - 1)
        guesses = self._guesser.guess(ids, room) if is_known and room > 0 else []
        if not guesses:
            return self._stepper.step(tokens)
        first, *others = self._stepper.rewrite(start, [ids[-1], *guesses], len(guesses) + 1).split(1)
        self._checked.extend(zip(guesses, others, strict=True))
        return first

    def keep(self, rows: Sequence[int]) -> None:
        """Only a fork calls this. Its rows no longer append to `tokens`, which ends the guessing."""
        self._stepper.rewind(self._length)
        self._stepper.keep(rows)

    def is_crowded(self) -> bool:
        return False

    def keys_and_values(self, rows: range, lengths: Sequence[int], columns: int) -> Iterator[Sequence[Tensor]]:
        return self._stepper.keys_and_values(rows, lengths, columns)

    def _known(self) -> list[int]:
        self._ids += self._tokens[len(self._ids) - self._prompt :]
        return self._ids
