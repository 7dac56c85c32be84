"""What advances a batch a token at a time."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from hf_dsplugin.fast.vocabulary import Vocabulary


class Prompt(NamedTuple):
    ids: list[int]  # without padding
    limit: int  # of its length
    may_wait: bool = False  # if there is no memory for it
    prefers_to_wait: bool = False  # if the batch is large enough without it


class Stepper(Protocol):
    vocabulary: Vocabulary  # logits are [rows, this rank's share of it]

    @property
    def runs_ahead(self) -> bool:
        """Whether the next `step` returns long before the device has done it, and needs nothing of the host."""

    def add(self, prompts: Iterable[Prompt]) -> Tensor | None:
        """Starts new rows, after the others, up to the first that has to wait. Gives their logits, if there are any."""

    def step(self, tokens: Tensor) -> Tensor:
        """[rows] -> logits"""

    def keep(self, rows: Sequence[int]) -> None:
        """Goes on with these rows, which may repeat."""

    def is_crowded(self) -> bool:
        """Whether the next step needs more memory than there is."""

    def keys_and_values(self, rows: range, lengths: Sequence[int], columns: int) -> Iterator[Sequence[Tensor]]:
        """By layer: [rows, this rank's KV heads, columns, width], of each row's first tokens, padded on the left."""
