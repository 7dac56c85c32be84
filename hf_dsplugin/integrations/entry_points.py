"""Every way into a split or paged model's collectives: each becomes a request of the group."""

from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import Cache, PreTrainedModel

from hf_dsplugin.errors import UnsupportedError
from hf_dsplugin.generation.engine import Engine
from hf_dsplugin.generation.requests import Request, autocast_dtype
from hf_dsplugin.generation.service import service_of
from hf_dsplugin.sharding.layers import SplitLayer
from hf_dsplugin.sharding.mixins import mix_in
from hf_dsplugin.sharding.scope import Scope, current_scope
from hf_dsplugin.training.backward import differentiably


def is_shared_call(engine: Engine) -> bool:
    """Whether the group is already running this code together."""
    scope = current_scope(engine.group)
    if scope is Scope.PRIVATE:
        raise UnsupportedError(
            "A logits processor, stopping criterion or streamer can't call a model that is split over the same ranks."
        )
    return scope is Scope.SHARED


def guard(engine: Engine) -> None:
    """Also for the modules that the model has been given since."""
    for path, module in list(engine.modules.items()):
        needs_group = isinstance(module, PreTrainedModel | SplitLayer) or "ds_whole" in vars(module)
        if needs_group and "ds_path" not in vars(module):
            mix_in(module, _entry_point(type(module)))  # type: ignore[arg-type]
            module.ds_engine, module.ds_path = engine, path  # type: ignore[assignment]


@cache
def _entry_point(base: Any) -> type:
    @wraps(base.forward)  # `generate` reads its signature
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        engine = self.ds_engine
        if engine.group.size == 1:
            run = partial(base.forward, self)
            if not engine.pager.is_open():
                run = partial(differentiably, engine, self, run)
            with engine.weights(0):
                return _run_even_if_empty(run, args, kwargs)
        if is_shared_call(engine):
            return base.forward(self, *args, **kwargs)
        run = partial(differentiably, engine, self, partial(_submit, self))
        return _run_even_if_empty(run, args, kwargs) if isinstance(self, PreTrainedModel) else run(*args, **kwargs)

    return type("EntryPoint", (), {"forward": torch.compiler.disable(forward)})  # it can't trace an agreement


def _submit(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    engine, device = module.ds_engine, module.ds_engine.group.device
    as_tuple = False
    if isinstance(module, PreTrainedModel):  # caches and attention weights are found by name
        asked = kwargs.get("return_dict")
        as_tuple, kwargs = not (module.config.return_dict if asked is None else asked), {**kwargs, "return_dict": True}

    def make_request() -> Request:
        placed_args, placed_kwargs = tree_map_only(Tensor, lambda tensor: tensor.to(device), (args, kwargs))
        return Request(engine.number, module.ds_path, placed_kwargs, placed_args, autocast=autocast_dtype(device))

    output = service_of(engine.group).submit(engine, make_request)
    return output.to_tuple() if as_tuple else output


def _run_even_if_empty(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Stock layers can't reshape an empty batch, so it runs as one row, which is then cut off."""
    first = next((value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), None)
    if first is None or first.shape[:1] != (0,):
        return forward(*args, **kwargs)
    args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.new_ones(1, *tensor.shape[1:]), (args, kwargs))
    output = forward(*args, **kwargs)
    tree_map_only(Cache, lambda cache: cache.batch_select_indices(torch.zeros(0, dtype=torch.long)), output)
    return tree_map_only(Tensor, lambda tensor: tensor[:0] if tensor.ndim else tensor * torch.nan, output)
