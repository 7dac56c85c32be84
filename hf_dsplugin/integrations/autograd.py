"""PyTorch's backward and optimizer steps, from the first model that is sharded or replicated. Until then, stock's."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from hf_dsplugin.training import optimizers
from hf_dsplugin.training.averaging import average_after_backward
from hf_dsplugin.training.backward import Backward, run_backward
from hf_dsplugin.training.engines import sharded_engines


@cache
def watch_training() -> None:
    autograd: Any = torch.autograd
    autograd._engine_run_backward = partial(_run_backward, autograd._engine_run_backward)
    register_optimizer_step_pre_hook(optimizers.before_step)
    register_optimizer_step_post_hook(optimizers.after_step)


def _run_backward(stock: Callable[..., Any], *args: Any, accumulate_grad: bool, **kwargs: Any) -> Any:
    backward = Backward(stock, *args, *kwargs.values(), accumulate_grad)  # type: ignore[call-arg]
    found = run_backward(backward) if sharded_engines else backward.run()
    if accumulate_grad and torch._C._current_graph_task_id() == -1:  # not one inside another's node
        average_after_backward()
    return found
