"""One `from_pretrained(..., ds_plugin=...)`, as a call that every rank of the job makes together."""

import contextlib
import copy
import itertools
import logging
import os
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import BitsAndBytesConfig, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.utils import logging as hf_logging

from hf_dsplugin.checkpoint.copies import check_same_copies
from hf_dsplugin.checkpoint.loading import Loader, install
from hf_dsplugin.checkpoint.sources import Sources
from hf_dsplugin.checkpoint.stored import list_tensors
from hf_dsplugin.checkpoint.streaming import Streamer
from hf_dsplugin.distributed import timeline
from hf_dsplugin.distributed.group import Group
from hf_dsplugin.distributed.mesh import Mesh
from hf_dsplugin.distributed.waiting import Patience
from hf_dsplugin.errors import CheckpointError, UnsupportedError
from hf_dsplugin.generation.engine import Engine
from hf_dsplugin.generation.randomness import drawing_from, state_for_request
from hf_dsplugin.integrations import entry_points
from hf_dsplugin.integrations.arguments import check_arguments
from hf_dsplugin.integrations.copying import Copyable, attach
from hf_dsplugin.integrations.generate import Generation
from hf_dsplugin.integrations.partial import mark_partial
from hf_dsplugin.integrations.patching import no_progress_bars
from hf_dsplugin.integrations.quantized import mark_quantized
from hf_dsplugin.integrations.saving import Saving
from hf_dsplugin.integrations.weights import (
    apply_dtype_plan,
    loading_report,
    mark_loaded,
    may_be_new,
    under_model_names,
)
from hf_dsplugin.plugin import DSPlugin
from hf_dsplugin.quantization.config import (
    check_quantizable,
    quantize_layers,
    replace_conv1d,
    resolve_config,
    smaller_formats,
    weight_formats,
    without_modules,
)
from hf_dsplugin.settings import parse_size
from hf_dsplugin.sharding.adapting import shard_tensors, split_layers
from hf_dsplugin.sharding.layout import check_fit, choose_layout
from hf_dsplugin.sharding.memory import Planner, Resting, available_bytes
from hf_dsplugin.sharding.mixins import mix_in
from hf_dsplugin.sharding.plan import Plan, make_plan
from hf_dsplugin.sharding.survey import Survey
from hf_dsplugin.sharding.workspace import Workload
from hf_dsplugin.zero3.loading import load_paged
from hf_dsplugin.zero3.pager import Pager
from hf_dsplugin.zero3.weights import page_tensors

logger = logging.getLogger("hf_dsplugin")

_LOCAL_CONFIG_KEYS = ("_name_or_path", "transformers_version", "_commit_hash")
_load_numbers = itertools.count(1)


def empty_model(model_class: Any, config: PreTrainedConfig, dtype: Any) -> Any:
    """On the meta device. With no dtype in the call or the config, 16 bits: the least that it may turn out to be."""
    dtype = config.dtype if dtype in (None, "auto") else dtype
    dtype = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    with torch.device("meta"):
        return model_class._from_config(
            copy.deepcopy(config), dtype=dtype if isinstance(dtype, torch.dtype) else torch.float16
        )


@contextlib.contextmanager
def loading_together(plugin: DSPlugin, source: object = "the model") -> Iterator[None]:
    world = plugin.world()
    if world.main_runs_alone:
        raise UnsupportedError("Load the model on every rank before run_on_main, or pass ds_plugin=False.")
    with world.channel.call(plugin.settings.timeout):
        try:
            yield
        except OSError as error:  # Transformers, on a gated or misspelt repository or a missing file
            raise CheckpointError(f"Can't load {source}: {error}") from error


class Load:
    def __init__(self, plugin: DSPlugin, model_class: Any) -> None:
        self._plugin, self._settings, self._class = plugin, plugin.settings, model_class
        self._quantization: BitsAndBytesConfig | None = None
        self._placed: tuple[Plan, Group] | None = None
        self._resting = Resting(self._settings.zero_stage == 3, self._settings.offload)
        self._pager: Pager | None = None
        self.is_finished = False
        self._cleanup = contextlib.ExitStack()

    def run(self, stock: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._world = world = self._plugin.world()
        self._source = str(args[0] if args else kwargs.get("pretrained_model_name_or_path"))
        self._dtype = kwargs.get("dtype") or kwargs.get("torch_dtype")
        with timeline.phase("load"), loading_together(self._plugin, self._source), self._cleanup:
            check_arguments(kwargs, self._settings, world.device)
            self._folder = kwargs.pop("offload_folder", None)
            settings = {name: value for name, value in vars(self._settings).items() if name != "max_memory"}
            world.channel.agree(
                {"the call": "from_pretrained", "the class": self._class.__name__, "the device": world.device.type}
                | settings
                | {"tp_size": self._plugin.tp_size}
            )
            world.channel.patience = Patience.WORK
            budget = available_bytes(world.device, world.ranks_on_device)
            self._budgets = world.channel.share(min(budget, parse_size(self._settings.max_memory or budget)))
            self._number = world.channel.share(next(_load_numbers))[0]  # what the ranks call the model
            if world.rank:
                self._cleanup.enter_context(no_progress_bars())
            result = stock(self._class, *args, **{**kwargs, "device_map": {"": world.device}})
            if not self.is_finished:
                self._finish(result[0] if isinstance(result, tuple) else result)
        return result

    def on_config(
        self, stock: Callable[..., Any], config: Any, argument: Any, device_map: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """In the place of `get_hf_quantizer`: the config is final, and no weights have been downloaded yet."""
        self._quantization = resolve_config(config, argument, self._settings.quantization)
        if not os.path.isdir(self._source):
            self._choose_layout(empty_model(self._class, config, self._dtype))
        return None, config, device_map

    def on_files(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """In the place of `_get_resolved_checkpoint_files`: vets the files before anything else opens them."""
        try:
            files, index = stock(*args, **kwargs)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise CheckpointError(f"Can't use the index of the weights in {self._source}: {error!r}") from None
        for name in set((index or {}).get("weight_map", {}).values()):
            if os.path.isabs(name) or ".." in Path(name).parts:
                raise CheckpointError(f"The index of the weights in {self._source} names {name}, outside its folder.")
        self._stored = list_tensors(files)
        return files, index

    def on_weights(
        self,
        stock: Callable[..., Any],
        model: Any,
        state_dict: Any,
        checkpoint_files: Any,
        load_config: Any,
        **kwargs: Any,
    ) -> Any:
        """In the place of `_load_pretrained_model`: the model is built, empty, and its files are on this machine."""
        world, stored = self._world, self._stored
        world.channel.agree({"dtype": load_config.dtype, "quantization": _describe(self._quantization)})
        if world.size > 1:
            config = {f"config.{k}": v for k, v in model.config.to_dict().items() if k not in _LOCAL_CONFIG_KEYS}
            attention = model.config._attn_implementation
            world.channel.agree({"attn_implementation": attention} | config)
            check_same_copies(world.channel, sorted({tensor.path for tensor in stored.values()}))
        apply_dtype_plan(model, load_config.dtype_plan)
        unquantized = make_plan(model, {}, found=Survey())  # for names and shapes, whatever the split
        stored = under_model_names(stored, model, unquantized, load_config.weight_mapping)
        missing = weight_formats(model, self._quantization).keys() - stored.keys()
        if new := [name.removesuffix(".weight") for name in missing if may_be_new(model, unquantized.tensors[name])]:
            self._quantization = without_modules(model, self._quantization, new)  # a new head is there to be trained
        transposed = replace_conv1d(model, self._quantization)
        planner, mesh = self._choose_layout(model)
        if world.rank == 0 and world.size > 1 and self._settings.tp_size == "auto" and planner.survey.max_tp_size == 1:
            how = "its weights are partitioned by ZeRO-3" if planner.resting.partitioned else "each rank has all of it"
            logger.warning(f"{type(model).__name__} can't be split by tensor parallelism, so {how}.")
        self._resting = planner.resting
        plan = planner.plan(mesh.tp_size, mesh.tp_rank(world.rank))
        self._placed = plan, world.tp_group(mesh)
        world.channel.agree({"how it is split (register_family)": zlib.crc32(str(planner.survey.roles).encode())})
        # Whatever stock goes on to initialise at random is the same on every rank.
        randomness = world.channel.share(state_for_request(world.device, 0) if world.rank == 0 else None)[0]
        self._cleanup.enter_context(drawing_from(randomness, world.device))

        check_quantizable(plan)
        sources = Sources(plan, stored, transposed)
        report = loading_report(model, plan, sources, load_config)
        self._read(model, sources, mesh)
        mark_loaded(model, sources.found)
        model.load_adapter = partial(self._on_adapter, model)
        return report, None

    def _on_adapter(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        """The folder was an adapter's, and its base is loaded. The adapter goes onto the finished model."""
        self._finish(model)
        return model.load_adapter(*args, **kwargs)

    def _read(self, model: Any, sources: Sources, mesh: Mesh) -> None:
        """The one ordered recipe: read slices, as tensors or as shares of blocks; then adapt the layers to them."""
        assert self._placed
        (plan, group), world, timeout = self._placed, self._world, self._settings.timeout
        streamer = Streamer(world.device, world.ranks_on_host, quantizes=self._quantization is not None)
        loader, replicas = Loader(plan, sources.found, group, streamer), self._resting.replicas(mesh.dp_size)
        total = loader.bytes_to_read() // replicas

        def on_progress(nbytes: int) -> None:
            world.channel.check()  # another rank's failure ends this load too
            bar.update(nbytes)

        with (
            group.call(timeout, Patience.WORK),
            hf_logging.tqdm(total=total, desc="Loading weights", unit="B", unit_scale=True) as bar,
            streamer.reporting(on_progress),
        ):
            if self._resting.applies(mesh.dp_size):
                holders, budget = world.dp_group(mesh, replicas > 1), self._budgets[world.rank]
                self._pager = load_paged(
                    model, self._number, sources.found, loader, world, holders, self._settings, budget, self._folder
                )
            else:
                for name, parts in loader.load(sources.found).items():
                    install(model, name, parts)
        quantize_layers(model, plan)

    def _choose_layout(self, model: Any) -> tuple[Planner, Mesh]:
        world, formats = self._world, weight_formats(model, self._quantization)
        planner = Planner(model, formats, world.nodes, self._budgets, world.device.type == "cuda", self._resting)
        planner, tp_size = choose_layout(planner, self._plugin.tp_size, Workload.default_for(model))
        check_fit(planner, tp_size, partial(smaller_formats, model, self._quantization))
        return planner, Mesh.arrange(world.nodes, tp_size)

    def _finish(self, model: Any) -> None:
        if self._placed is None:
            raise UnsupportedError("This checkpoint's format can't be loaded with ds_plugin: use safetensors.")
        (plan, group), self.is_finished = self._placed, True
        del model.load_adapter
        if group.size > 1:
            split_layers(model, plan, group)
        if self._quantization:
            mark_quantized(model, self._quantization)
        if self._pager:
            page_tensors(model, plan, self._pager, group, self._pager.places)
        if group.size > 1:
            shard_tensors(model, plan, group, self._settings.timeout)
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if tensor.is_meta:
                raise CheckpointError(
                    f"Neither the checkpoint of {self._source} nor the model's code gives {name} a value."
                )
        if isinstance(model, GenerationMixin):
            mix_in(model, Generation)
        engine = Engine(self._number, model, plan, group, self._settings, self._pager)
        engine.folders = {path.parent.resolve() for path in {tensor.path for tensor in self._stored.values()}}
        attach(model, engine)
        if group.size > 1 or self._pager:
            mark_partial(model, engine)
            entry_points.guard(engine)
        mix_in(model, Copyable)
        for part in model.modules():
            if isinstance(part, PreTrainedModel) and hasattr(part, "ds_engine"):
                mix_in(part, Saving)
        self._plugin.settle_tp_size(group.size)
        self._world.latest_tp_size = group.size


def _describe(config: BitsAndBytesConfig | None) -> Any:
    return config and {key: value for key, value in config.to_diff_dict().items() if not key.startswith("_")}
