"""Activations of a split model, and their gradients, made whole for code that is not ours."""

import weakref
from collections.abc import Iterator
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from hf_dsplugin.distributed.group import Group
from hf_dsplugin.generation.engine import Engine
from hf_dsplugin.sharding.collectives import joined, with_summed_gradient
from hf_dsplugin.sharding.dropout import diverge
from hf_dsplugin.sharding.layers import SlicedLinear, SummedLinear
from hf_dsplugin.sharding.shard import Shard, split_heads
from hf_dsplugin.sharding.sketch import Sketch, rounding, sketch
from hf_dsplugin.sharding.units import parent_of

Cut = tuple[Shard, int] | None  # how a value is split, and along which dimension

_head_dims: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()  # from a call that left no doubt


class Activations:
    """What goes into one module, and what comes out. The model's code doesn't say which of it is a slice, but a slice
    is as wide as some weight's or some attention's, and is not the same on every rank."""

    def __init__(self, engine: Engine, module: Any) -> None:
        self._engine, self._group, self._module = engine, engine.group, module
        self._layer = module.get_base_layer() if hasattr(type(module), "get_base_layer") else module  # under LoRA

    def join(self, values: Any, is_output: bool) -> tuple[Any, list[Cut]]:
        """Collective. The values made whole, and how to cut them again."""
        leaves, structure = tree_flatten(values)
        cuts = self._find_cuts(leaves, is_output)
        wholes = [joined(self._group, leaf, *cut) if cut else leaf for leaf, cut in zip(leaves, cuts, strict=True)]
        return tree_unflatten(wholes, structure), cuts

    def cut(self, values: Any, cuts: list[Cut]) -> Any:
        if not any(cuts):
            return values
        leaves, structure = tree_flatten(values)
        for index, (leaf, cut) in enumerate(zip(leaves, cuts, strict=False)):
            if cut and isinstance(leaf, Tensor):
                leaves[index] = cut[0].cut(leaf, cut[1]).contiguous()
        diverge(self._group.rank)
        return tree_unflatten(leaves, structure)

    def cuts_of_whole(self, input_cuts: list[Cut]) -> list[Cut]:
        """For the output of a layer that was run on whole inputs."""
        if isinstance(self._layer, SlicedLinear):
            return [(self._layer.shard, -1)]
        return [] if isinstance(self._layer, SummedLinear) else input_cuts[:1]

    def _find_cuts(self, leaves: list[Any], is_output: bool) -> list[Cut]:
        if isinstance(self._layer, SlicedLinear | SummedLinear):
            is_slice = is_output == isinstance(self._layer, SlicedLinear) and self._layer.shard.is_split
            return [(self._layer.shard, -1) if is_slice and not index else None for index in range(len(leaves))]
        described = [
            [leaf.shape, leaf.stride(), sketch([leaf])] if self._could_be_slice(leaf) else None for leaf in leaves
        ]
        by_leaf = zip(leaves, zip(*self._group.channel.share(described), strict=True), strict=True)
        return [self._cut_of(leaf, found) if all(found) else None for leaf, found in by_leaf]

    def _could_be_slice(self, leaf: Any) -> bool:
        is_activation = isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.ndim > 1
        return is_activation and any(leaf.shape[d] == s.widths[s.rank] for s, d in self._candidates(leaf.ndim))

    def _cut_of(self, leaf: Tensor, found: tuple[Any, ...]) -> Cut:
        shapes, strides, sketches = zip(*found, strict=True)
        fitting = [(s, d) for s, d in self._candidates(leaf.ndim) if s.widths == tuple(shape[d] for shape in shapes)]
        first = Sketch(*sketches[0])
        if len(set(map(tuple, shapes))) == 1 and all(first.is_close(Sketch(*s), rounding([leaf])) for s in sketches):
            # Then it is whole, unless it is only zeros, or a lone token's attention. A mask has one head for all.
            is_trivial = not first.norm or (leaf.ndim == 4 and leaf.shape[3] == 1)
            fitting = [(s, dim) for s, dim in fitting if is_trivial and (dim == -1 or leaf.shape[dim] > 1)]
        if len({dim for _, dim in fitting}) > 1:
            fitting = [cut for cut in fitting if cut[1] == self._head_dim(shapes[0], strides[0])]
        elif fitting and not self._layer._modules:
            _head_dims[self._layer] = fitting[0][1]
        return next(iter(fitting), None)

    def _head_dim(self, shape: list[int], strides: list[int]) -> int:
        """Where there are as many tokens as heads. Only a norm of each head may come before they change places."""
        if self._layer._modules or not any(shape[-1] == each.width for each in self._engine.plan.attention):
            return 1
        next_to_each_other = [dim for dim in (1, 2) if strides[dim] == shape[-1]]  # as the projection left them
        return next_to_each_other[0] if len(next_to_each_other) == 1 else _head_dims.get(self._layer, 2)

    def _candidates(self, ndim: int) -> Iterator[tuple[Shard, int]]:
        features, heads = self._shards
        yield from ((shard, dim) for shard in heads for dim in (1, 2) if ndim == 4)
        yield from ((shard, -1) for shard in features if ndim < 4)

    @cached_property
    def _shards(self) -> tuple[list[Shard], list[Shard]]:
        """Of features and of heads, in the nearest unit."""
        engine, plan, group = self._engine, self._engine.plan, self._group
        path = _path_at_load(engine, self._module)
        heads, name = [], path.rpartition(".")[2]
        split = {key: tensor.shard for key, tensor in plan.tensors.items() if tensor.shard.is_split}
        while path and not any(key.startswith(f"{path}.") for key in split):
            path = parent_of(path)
        inside = f"{path}.".lstrip(".")
        shards = [Shard((s.shape[s.dim],), 0, s.sections, s.rank) for key, s in split.items() if key.startswith(inside)]
        for attention in (each for each in plan.attention if f"{each.path}.".startswith(inside)):
            spans = split_heads(attention.heads, attention.kv_heads, group.size)
            pairs = zip((attention.heads, attention.kv_heads), spans, strict=True)
            by_role = [Shard((count,), 0, (own,), group.rank) for count, own in pairs]
            heads += by_role[1:] if name.startswith(("k", "v")) else by_role[:1] if name.startswith("q") else by_role
        return sorted(dict.fromkeys(shards), key=lambda shard: len(shard.sections)), list(dict.fromkeys(heads))


def _path_at_load(engine: Engine, module: nn.Module) -> str:
    """The plan goes by it. A module that has been added since has only its path of now."""
    modules = chain(engine.modules.items(), engine.module().named_modules())
    return next((path for path, candidate in modules if candidate is module), "")


def whole_gradients(group: Group, leaves: list[Any], first_node: int) -> list[Any]:
    """The same values, such that what autograd has recorded since `first_node` sees whole gradients in backward.

    Elsewhere each rank carries a part of a gradient. So the parts are summed on the way into that stretch of the
    graph, and every edge that leaves it carries an equal part again.
    """
    followed = [isinstance(leaf, Tensor) and leaf.requires_grad and torch.is_grad_enabled() for leaf in leaves]
    ends = {index: leaf.view_as(leaf) for index, leaf in enumerate(leaves) if followed[index]}
    nodes: list[Any] = [end.grad_fn for end in ends.values()]
    seen = set(nodes)
    for node in nodes:
        following = [each for each, _ in node.next_functions]
        stays = [each and not hasattr(each, "variable") and each._sequence_nr() >= first_node for each in following]
        if not all(stays):
            node.register_hook(_dividing(stays, group.size))
        new = {each for each, inside in zip(following, stays, strict=True) if inside} - seen
        seen |= new
        nodes += new
    return [with_summed_gradient(group, ends[index]) if index in ends else leaf for index, leaf in enumerate(leaves)]


def _dividing(stays: list[Any], size: int) -> Any:
    def divide(gradients: tuple[Tensor | None, ...], _: Any) -> tuple[Tensor | None, ...]:
        return tuple(
            each if inside or each is None else each / size for each, inside in zip(gradients, stays, strict=True)
        )

    return divide
