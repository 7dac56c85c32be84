"""Makes a model that holds a plan's slices compute with them, and show them to all other code as the whole."""

from collections.abc import Callable, Collection, Iterator
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from hf_dsplugin.distributed.group import Group
from hf_dsplugin.sharding import layers
from hf_dsplugin.sharding.architectures import SUMMED, Role
from hf_dsplugin.sharding.attention import keep_own_heads
from hf_dsplugin.sharding.layers import on_slices
from hf_dsplugin.sharding.mixins import mix_in, mix_under
from hf_dsplugin.sharding.plan import Plan, part_name
from hf_dsplugin.sharding.shard import Shard
from hf_dsplugin.sharding.tensor.placement import Placement
from hf_dsplugin.sharding.tensor.sharded import ShardedTensor

_LINEAR = {Role.GATHERED: layers.GatheredLinear, **dict.fromkeys(SUMMED, layers.SummedLinear)}


def split_layers(model: nn.Module, plan: Plan, group: Group) -> None:
    for attention in plan.attention:
        keep_own_heads(model.get_submodule(attention.path), attention, plan.tp_size, plan.tp_rank)
    for path, module in model.named_modules():
        split_layer(module, path, plan, group)


def split_layer(module: Any, path: str, plan: Plan, group: Group) -> None:
    role, weight = plan.roles.get(path), plan.tensors.get(f"{path}.weight")
    is_linear, is_table = role and weight and isinstance(module, nn.Linear | Conv1D), role is Role.EMBEDDING
    shards = _split_tensors(module, path, plan)
    if is_linear and weight and role not in SUMMED and weight.shard.is_split:  # a user may add a bias
        shards["bias"] = Shard((weight.shard.shape[weight.shard.dim],), 0, weight.shard.sections, weight.shard.rank)
    is_new = "ds_shards" not in vars(module)  # otherwise it has been resized
    if shards or is_linear or is_table:
        module.ds_shards, module.ds_group = shards, group
    if is_new:
        _mix(module, path, plan, bool(is_linear))
    if isinstance(module, layers.SplitLayer):
        vars(module).update(group=group, shard=weight and plan.spanning_norms.get(path, weight.shard))


def _mix(module: Any, path: str, plan: Plan, is_linear: bool) -> None:
    role, weight, shards = plan.roles.get(path), plan.tensors.get(f"{path}.weight"), vars(module).get("ds_shards")
    if shards and weight and weight.format:
        mix_in(module, on_slices(module.__class__, "affine"))
    elif shards and not (is_linear or role is Role.EMBEDDING):
        mix_in(module, on_slices(module.__class__, "forward"))

    if path in plan.spanning_norms:
        mix_in(module, layers.SpanningNorm)
    elif role is Role.EXPERTS:
        mix_in(module, layers.SummedExperts)
    elif isinstance(module, nn.Embedding) and role in (None, Role.EMBEDDING):
        mix_under(module, layers.SplitEmbedding if role else layers.CheckedTable)
    elif role and is_linear:
        mix_in(module, _LINEAR.get(role, layers.SlicedLinear))


def _split_tensors(module: nn.Module, path: str, plan: Plan) -> dict[str, Shard]:
    planned = (plan.tensors.get(f"{path}.{name}".lstrip(".")) for name in (*module._parameters, *module._buffers))
    parts = {attribute: part for tensor in planned if tensor for attribute, part in tensor.parts.items()}
    return {attribute: part.shard for attribute, part in parts.items() if part.shard.is_split}


def planned_parts(
    model: Any, plan: Plan, names: Collection[str] | None = None
) -> Iterator[tuple[str, Tensor, Shard, bool]]:
    """Of each part, or each of `names`: its name, its tensor, its shard, and whether it holds quantized codes."""
    for name, tensor in plan.tensors.items():
        for attribute, part in tensor.parts.items():
            key = part_name(name, attribute)
            if names is None or key in names:
                yield key, model.get_parameter_or_buffer(key), part.shard, bool(tensor.format) and attribute == "weight"


def replace_tensors(model: nn.Module, change: Callable[[Tensor], Tensor | None]) -> None:
    """Wherever they are tied. None leaves one as it is."""
    done: dict[int, tuple[Tensor, Tensor | None]] = {}
    for module in model.modules():
        for table in (module._parameters, module._buffers):
            for name, tensor in table.items():
                if tensor is not None and id(tensor) not in done:
                    done[id(tensor)] = tensor, change(tensor)
                if tensor is not None and (new := done[id(tensor)][1]) is not None:
                    table[name] = new  # type: ignore[assignment]


def shard_tensors(model: nn.Module, plan: Plan, group: Group, timeout: float) -> None:
    """Puts a `ShardedTensor` in the place of each slice. One that is whole, as stock initialises it, is cut first."""
    sharded: dict[int, ShardedTensor] = {}
    for name, tensor, shard, is_quantized in planned_parts(model, plan):
        if shard.is_split and not isinstance(tensor, ShardedTensor) and id(tensor) not in sharded:
            local = tensor if tensor.shape == shard.local_shape else shard.cut(tensor.detach()).clone().contiguous()
            sharded[id(tensor)] = new = ShardedTensor.from_local(name, Placement.of(shard, group, None, timeout), local)
            new.is_held, new.store.is_quantized = True, is_quantized
            if isinstance(tensor, nn.Parameter):
                new.as_weight(tensor.requires_grad)
    replace_tensors(model, lambda tensor: sharded.get(id(tensor)))
