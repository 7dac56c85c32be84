"""Data parallelism for the parameters that every replica holds whole. ZeRO-3 reduces the others during backward."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from hf_dsplugin.distributed.buckets import average_each, copy_from_first
from hf_dsplugin.distributed.following import together
from hf_dsplugin.distributed.group import Group
from hf_dsplugin.errors import UnsupportedError
from hf_dsplugin.generation.randomness import seed_alike
from hf_dsplugin.sharding.tensor.sharded import ShardedTensor, local_shard
from hf_dsplugin.training.engines import engines_in
from hf_dsplugin.training.replicas import Replicas

_averagers: weakref.WeakKeyDictionary[nn.Module, "Averager"] = weakref.WeakKeyDictionary()


class Averager:
    """Averages the gradients as each backward ends, as DDP does. Twice changes nothing, so `no_sync` only delays it."""

    def __init__(self, model: nn.Module, replicas: Replicas) -> None:
        self._model: Any = weakref.proxy(model)
        self._replicas = replicas
        self._watched = WeakIdKeyDictionary()
        self.is_due = False  # some gradients are still this replica's own
        self.is_paused = False  # by `no_sync`
        self.is_touched = False  # by the running backward

    def start_alike(self) -> None:
        """Collective. What the user has made or changed since the load may come from each rank's own seed."""
        model = self._model
        roots = [engine.module() for engine in engines_in(model)]
        loaded = {id(buffer) for root in roots for buffer in root.buffers()}
        loaded |= {
            id(p) for engine in engines_in(model) for m in engine.modules.values() for p in m._parameters.values()
        }
        made = [t for t in (*self._ordinary(), *model.buffers()) if t.requires_grad or id(t) not in loaded]
        replicas = self._replicas
        with replicas.everyone("prepare"):
            whole = [tensor for tensor in made if not isinstance(tensor, ShardedTensor)]
            for group, tensors in ((replicas.peers, whole), (replicas.counterparts, made)):
                group.channel.agree({"the number of weights to train": sum(tensor.numel() for tensor in tensors)})
                copy_from_first(group, [local_shard(tensor).detach() for tensor in tensors])
            seed_alike(replicas.peers)  # for dropout in the user's own modules
        self._watch()

    def owns_any(self, ids: set[int]) -> bool:
        return any(id(parameter) in ids for parameter in self._model.parameters())

    def settle(self) -> None:
        """Collective."""
        if not self.is_due:
            return
        model, trainable = self._model, [parameter for parameter in self._ordinary() if parameter.requires_grad]
        # Around a split model, each of its ranks computes the same, but for what it draws at random.
        split = [engine.module() for engine in engines_in(model) if engine.group.size > 1]
        inside = {id(parameter) for root in split for parameter in root.parameters()}
        tracking = [module for module in model.modules() if getattr(module, "track_running_stats", False)]
        statistics = [buffer for module in tracking for buffer in module.buffers()]
        self._average(
            self._replicas.peers, [p for p in trainable if id(p) not in inside and p is local_shard(p)], statistics
        )
        self._average(self._replicas.counterparts, list(map(local_shard, trainable)), statistics)
        self._watch()
        self.is_due = False

    def _average(self, group: Group, parameters: list[Tensor], statistics: list[Tensor]) -> None:
        if group.size == 1 or not (parameters or statistics):
            return
        with together(group, self._replicas.timeout, "the averaging of gradients"):
            group.channel.agree({"the number of tensors to train": len(parameters)})
            # A replica's batch may have skipped an expert. What all of them skipped keeps None, as in one process.
            used = map(any, zip(*group.channel.share([p.grad is not None for p in parameters]), strict=True))
            gradients = []
            for parameter, is_used in zip(parameters, used, strict=True):
                if is_used:
                    parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                    gradients.append(parameter.grad)
            if any(gradient.is_sparse for gradient in gradients):
                raise UnsupportedError("Sparse gradients are not supported with ds_plugin: use sparse=False.")
            average_each(group, gradients)
            copy_from_first(group, statistics)

    def _ordinary(self) -> list[Tensor]:
        return [p for p in self._model.parameters() if not (isinstance(p, ShardedTensor) and p.store.pages)]

    def _watch(self) -> None:
        """So that a plain `loss.backward()` counts too."""
        own = weakref.ref(self)

        def mark(parameter: Tensor) -> None:
            if averager := own():
                averager.is_due = averager.is_touched = True

        for parameter in self._ordinary():
            if parameter.requires_grad and (local := local_shard(parameter)) not in self._watched:
                self._watched[local] = local.register_post_accumulate_grad_hook(mark)


def replicate(model: nn.Module, replicas: Replicas) -> None:
    """Collective. From now on, the replicas train this model together."""
    averager = _averagers.get(model) or Averager(model, replicas)
    averager.start_alike()
    _averagers[model] = averager


def averager_of(model: nn.Module) -> Averager | None:
    return _averagers.get(getattr(model, "_orig_mod", model))


def average_after_backward() -> None:
    """Collective, for each prepared model that it has reached."""
    for averager in _averagers.values():
        is_touched, averager.is_touched = averager.is_touched, False
        if is_touched and not averager.is_paused:
            averager.settle()


def settle_gradients(parameters: Iterable[Tensor]) -> None:
    """Collective, if any of the parameters has a gradient that is still this replica's own."""
    if due := [averager for averager in _averagers.values() if averager.is_due]:
        ids = set(map(id, parameters))
        for averager in due:
            if averager.owns_any(ids):
                averager.settle()
