"""A request in the decoding loop, as every rank of the group knows it."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from hf_dsplugin.fast.steppers import Prompt
from hf_dsplugin.generation.randomness import State


@dataclass
class Entry:
    """Plain data, which the first of the ranks that made the request sends to the others."""

    members: list[int]  # the first one's tokens count
    prompts: list[list[int]]  # without padding
    width: int  # with it
    most: list[int]  # new tokens, by row
    least: list[int]  # before an end of sequence, where the loop sees to that
    eos: list[int]
    is_list: bool
    is_rowwise: bool  # nothing looks at the batch as a whole, so rows may leave early and start late
    needs_lockstep: bool  # for the draws of one process, if memory allows
    takes_best: bool  # the token with the largest logit
    has_criteria: bool  # besides length and end of sequence
    returns_cache: bool
    has_own_processors: bool
    randomness: State | None
    lookup: tuple[int, int] | None  # the most tokens to guess from the text so far, and the n-gram to search it for
    assisted: int  # the most tokens for an assistant to guess


@dataclass(eq=False)
class Row:
    index: int  # in its request
    tokens: list[int] = field(default_factory=list)  # the new ones
    is_finished: bool = False


@dataclass(eq=False)
class Job:
    entry: Entry
    members: list[int]
    rows: list[Row]
    running: list[Row]  # in the order of the batch
    waiting: deque[Row]

    @classmethod
    def of(cls, entry: Entry) -> "Job":
        rows = [Row(index) for index in range(len(entry.prompts))]
        return cls(entry, entry.members, rows, [], deque(rows))

    @property
    def may_fork(self) -> bool:
        """Processors that look the same on several ranks may still choose differently."""
        return self.entry.has_own_processors and len(self.members) > 1

    def fork(self, members: list[int]) -> "Job":
        rows = [replace(row, tokens=list(row.tokens)) for row in self.rows]
        return Job(self.entry, members, rows, list(rows), deque())

    def steps_left(self, row: Row) -> int:
        return self.entry.most[row.index] - len(row.tokens)

    def least_at_once(self) -> list[int]:
        """The greatest lengths of the rows that must be in memory together."""
        lengths = [len(prompt) + most for prompt, most in zip(self.entry.prompts, self.entry.most, strict=True)]
        return [max(lengths)] if self.entry.is_rowwise else lengths

    def prompts(self) -> Iterator[Prompt]:
        """Of the waiting rows. One that had to give way starts again from the tokens that it has."""
        entry = self.entry
        for row in self.waiting:
            prompt = entry.prompts[row.index]
            limit = len(prompt) + entry.most[row.index]
            yield Prompt(prompt + row.tokens, limit, entry.is_rowwise, entry.is_rowwise and not entry.needs_lockstep)
