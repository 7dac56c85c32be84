"""`resize_token_embeddings` on a sharded model: stock resizes the whole tensors, and we shard them again."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from hf_dsplugin.errors import UnsupportedError
from hf_dsplugin.generation.engine import Engine
from hf_dsplugin.generation.randomness import drawing_from, state_for_request
from hf_dsplugin.integrations.entry_points import guard
from hf_dsplugin.sharding.adapting import replace_tensors, shard_tensors, split_layer
from hf_dsplugin.sharding.plan import Plan, TensorPlan
from hf_dsplugin.sharding.shard import Shard, split_features
from hf_dsplugin.sharding.tensor.placement import all_together
from hf_dsplugin.sharding.tensor.sharded import ShardedTensor, full_tensor
from hf_dsplugin.zero3.weights import repage


def resize(
    model: Any,
    stock: Callable[..., Any],
    new_num_tokens: int | None = None,
    pad_to_multiple_of: int | None = None,
    mean_resizing: bool = True,
) -> Any:
    """Collective, unless the size stays, which scripts often ask for."""
    engine: Engine = model.ds_engine
    table, head, root = model.get_input_embeddings(), model.get_output_embeddings(), engine.module()
    size = new_num_tokens or len(table.weight)
    size += -size % (pad_to_multiple_of or 1)
    layers = [layer for layer in (table, head) if layer is not None]
    if all(len(layer.weight) == size for layer in layers):
        return stock(new_num_tokens, pad_to_multiple_of, mean_resizing)
    if any(not layer.weight.is_floating_point() for layer in layers):
        raise UnsupportedError("A quantized head can't be resized: name it in llm_int8_skip_modules.")

    with _together(engine, {"the number of tokens": size, "mean_resizing": mean_resizing}):
        # Stock only reads the head's weight, but changes the sizes of these in place.
        names, resized = _names_now(engine), (table.weight, getattr(head, "bias", None))
        old = {id(tensor): tensor for tensor in resized if isinstance(tensor, ShardedTensor)}
        wholes = {key: nn.Parameter(full_tensor(own.detach()), own.requires_grad) for key, own in old.items()}
        replace_tensors(root, lambda tensor: wholes.get(id(tensor)))
        try:
            table = stock(new_num_tokens, pad_to_multiple_of, mean_resizing)
        finally:
            unchanged = {id(whole): old[key] for key, whole in wholes.items() if whole.shape == old[key].shape}
            replace_tensors(root, lambda tensor: unchanged.get(id(tensor)))
        _shard_again(engine, names)
    return table


@contextlib.contextmanager
def _together(engine: Engine, facts: dict[str, Any]) -> Iterator[None]:
    """The new rows are those that the first rank draws."""
    groups = [*([engine.pager.gatherer.group] if engine.pager else []), engine.group]
    state = state_for_request(engine.group.device, 0)
    with all_together(groups, engine.timeout, "resize_token_embeddings"):
        for group in groups:
            group.channel.agree(facts)
            state = group.channel.share(state)[0]
        with drawing_from(state, engine.group.device):
            yield


def _names_now(engine: Engine) -> dict[str, str]:
    """Of the plan's unquantized tensors, by their names at load, which an adapter has changed."""
    paths = {module: path for path, module in engine.module().named_modules()}
    names = {}
    for name, tensor in engine.plan.tensors.items():
        path, _, attribute = name.rpartition(".")
        if (now := paths.get(engine.modules.get(path))) is not None and not tensor.format:
            names[name] = f"{now}.{attribute}".lstrip(".")
    return names


def _shard_again(engine: Engine, names: dict[str, str]) -> None:
    root, group, tensors = engine.module(), engine.group, engine.plan.tensors
    found: dict[str, Tensor] = {name: root.get_parameter_or_buffer(now) for name, now in names.items()}
    changed = {
        name: _resized(tensors[name], tuple(tensor.shape), group.size)
        for name, tensor in found.items()
        if tensor.shape != tensors[name].shard.shape
    }
    plan: Plan = replace(engine.plan, tensors={**tensors, **changed})
    for path in dict.fromkeys(name.rpartition(".")[0] for name in changed):
        engine.modules[path] = module = root.get_submodule(path)
        if group.size > 1:
            split_layer(module, path, plan, group)
    if engine.pager:
        repage(root, plan, engine.pager, group)
    shard_tensors(root, replace(plan, tensors=changed), group, engine.timeout)
    guard(engine)
    engine.follow(plan)


def _resized(tensor: TensorPlan, shape: tuple[int, ...], tp_size: int) -> TensorPlan:
    old = tensor.shard
    sections = (split_features(shape[old.dim], tp_size),) if old.sections else ()
    return replace(tensor, shard=Shard(shape, old.dim, sections, old.rank))
