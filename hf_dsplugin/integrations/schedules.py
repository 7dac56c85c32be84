"""A prepared scheduler counts the batches of the unprepared loader, so it advances once for each replica."""

import contextlib
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from accelerate.scheduler import AcceleratedScheduler
from torch.optim.lr_scheduler import LambdaLR

from hf_dsplugin.integrations.patching import override, replaced

_PACES_NAME = "scheduler_paces.json"


def paced(prepared: Any, replicas: int) -> Any:
    vars(prepared).setdefault("_ds_pace", replicas)
    return prepared


def _follows_data(prepared: Any) -> bool:
    return bool(prepared.step_with_optimizer and not prepared.split_batches)


@override(AcceleratedScheduler, lambda prepared: "_ds_pace" in vars(prepared))
class _Paced:
    def step(self: Any, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if not (_follows_data(self) and self.gradient_state.sync_gradients):
            stock(*args, **kwargs)
            return
        with replaced(self, split_batches=True):  # one step at a time, where stock would take one for each rank
            for _ in range(self._ds_pace):
                if self.scheduler._step_count <= getattr(self.scheduler, "total_steps", math.inf):
                    stock(*args, **kwargs)


def save_paces(schedulers: list[Any], folder: Path) -> None:
    (folder / _PACES_NAME).write_text(json.dumps([prepared._ds_pace for prepared in schedulers]))


def load_paces(schedulers: list[Any], folder: Path) -> None:
    """Keeps each schedule on its course when the number of replicas has changed."""
    paces = [len(list(folder.glob("random_states_*.pkl"))) or 1] * len(schedulers)  # stock's is its number of ranks
    with contextlib.suppress(FileNotFoundError):
        paces = json.loads((folder / _PACES_NAME).read_bytes())
    for prepared, before in zip(schedulers, paces, strict=False):
        if _follows_data(prepared) and not _rescale(prepared.scheduler, before, prepared._ds_pace):
            prepared._ds_pace = before


def _rescale(scheduler: Any, before: int, now: int) -> bool:
    """A checkpoint holds a schedule's length, but not a function, which the script may have fitted to its replicas."""
    if not isinstance(scheduler, LambdaLR):
        return False
    count = scheduler.last_epoch * now // before
    rates = [base * function(count) for base, function in zip(scheduler.base_lrs, scheduler.lr_lambdas, strict=True)]
    if is_fitted := all(map(math.isclose, rates, scheduler.get_last_lr())):
        scheduler.last_epoch = count
    return is_fitted
