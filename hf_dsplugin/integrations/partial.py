"""The methods that mean something else on a model that no rank holds whole."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, partial, wraps
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_dsplugin.errors import UnsupportedError
from hf_dsplugin.generation.engine import Engine
from hf_dsplugin.sharding.layers import mix_in
from hf_dsplugin.sharding.shard import Shard
from hf_dsplugin.zero3.weights import held_bytes

_in_forward = ContextVar("in_forward", default=False)


def mark_partial(model: nn.Module, engine: Engine) -> None:
    if engine.pager:
        mix_in(model, _Paged)
    for name, tensor in engine.plan.tensors.items():
        if tensor.shard.is_split:
            module = model.get_submodule(name.rpartition(".")[0])
            shards = {attribute: part.shard for attribute, part in tensor.parts.items()}
            module.register_state_dict_pre_hook(partial(_refuse_slice, name.rpartition(".")[2]))
            module.register_load_state_dict_pre_hook(partial(_cut_whole_tensors, shards))
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            mix_in(module, _Partial)
            if engine.group.size > 1:
                mix_in(module, _Sliced)
                mix_in(module, _with_whole_attentions(type(module)))  # type: ignore[arg-type]


def _refuse_slice(name: str, module: nn.Module, prefix: str, keep_vars: bool) -> NoReturn:
    raise UnsupportedError(
        f"state_dict would pass this rank's slice of {prefix}{name} off as the whole. "
        "Call save_pretrained, or accelerator.get_state_dict, on every rank."
    )


def _cut_whole_tensors(shards: dict[str, Shard], module: nn.Module, state: Any, prefix: str, *_: Any) -> None:
    for attribute, shard in shards.items():
        if (given := state.get(prefix + attribute)) is not None and given.shape == shard.shape:
            state[prefix + attribute] = shard.cut(given)


@cache
def _with_whole_attentions(base: Any) -> type:
    """After each forward, not at the end of a call: Whisper's `generate` reads them to time its tokens."""

    @wraps(base.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if _in_forward.get():
            return base.forward(self, *args, **kwargs)
        token = _in_forward.set(True)
        try:
            return self.ds_engine.heads.join_attentions(base.forward(self, *args, **kwargs))
        finally:
            _in_forward.reset(token)

    return type("WholeAttentions", (), {"forward": forward})


def _refused(method: str) -> Any:
    def refuse(self: Any, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError(
            f"{method} is not supported with tp_size > 1, zero_stage=3 or offload: no rank holds the model."
        )

    return refuse


class _Paged:
    def get_memory_footprint(self: Any, return_buffers: bool = True) -> int:
        """The bytes that this rank holds between calls, on its device and on the host."""
        return held_bytes(self, self.ds_engine.pager, return_buffers)

    def _apply(self: Any, change: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        probe = torch.empty(0, dtype=self.dtype, device=self.device)
        if change(probe) is not probe:
            raise UnsupportedError("A model under zero_stage=3 or offload can't be moved or cast. Pass dtype at load.")
        return self


class _Sliced:
    def _apply(self: Any, change: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        if (device := change(torch.empty(0, device=self.ds_engine.group.device)).device) != self.ds_engine.group.device:
            raise UnsupportedError(f"A split model can't be moved to {device}: its ranks are linked where they are.")
        return super()._apply(change, recurse)  # type: ignore[misc]


class _Partial:
    __reduce_ex__ = _refused("Copying or pickling")
    push_to_hub = _refused("push_to_hub")
    generate_batch = _refused("generate_batch")
    init_continuous_batching = _refused("init_continuous_batching")

    def resize_token_embeddings(self: Any, new_num_tokens: int | None = None, *args: Any, **kwargs: Any) -> Any:
        """Scripts often call it with the size that the model already has."""
        table = self.get_input_embeddings()
        multiple = (args[0] if args else kwargs.get("pad_to_multiple_of")) or 1
        if new_num_tokens not in (None, table.num_embeddings) or table.num_embeddings % multiple:
            raise UnsupportedError(
                "resize_token_embeddings can't change a split or paged model. Resize it in one process, and save it."
            )
        return table
