"""A model's own decode step as a CUDA graph, for the families that the fused decoder does not cover.

The graph lasts for one call, so it can't outlive a change to the model. Its caller keeps an ordinary growing cache,
whose layers are views of the graph's fixed ones: any step may still run without the graph.
"""

import contextlib
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from hf_dsplugin.distributed import timeline
from hf_dsplugin.distributed.group import Group
from hf_dsplugin.errors import RankError
from hf_dsplugin.fast.fixed_cache import CACHE_FIELD, FixedCache, is_plain
from hf_dsplugin.fast.graphs import Graph
from hf_dsplugin.fast.guards import DeviceOnly, Substitutes
from hf_dsplugin.fast.selftest import TOLERANCE, distance
from hf_dsplugin.sharding.workspace import RESERVED_TOKENS, max_context

logger = logging.getLogger("hf_dsplugin")

_PLAIN_STEPS = 2  # before a capture, which costs about as much: the answer may be a word
_LEAST_STEPS = 4  # that must be left for it
_TRIALS = 2  # the second shows a position that the capture has frozen
_NO_MEMORY = "there is no memory for its cache"
# Past these, a step waits for the GPU anyway, and attention over a fixed cache is the slower.
_MAX_COLUMNS, _MAX_TOKENS = 4096, 1 << 16


class Replays:
    """What a model's calls pass on to one another."""

    def __init__(self, group: Group) -> None:
        self.verdicts: dict[Any, str | None] = {}  # why a kind of step can't be captured
        self.latest: Graph | None = None  # the next one reuses its memory
        group.graph_owners.add(self)

    def drop_graphs(self) -> None:
        if self.latest:
            self.latest.destroy()
        self.latest = None


class Replay:
    """Stands in for a model's forward during one call. `kind` changes with whatever could change a verdict."""

    def __init__(self, model: Any, group: Group, replays: Replays, kind: Any, max_steps: int) -> None:
        self._model, self._group, self._replays, self._model_kind = model, group, replays, kind
        self._kind: Any = None  # of the step that was captured last
        self._trials = 0
        self._steps, self._max_steps = 0, max_steps
        prefix = "decoder_" if model.config.is_encoder_decoder else ""
        self._ids, self._mask = f"{prefix}input_ids", f"{prefix}attention_mask"
        self._cache: Cache | None = None  # the caller's
        self._fixed: FixedCache | None = None
        self._inputs: dict[str, Any] = {}  # the graph's

    @property
    def is_live(self) -> bool:
        """Whether the next step of the same batch is a plain replay."""
        return self._fixed is not None and self._fixed.has_room() and not self._trials

    def restart(self) -> None:
        """For a new batch, with a cache of its own."""
        self._steps, self._cache, self._fixed = 0, None, None

    def __call__(self, forward: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        cache, ids = inputs.get(CACHE_FIELD), inputs.get(self._ids)
        if self._cache is None:
            self._cache = cache
        if cache is not self._cache or ids is None or ids.shape[1:] != (1,) or not is_plain(cache):
            return forward(**inputs)
        self._steps += 1
        is_alike = _shapes(inputs, self._mask) == _shapes(self._inputs, self._mask)
        if not (self._fixed and self._fixed.has_room() and is_alike):
            self._renew(forward, inputs)
        if self._fixed is None:
            return forward(**inputs)
        output = self._run(inputs)
        if self._trials:
            return self._compare(output, forward(**inputs))
        self._fixed.publish()
        return output

    def _renew(self, forward: Callable[..., Any], inputs: dict[str, Any]) -> None:
        """Collective. Captures the step, if that is safe and will pay."""
        rows, length = len(inputs[self._ids]), inputs[CACHE_FIELD].get_seq_length()
        self._fixed, self._kind = None, (self._model_kind, rows.bit_length(), *inputs)
        left, verdicts = self._max_steps - self._steps + 1, self._replays.verdicts
        columns = -(-(length + min(left, max(RESERVED_TOKENS, length // 4))) // 16) * 16
        # Past its limit, a table of positions must raise, and a graph can't.
        columns = min(columns, max_context(self._model) or _MAX_COLUMNS, _MAX_COLUMNS)
        pays = self._steps > _PLAIN_STEPS and min(left, columns - length) >= _LEAST_STEPS
        if not pays or columns * rows > _MAX_TOKENS or verdicts.get(self._kind):
            return
        failure, self._trials = None, 0 if self._kind in verdicts else _TRIALS
        try:
            self._capture(forward, inputs, columns, DeviceOnly() if self._trials else contextlib.nullcontext())
        except RankError:
            raise
        except torch.OutOfMemoryError:
            failure = _NO_MEMORY
        except Exception as cause:
            failure = f"{type(cause).__name__}: {cause}"
        if failure := next(filter(None, self._group.channel.share(failure)), None):
            self._give_up(failure)

    def _compare(self, ours: Any, own: Any) -> Any:
        """Collective. The first graph of its kind runs beside the model's own step."""
        self._trials -= 1
        if (error := max(self._group.channel.share(distance(ours.logits, own.logits)))) > TOLERANCE[self._model.dtype]:
            self._give_up(f"the graph's logits differ by {error:.2%}")
        elif not self._trials:
            self._replays.verdicts[self._kind] = None
        return own

    def _give_up(self, reason: str) -> None:
        logger.info(f"The model's step runs without a CUDA graph: {reason}")
        self._fixed, self._max_steps = None, 0
        if reason != _NO_MEMORY:
            self._replays.verdicts[self._kind] = reason

    def _capture(self, forward: Callable[..., Any], inputs: dict[str, Any], columns: int, guard: Any) -> None:
        fixed, ids = FixedCache(inputs[CACHE_FIELD], columns), inputs[self._ids]
        self._inputs = {name: value.clone() if isinstance(value, Tensor) else value for name, value in inputs.items()}
        self._inputs[self._mask] = ids.new_zeros(len(ids), columns)

        def step() -> Any:
            with Substitutes(), guard:
                return forward(**self._inputs | {CACHE_FIELD: fixed.cache})

        graph = Graph(step, self._group, self._replays.latest)
        self._replays.drop_graphs()
        self._replays.latest, self._fixed, self._output, graph.output = graph, fixed, graph.output, None

    def _run(self, inputs: dict[str, Any]) -> Any:
        assert self._fixed and self._replays.latest
        length = self._fixed.catch_up()
        if inputs.get(self._mask) is None:
            self._inputs[self._mask][:, : length + 1].fill_(1)
        for name, value in inputs.items():
            if isinstance(value, Tensor):
                own = self._inputs[name]
                (own[:, : value.shape[1]] if name == self._mask else own).copy_(value)
        timeline.mark("decode", len(inputs[self._ids]))
        self._replays.latest.replay()
        return type(self._output)(**{**self._output, "logits": self._output.logits.clone(), CACHE_FIELD: self._cache})


def _shapes(inputs: dict[str, Any], mask: str) -> dict[str, Any]:
    """What a graph has fixed of its inputs."""
    return {
        name: value.shape if isinstance(value, Tensor) else value if isinstance(value, int | None) else id(value)
        for name, value in inputs.items()
        if name != mask
    }
