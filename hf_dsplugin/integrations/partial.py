"""The methods that mean something else on a model that no rank holds whole."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_dsplugin.errors import UnsupportedError
from hf_dsplugin.generation.engine import Engine
from hf_dsplugin.integrations.resizing import resize
from hf_dsplugin.sharding.mixins import mix_in
from hf_dsplugin.sharding.tensor.sharded import ShardedTensor, local_shard

_in_forward = ContextVar("in_forward", default=False)


def mark_partial(model: nn.Module, engine: Engine) -> None:
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            mix_in(module, _Partial)
            if engine.pager:
                mix_in(module, _Paged)
            if engine.group.size > 1:
                mix_in(module, _Sliced)
                mix_in(module, _with_whole_attentions(type(module)))  # type: ignore[arg-type]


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
    def _apply(self: Any, change: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        probe = torch.empty(0, dtype=self.dtype, device=self.device)
        if change(probe) is not probe:
            raise UnsupportedError("A model under zero_stage=3 or offload can't be moved or cast. Pass dtype at load.")
        return self


class _Sliced:
    @property
    def tp_size(self: Any) -> int:
        return int(self.ds_engine.group.size)

    def _apply(self: Any, change: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        if (device := change(torch.empty(0, device=self.ds_engine.group.device)).device) != self.ds_engine.group.device:
            raise UnsupportedError(f"A split model can't be moved to {device}: its ranks are linked where they are.")
        return super()._apply(change, recurse)  # type: ignore[misc]


class _Partial:
    generate_batch = _refused("generate_batch")
    init_continuous_batching = _refused("init_continuous_batching")

    def get_memory_footprint(self: Any, return_buffers: bool = True) -> int:
        """The bytes that this rank holds between calls, on its device and on the host."""
        tensors, pager = (*self.parameters(), *(self.buffers() if return_buffers else ())), self.ds_engine.pager
        held = [local_shard(t) for t in tensors if not (isinstance(t, ShardedTensor) and t.store.pages)]
        shares = pager.shares if pager and pager.settings.offload != "disk" else ()
        return sum(tensor.nbytes for tensor in (*held, *shares))

    @wraps(PreTrainedModel.resize_token_embeddings)
    def resize_token_embeddings(self: Any, *args: Any, **kwargs: Any) -> Any:
        return resize(self, super().resize_token_embeddings, *args, **kwargs)  # type: ignore[misc]
