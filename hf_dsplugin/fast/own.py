"""The model's own forward as a stepper."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache

from hf_dsplugin.distributed.group import Group
from hf_dsplugin.fast.fixed_cache import CACHE_FIELD
from hf_dsplugin.fast.replay import Replay
from hf_dsplugin.fast.steppers import Prompt
from hf_dsplugin.fast.torch_ops import TorchOps
from hf_dsplugin.fast.transfers import to_device
from hf_dsplugin.fast.vocabulary import Vocabulary


class OwnStepper:
    """A left-padded batch, which new rows can't join."""

    def __init__(
        self, model: Any, group: Group, enough_rows: float, replay: Replay | None, rolls: bool = False
    ) -> None:
        """With `rolls`, and no `replay`, the cache drops what lies outside a sliding window."""
        self._config = model.config if rolls else None
        self._model, self._device, self._enough_rows, self._replay = model, group.device, enough_rows, replay
        self.vocabulary = Vocabulary(group, [range(model.config.get_text_config().vocab_size)], TorchOps().argmax)
        self._rows: list[int] = []  # in the cache, which may also hold some that have left

    @property
    def runs_ahead(self) -> bool:
        return self._device.type == "cuda" and self._replay is not None and self._replay.is_live

    def add(self, prompts: Iterable[Prompt]) -> Tensor | None:
        if self._rows:
            return None
        rows: list[list[int]] = []
        for prompt in prompts:
            if prompt.prefers_to_wait and len(rows) >= self._enough_rows:
                break
            rows.append(prompt.ids)
        width = max(map(len, rows))
        self._cache = DynamicCache(config=self._config)
        if self._replay:
            self._replay.restart()
        self._length, self._padded = 0, min(map(len, rows)) < width
        self._arrange(list(range(len(rows))), [width - len(row) for row in rows])
        return self._forward(to_device([[0] * (width - len(row)) + row for row in rows], self._device))

    def step(self, tokens: Tensor) -> Tensor:
        if self._live is None:
            return self._forward(tokens[:, None])
        everyone = tokens.new_zeros(len(self._starts)).index_copy_(0, self._live, tokens)
        return self._forward(everyone[:, None])[self._live]

    def keep(self, rows: Sequence[int]) -> None:
        kept = [self._rows[row] for row in rows]
        # A new batch size needs a new graph, so rows that have left stay in it until they are half.
        if self._replay and len(self._starts) < 2 * len(kept) and len(kept) == len(set(kept)) < len(self._starts):
            self._arrange(kept, [start if row in kept else self._length for row, start in enumerate(self._starts)])
        else:
            self._cache.batch_select_indices(to_device(kept, self._device))
            self._arrange(list(range(len(kept))), [self._starts[row] for row in kept])

    def is_crowded(self) -> bool:
        return False

    def keys_and_values(self, rows: range, lengths: Sequence[int], columns: int) -> Iterator[Sequence[Tensor]]:
        kept = self._rows[rows.start : rows.stop]
        ahead = self._length - self._starts[kept[0]] - lengths[0]  # the same for all
        for layer in self._cache.layers:
            before = columns + ahead - layer.keys.shape[2]
            yield [F.pad(part[kept], (0, 0, before, -ahead)) for part in (layer.keys, layer.values)]

    def _arrange(self, rows: list[int], starts: list[int]) -> None:
        self._rows, self._starts, self._padding = rows, starts, to_device(starts, self._device)[:, None]
        self._live = to_device(rows, self._device) if len(rows) < len(starts) else None

    def _forward(self, ids: Tensor) -> Tensor:
        self._length += ids.shape[1]
        positions = torch.arange(self._length, device=ids.device) - self._padding
        output = self._model(
            input_ids=ids,
            attention_mask=(positions >= 0).long() if self._padded else None,
            position_ids=positions[:, -ids.shape[1] :].clamp(min=0),
            use_cache=True,
            logits_to_keep=1,
            return_dict=True,
            **{CACHE_FIELD: self._cache},
        )
        return output.logits[:, -1]
