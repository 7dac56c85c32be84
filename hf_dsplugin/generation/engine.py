"""What one loaded model can do for a request, on this rank, once its group has agreed to serve it."""

import contextlib
import weakref
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from hf_dsplugin.distributed.group import Group
from hf_dsplugin.errors import UnsupportedError
from hf_dsplugin.fast.path import FastPath
from hf_dsplugin.generation.heads import Heads
from hf_dsplugin.generation.remembered import Remembered
from hf_dsplugin.generation.requests import Request
from hf_dsplugin.generation.turns import Turn
from hf_dsplugin.settings import Settings
from hf_dsplugin.sharding.layers import called_as_whole
from hf_dsplugin.sharding.plan import Plan
from hf_dsplugin.sharding.workspace import Workload, working_bytes
from hf_dsplugin.zero3.pager import Pager
from hf_dsplugin.zero3.weights import resident


class Engine:
    """Holds its model weakly, so that `del model` frees the weights at once."""

    def __init__(
        self, number: int, model: Any, plan: Plan, group: Group, settings: Settings, pager: Pager | None
    ) -> None:
        self.number, self.group, self.timeout = number, group, settings.timeout
        self.settings, self.pager = settings, pager
        self.folders: set[Path] = set()  # that its weights were read from
        self.modules = weakref.WeakValueDictionary(model.named_modules())  # by their paths at load
        self.copies = 0
        self._remembered = Remembered(model, group.size)
        self.follow(plan)

    def follow(self, plan: Plan) -> None:
        """At first, and when tensors have changed their shapes."""
        self.plan, self.heads = plan, Heads(plan, self.group)
        self.fast_path = FastPath(self.module(), plan, self.group, self.settings.fast)

    def module(self, path: str = "") -> Any:
        if (module := self.modules.get(path)) is None:
            raise UnsupportedError("A rank calls a model, or a part of one, that this rank has deleted.")
        return module

    def together(self) -> contextlib.AbstractContextManager[None]:
        """Goes around a whole call, so that the replicas which hold shares of these weights hear of its failure."""
        return self.pager.gatherer.group.call(self.timeout) if self.pager else contextlib.nullcontext()

    @contextlib.contextmanager
    def weights(self, need: int) -> Iterator[None]:
        """Collective over the replicas. Makes weights that rest elsewhere available; see `Pager.session`."""
        if self.pager is None or self.pager.is_open():
            yield
            return
        if need:
            need += max(self.group.channel.share(self.pager.shortfall()))
        with (
            self.pager.session(need) as everything,
            resident(self.pager) if everything else contextlib.nullcontext(),
        ):
            try:
                yield
            finally:
                self.fast_path.release()

    def need(self, rows: int, prompt: int, length: int) -> int:
        """The bytes that a `generate` call takes besides weights."""
        on_gpu = self.group.device.type == "cuda"
        return sum(working_bytes(self.module(), self.plan, Workload(rows, length), on_gpu, prompt)) + 1

    def run(self, request: Request, turn: Turn) -> Any:
        """Collective. Runs stock Transformers on one request, which every rank has by now."""
        module = self.module(request.path)
        dtype = getattr(torch, request.autocast) if request.autocast else None
        with (
            torch.autocast(self.group.device.type, dtype, enabled=dtype is not None),
            self._remembered.of(turn.members),
            called_as_whole(module),
        ):
            if request.defaults is None:
                # The caller has been through any wrapper on the instance, and Accelerate's can't be entered twice.
                call = partial(type(module).forward, module, *request.args, **self.heads.with_own_mask(request.kwargs))
            else:
                call = partial(module.generate_in_turn, turn, request.defaults, {**request.kwargs, **request.private})
            return self.heads.around(call, [*request.args, *request.kwargs.values()])
