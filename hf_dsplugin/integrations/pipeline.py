"""Gives `pipeline` its `ds_plugin` argument, and a pipeline of one of our models `split=True`."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sized
from contextvars import ContextVar
from typing import Any

import torch
from torch.utils.data import Dataset, IterableDataset, Subset
from transformers import pipelines
from transformers.pipelines.base import Pipeline, is_valid_message
from transformers.pipelines.pt_utils import KeyDataset

from hf_dsplugin.distributed import parcels, progress
from hf_dsplugin.distributed.mesh import Mesh
from hf_dsplugin.distributed.world import join
from hf_dsplugin.errors import RequestError, SettingError
from hf_dsplugin.generation.draining import draining
from hf_dsplugin.generation.engine import Engine
from hf_dsplugin.generation.fingerprint import fingerprint
from hf_dsplugin.integrations import lists  # noqa: F401  (it installs itself)
from hf_dsplugin.integrations.from_pretrained import plugin_for
from hf_dsplugin.integrations.load import loading_together
from hf_dsplugin.integrations.matching import check_loaded_with
from hf_dsplugin.integrations.patching import Stock, override, replace_in_place

# `model_kwargs` would also hand the plugin to the config and the tokenizer, which would try to save it.
_argument: ContextVar[Any] = ContextVar("ds_plugin", default=None)


def _pipeline(stock: Stock, *args: Any, ds_plugin: Any = None, **kwargs: Any) -> Any:
    if "ds_plugin" in (model_kwargs := kwargs.get("model_kwargs") or {}):
        kwargs["model_kwargs"] = model_kwargs = dict(model_kwargs)
        if (inner := model_kwargs.pop("ds_plugin")) is not ds_plugin and ds_plugin is not None:
            raise SettingError("Pass ds_plugin to pipeline, or in its model_kwargs, but not both.")
        ds_plugin = inner
    plugin, model = plugin_for(ds_plugin), args[1] if len(args) > 1 else kwargs.get("model")
    if isinstance(model, torch.nn.Module):
        if ds_plugin:
            check_loaded_with(ds_plugin, model)
        return stock(*args, **kwargs)

    token = _argument.set(plugin or ds_plugin)
    try:
        with loading_together(plugin) if plugin else contextlib.nullcontext():
            if plugin:
                _check_device(kwargs.get("device"), device := plugin.world().device)
                kwargs["device"] = None if kwargs.get("device_map") else device
            return stock(*args, **kwargs)
    finally:
        _argument.reset(token)


def _check_device(asked: Any, device: torch.device) -> None:
    number = -1 if device.type == "cpu" else device.index
    if asked is not None and str(asked) not in (device.type, str(device), str(number)):
        raise SettingError(
            f"device={asked!r} can't be combined with ds_plugin, which puts this rank on {device}. "
            "Choose devices with CUDA_VISIBLE_DEVICES; an empty one means the CPU."
        )


def _load_model(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    argument = _argument.get()
    return stock(*args, **kwargs) if argument is None else stock(*args, **kwargs, ds_plugin=argument)


@override(Pipeline, lambda pipe: hasattr(pipe.model, "ds_engine"))
class _OnRanks:
    def __call__(self: Any, stock: Stock, inputs: Any, *args: Any, split: Any = False, **kwargs: Any) -> Any:
        engine = self.model.ds_engine
        if type(split) is not bool:
            raise RequestError(f"split must be True or False, not {split!r}.")
        if split:
            batch_size = kwargs.get("batch_size") or self._batch_size or 1
            return _split(engine, lambda part: stock(part, *args, **kwargs), inputs, batch_size)
        if _is_lazy(inputs):
            results = stock(inputs, *args, **kwargs)
            if isinstance(results, Dataset):
                return _LazyResults(engine, results)
            with _serving_the_others(engine):  # the generator held one chat, or nothing
                return results
        with _serving_the_others(engine):
            return [] if isinstance(inputs, list) and not inputs else stock(inputs, *args, **kwargs)

    def forward(self: Any, stock: Stock, *args: Any, **kwargs: Any) -> Any:
        progress.advance()  # replicas that have finished their part of a split may be waiting
        return stock(*args, **kwargs)


def _is_lazy(inputs: Any) -> bool:
    return isinstance(inputs, Dataset | Iterator)


def _serving_the_others(engine: Engine) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if join(engine.timeout).main_runs_alone else draining(engine)


class _LazyResults(IterableDataset[Any]):
    """Stock's iterator, which also serves the other ranks' inputs once its own have run out."""

    def __init__(self, engine: Engine, results: Any) -> None:
        self._engine, self._results = engine, results
        self._running: Iterator[Any] | None = None

    def __len__(self) -> int:
        return len(self._results)

    def __iter__(self) -> Iterator[Any]:
        with _serving_the_others(self._engine):
            yield from self._results

    def __next__(self) -> Any:
        self._running = self._running or iter(self)
        return next(self._running)


def _split(engine: Engine, run: Callable[[Any], Any], inputs: Any, batch_size: int) -> Any:
    """Deals out whole batches, so that each result is padded as it would be in one process."""
    world = join(engine.timeout)
    alone = world.size == 1 or world.main_runs_alone
    with contextlib.nullcontext() if alone else world.channel.call(engine.timeout):
        is_many = _holds_many(inputs)
        items = inputs if is_many else [inputs]
        if alone:
            return _run_part(run, items, range(len(items))) if is_many else run(inputs)

        mesh = Mesh.arrange(world.nodes, engine.group.size)
        facts = {"the number of inputs": len(items), "the inputs' digest": _digest(items), "batch_size": batch_size}
        world.channel.agree({"the call": "a pipeline with split=True", **facts})
        owners = [index // batch_size % mesh.dp_size for index in range(len(items))]
        own = [index for index, owner in enumerate(owners) if owner == mesh.dp_rank(world.rank)]
        with draining(engine):
            results = _run_part(run, items, own) if is_many else [run(inputs) for _ in own]
        parcel = parcels.pack(results, "A pipeline's results") if engine.group.rank == 0 else b""
        received = world.channel.exchange(parcel)
    parts = [
        iter(results if group[0] == world.rank else parcels.unpack(received[group[0]], world.device))
        for group in mesh.tp_groups
    ]
    merged = [next(parts[owner]) for owner in owners]
    return merged if is_many else merged[0]


def _holds_many(inputs: Any) -> bool:
    if isinstance(inputs, Iterator | IterableDataset):
        raise RequestError("split=True needs a list, or a dataset with a length and an index. Pass list(inputs).")
    if isinstance(inputs, str | bytes | Mapping) or hasattr(inputs, "dtype"):  # a text, a file, a sound or an image
        return False
    is_sequence = isinstance(inputs, Sized) and hasattr(inputs, "__getitem__")
    return is_sequence and not (len(inputs) and is_valid_message(inputs[0]))


def _digest(items: Any) -> str:
    """Reading all of a dataset would cost each rank what splitting saves."""
    sample = list(items) if isinstance(items, list | tuple) else [items[i] for i in (0, len(items) - 1) if len(items)]
    return fingerprint(sample, unknown="")


def _run_part(run: Callable[[Any], Any], items: Any, indices: Any) -> list[Any]:
    if not indices:
        return []
    if isinstance(items, KeyDataset):  # stock looks for chats in this type, and in lists
        return list(run(KeyDataset(Subset(items.dataset, indices), items.key)))
    return list(run(Subset(items, indices) if isinstance(items, Dataset) else [items[index] for index in indices]))


replace_in_place(pipelines.pipeline, _pipeline)
replace_in_place(pipelines.base.load_model, _load_model)
