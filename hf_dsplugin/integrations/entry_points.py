"""Every way into a split model's collectives: each becomes a request of the group, or is refused by name."""

from functools import cache, wraps
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers import Cache, PreTrainedModel

from hf_dsplugin.errors import UnsupportedError
from hf_dsplugin.generation.engine import Engine
from hf_dsplugin.generation.requests import Request, autocast_dtype
from hf_dsplugin.generation.scope import Scope, current_scope
from hf_dsplugin.generation.service import service_of
from hf_dsplugin.sharding.layers import SplitLayer, SummedLinear, mix_in


def is_shared_call(engine: Engine) -> bool:
    """Whether the group is already running this code together."""
    scope = current_scope(engine.group)
    if scope is Scope.PRIVATE:
        raise UnsupportedError(
            "A logits processor, stopping criterion or streamer can't call a model that is split over the same ranks."
        )
    return scope is Scope.SHARED


def guard(model: nn.Module, engine: Engine) -> None:
    for path, module in model.named_modules():
        if isinstance(module, PreTrainedModel | SplitLayer):
            mix_in(module, _entry_point(type(module)))
            module.ds_engine, module.ds_path = engine, path  # type: ignore[assignment]
        if isinstance(module, PreTrainedModel):
            mix_in(module, _Split)


@cache
def _entry_point(base: Any) -> type:
    @wraps(base.forward)  # `generate` reads its signature
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_shared_call(self.ds_engine):
            return base.forward(self, *args, **kwargs)
        if isinstance(self, SummedLinear):
            raise UnsupportedError(f"{self.ds_path} holds a slice, so it can't be called outside the model's forward.")
        return _submit(self, args, kwargs)

    return type("EntryPoint", (), {"forward": forward})


def _submit(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    engine, device = module.ds_engine, module.ds_engine.group.device
    as_tuple = False
    if isinstance(module, PreTrainedModel):  # caches and attention weights are found by name
        asked = kwargs.get("return_dict")
        as_tuple, kwargs = not (module.config.return_dict if asked is None else asked), {**kwargs, "return_dict": True}
    first = next((value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), None)
    is_empty = isinstance(module, PreTrainedModel) and first is not None and len(first) == 0

    def place(tensor: Tensor) -> Tensor:
        # Stock layers can't reshape an empty batch, so it runs as one row, which is then cut off.
        return tensor.new_ones(1, *tensor.shape[1:], device=device) if is_empty else tensor.to(device)

    def make_request() -> Request:
        placed_args, placed_kwargs = tree_map_only(Tensor, place, (args, kwargs))
        return Request(engine.number, module.ds_path, placed_kwargs, placed_args, autocast=autocast_dtype(device))

    output = service_of(engine.group).submit(engine.timeout, make_request)
    if is_empty:
        for value in output.values():
            if isinstance(value, Cache):
                value.batch_select_indices(torch.zeros(0, dtype=torch.long))
        output = tree_map_only(Tensor, lambda tensor: tensor[:0] if tensor.ndim else tensor * torch.nan, output)
    return output.to_tuple() if as_tuple else output


def _refused(method: str) -> Any:
    def refuse(self: Any, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError(
            f"{method} is not supported on a model split with tp_size > 1: a rank holds only slices."
        )

    return refuse


class _Split:
    save_pretrained = _refused("save_pretrained")
    push_to_hub = _refused("push_to_hub")
    resize_token_embeddings = _refused("resize_token_embeddings")
    load_adapter = _refused("load_adapter")
    add_adapter = _refused("add_adapter")
    generate_batch = _refused("generate_batch")
    init_continuous_batching = _refused("init_continuous_batching")
