"""The fused decoder as a stepper: rows come and go over one paged cache, as memory allows."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from hf_dsplugin.distributed import timeline
from hf_dsplugin.fast.backends import without_onednn
from hf_dsplugin.fast.cache import Run, slots_of
from hf_dsplugin.fast.decoder import Decoder
from hf_dsplugin.fast.graphs import SIZES, StepGraphs, padded_size
from hf_dsplugin.fast.pages import CachedRow, Pages
from hf_dsplugin.fast.steppers import Prompt
from hf_dsplugin.fast.transfers import to_device
from hf_dsplugin.sharding.workspace import PAGE, PREFILL_TOKENS, SCORE_BYTES

_ENOUGH_ROWS = {"cuda": SIZES[-1], "cpu": 64}  # a larger batch is no faster for each row
# A graph attends token by token. Launching a prompt's kernels one by one costs more, up to this many tokens times keys.
_GRAPHED_WORK = 256 * 256
_GRAPHED_TOKENS = 32  # and always for so few
_LAYER_OVERHEAD = {"cuda": 50_000_000, "cpu": 2_000_000}  # the bytes that memory could deliver meanwhile
_CHECKING_COST = {"cuda": (1.25, 0.005), "cpu": (1.5, 0.1)}


class FusedStepper:
    def __init__(self, decoder: Decoder, graphs: StepGraphs | None, budget: int = 1 << 62) -> None:
        """`budget` is the bytes for the cache and the scores."""
        self._decoder, self._graphs, self._device = decoder, graphs, decoder.embedding.device
        self.vocabulary = decoder.vocabulary
        self._cache, self._pages = decoder.new_cache(), Pages()
        self._rows: list[CachedRow] = []
        self._follows = False  # whether the last pass was a graphed step of the same rows, on the same pages
        # Ranks hold different numbers of heads, and must still decide alike.
        self._page_bytes = self._cache.page_bytes // decoder.kv_heads * decoder.most_kv_heads
        self._budget, self._row_bytes = budget, SCORE_BYTES * self.vocabulary.spans[-1].stop

    @property
    def runs_ahead(self) -> bool:
        return self._device.type == "cuda"

    @torch.inference_mode()
    def add(self, prompts: Iterable[Prompt]) -> Tensor | None:
        added: list[tuple[CachedRow, list[int]]] = []
        for prompt in prompts:
            row, rows = self._pages.find(prompt.ids, prompt.limit), len(self._rows)
            taking = self._pages.count_to_open(row, len(prompt.ids))
            if rows and prompt.may_wait and not self._fits(taking, rows + 1):
                break
            if prompt.prefers_to_wait and rows >= _ENOUGH_ROWS[self._device.type]:
                break
            self._pages.open(row, prompt.ids)
            self._rows.append(row)
            added.append((row, prompt.ids))
        if not added:
            return None
        self._grow()
        return self._decoder.logits(torch.cat([self._prefill(piece) for piece in _packed(added)]))

    @torch.inference_mode()
    def step(self, tokens: Tensor) -> Tensor:
        runs = [self._next(row, 1) for row in self._rows]
        self._grow()
        timeline.mark("decode", len(runs))
        with without_onednn() if len(runs) == 1 and tokens.is_cpu else contextlib.nullcontext():
            if self._graphs and len(runs) <= SIZES[-1]:
                table = None if self._follows else self._cache.table(runs, padded_size(len(runs)))
                hidden, self._follows = self._graphs.run(tokens, self._cache, table), True
            else:
                hidden = self._forward(tokens, runs, None)
            return self._decoder.logits(hidden)

    @torch.inference_mode()
    def rewrite(self, start: int, tokens: Sequence[int], wanted: int) -> Tensor:
        """Goes on from an earlier position of the only row. Gives the logits after the last `wanted` tokens."""
        (row,) = self._rows
        row.length, self._follows = start, False
        for first in range(0, len(tokens), PREFILL_TOKENS)[:-1]:
            self.rewrite(row.length, tokens[first : first + PREFILL_TOKENS], 1)
        ids = to_device(tokens[row.length - start :], self._device)
        if len(ids) == 1:
            return self.step(ids)
        run = self._next(row, len(ids))
        self._grow()
        timeline.mark("decode", 1)
        return self._decoder.logits(self._forward(ids, [run], range(len(ids) - wanted, len(ids))))

    def rewind(self, length: int) -> None:
        """Forgets the tokens past this length."""
        for row in self._rows:
            if row.length > length:
                row.length, self._follows = length, False

    @torch.inference_mode()
    def keep(self, rows: Sequence[int]) -> None:
        before, self._rows, self._follows = self._rows, [], False
        leaving = dict(enumerate(before))
        for index in rows:
            self._rows.append(leaving.pop(index) if index in leaving else self._fork(before[index]))
        for row in leaving.values():
            self._pages.close(row)

    def is_crowded(self) -> bool:
        lacking = sum(row.lacks(row.length + 1) for row in self._rows)
        return self._pages.count_after(lacking) > len(self._pages) and not self._fits(lacking, len(self._rows))

    def keys_and_values(self, rows: range, lengths: Sequence[int], columns: int) -> Iterator[Sequence[Tensor]]:
        slots = to_device(slots_of(self._rows[rows.start : rows.stop], lengths, columns), self._device)
        return (layer[:, slots].transpose(0, 1).chunk(2, dim=1) for layer in self._cache.layers)

    def needs_rolling_cache(self, lengths: Sequence[int]) -> bool:
        """Whether rows of these lengths could only fit in a cache that drops what lies outside a sliding window."""
        slides = any(layer.window and layer.window < max(lengths) for layer in self._decoder.layers)
        return slides and not self._fits(sum(-(-length // PAGE) for length in lengths), len(lengths))

    def step_cost(self) -> int:
        """Roughly, in bytes read."""
        layer = self._decoder.layers[0]
        matrices = sum(part.nbytes for part in (layer.qkv, layer.attention_out, layer.gate_up, layer.down))
        return len(self._decoder.layers) * (matrices + _LAYER_OVERHEAD[self._device.type]) + self._decoder.head.nbytes

    def checking_cost(self) -> tuple[float, float]:
        """A pass over a token and some guesses, in plain steps: what any number costs, and what each adds."""
        base, each = _CHECKING_COST[self._device.type]
        return base, each + self._rows[0].length / 100_000  # each reads the keys again

    def _fits(self, taking: int, rows: int) -> bool:
        return self._pages.count_after(taking) <= self._most_pages(rows)

    def _most_pages(self, rows: int) -> int:
        """While the cache grows, one of its layers is there twice."""
        layers = len(self._cache.layers)
        return (self._budget - rows * self._row_bytes) * layers // ((layers + 1) * self._page_bytes)

    def _grow(self) -> None:
        if len(self._pages) > self._cache.pages:
            ample = min(self._cache.pages * 5 // 4, self._most_pages(len(self._rows)))
            self._cache.grow(max(len(self._pages), ample))

    def _next(self, row: CachedRow, count: int) -> Run:
        row.length += count
        if row.length > len(row.pages) * PAGE:
            self._pages.extend(row, row.length)
            self._follows = False
        return Run(row, row.length - count, row.length)

    def _fork(self, row: CachedRow) -> CachedRow:
        twin, last = self._pages.fork(row), row.length // PAGE
        self._grow()
        if row.length % PAGE:
            self._cache.copy_page(row.pages[last], twin.pages[last])
        return twin

    def _prefill(self, piece: Sequence[tuple[Run, list[int]]]) -> Tensor:
        """The last hidden state of each prompt that ends in this piece."""
        runs = [run for run, _ in piece]
        ids = to_device([token for run, prompt in piece for token in prompt[run.start : run.end]], self._device)
        ends = itertools.accumulate(run.end - run.start for run in runs)
        timeline.mark("prefill", len(runs))
        hidden = self._forward(ids, runs, [end - 1 for end in ends])
        return hidden if runs[-1].end == len(piece[-1][1]) else hidden[:-1]

    def _forward(self, ids: Tensor, runs: Sequence[Run], wanted: Sequence[int] | None) -> Tensor:
        self._follows, index = False, None if wanted is None else to_device(wanted, self._device)
        work = sum((run.end - run.start) * run.end for run in runs)
        if self._graphs and (len(ids) <= _GRAPHED_TOKENS or (len(ids) <= SIZES[-1] // 2 and work <= _GRAPHED_WORK)):
            return self._graphs.run(ids, self._cache, self._cache.table(runs, padded_size(len(ids))))[index]
        return self._decoder.forward(ids, self._cache, self._cache.table(runs, len(ids)), runs, index)


def _packed(prompts: Sequence[tuple[CachedRow, list[int]]]) -> Iterator[list[tuple[Run, list[int]]]]:
    """What the cache lacks of the prompts, back to back, in pieces of `PREFILL_TOKENS`."""
    piece: list[tuple[Run, list[int]]] = []
    room = PREFILL_TOKENS
    for row, prompt in prompts:
        while count := min(room, len(prompt) - row.length):
            piece.append((Run(row, row.length, row.length + count), prompt))
            row.length, room = row.length + count, room - count
            if not room:
                yield piece
                piece, room = [], PREFILL_TOKENS
    if piece:
        yield piece
