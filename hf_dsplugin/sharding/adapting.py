"""Makes a model that holds a plan's slices compute with them."""

from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from hf_dsplugin.distributed.group import Group
from hf_dsplugin.sharding import layers
from hf_dsplugin.sharding.architectures import SUMMED, Role
from hf_dsplugin.sharding.attention import keep_own_heads
from hf_dsplugin.sharding.layers import mix_in, mix_under
from hf_dsplugin.sharding.plan import Plan

_LINEAR = {Role.GATHERED: layers.GatheredLinear, **dict.fromkeys(SUMMED, layers.SummedLinear)}


def split_layers(model: nn.Module, plan: Plan, group: Group) -> None:
    for name, tensor in plan.tensors.items():  # what the checkpoint lacked was initialised whole, as stock does it
        value = model.get_parameter_or_buffer(name)  # type: ignore[operator]
        if not tensor.format and value.shape == tensor.shard.shape != tensor.shard.local_shape:
            value.data = tensor.shard.cut(value.data).clone()
    for attention in plan.attention:
        keep_own_heads(model.get_submodule(attention.path), attention, plan.tp_size, plan.tp_rank)
    module: Any
    for path, module in model.named_modules():
        role, weight = plan.roles.get(path), plan.tensors.get(f"{path}.weight")
        if path in plan.spanning_norms:
            mix_in(module, layers.SpanningNorm)
        elif role is Role.EXPERTS:
            mix_in(module, layers.SummedExperts)
        elif isinstance(module, nn.Embedding) and role in (None, Role.EMBEDDING):
            mix_under(module, layers.SplitEmbedding if role else layers.CheckedTable)
        elif role and weight and isinstance(module, nn.Linear | Conv1D):
            if role in _LINEAR:
                mix_in(module, _LINEAR[role])
            elif group.device.type == "cpu":  # a layer split by outputs needs no collective
                mix_in(module, layers.SlicedLinear)
            if role is not Role.GATHERED:
                sizes = ("nx", "nf") if isinstance(module, Conv1D) else ("out_features", "in_features")
                vars(module).update(zip(sizes, weight.shard.local_shape, strict=True))
        if isinstance(module, layers.SplitLayer):
            vars(module).update(group=group, shard=weight and plan.spanning_norms.get(path, weight.shard))
