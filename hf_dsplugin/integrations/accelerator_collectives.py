"""Accelerator's collectives, over the replicas instead of the ranks."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from accelerate.accelerator import Accelerator
from accelerate.state import PartialState
from accelerate.utils import recursively_apply
from torch import Tensor

from hf_dsplugin.errors import SettingError
from hf_dsplugin.integrations.accelerator import replicas_of
from hf_dsplugin.integrations.patching import Stock, override
from hf_dsplugin.training.replicas import Replicas


def _each_tensor(function: Callable[[Tensor], Tensor], data: Any) -> Any:
    return recursively_apply(function, data, error_on_other_type=True)


def holds_only_tensors(data: Any) -> bool:
    try:
        _each_tensor(lambda tensor: tensor, data)
    except TypeError:
        return False
    return True


@override(Accelerator, lambda accelerator: accelerator.ds_plugin and accelerator.ds_plugin.world().size > 1)
class _Collectives:
    def gather(self: Any, stock: Stock, tensor: Any) -> Any:
        with (replicas := replicas_of(self)).call("gather"):
            return _each_tensor(partial(replicas.gather, by_rank=self._ds_gathers_by_rank), tensor)

    def gather_for_metrics(self: Any, stock: Stock, input_data: Any, use_gather_object: bool = False) -> Any:
        state, replicas = self.gradient_state, replicas_of(self)
        if self._ds_gathers_by_rank and holds_only_tensors(input_data):
            return self.gather(input_data)
        real = slice(state.remainder if state.end_of_dataloader and state.remainder > 0 else None)
        with replicas.call("gather_for_metrics") as group:
            if not any(group.channel.share(use_gather_object or not holds_only_tensors(input_data))):
                return _each_tensor(lambda tensor: replicas.gather(tensor)[real], input_data)
            parts = replicas.gather_objects(input_data)
        if isinstance(input_data, Mapping):  # stock would list the keys
            return {key: [item for part in parts for item in part[key]][real] for key in input_data}
        return [item for part in parts for item in part][real]

    def reduce(self: Any, stock: Stock, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        replicas = replicas_of(self)
        ways: dict[str, Callable[[Tensor], Tensor]] = {
            "sum": replicas.sum,
            "mean": lambda own: replicas.sum(own) / replicas.size,
            "max": lambda own: replicas.gather(own[None]).amax(0),
            "none": torch.clone,
        }
        if reduction not in ways:
            raise SettingError(f"reduction must be one of {', '.join(ways)}, not {reduction!r}.")
        with replicas.call("reduce"):
            return _each_tensor(lambda own: ways[reduction](own if scale == 1 else own * scale), tensor)

    def pad_across_processes(
        self: Any, stock: Stock, tensor: Any, dim: int = 0, pad_index: int = 0, pad_first: bool = False
    ) -> Any:
        with (replicas := replicas_of(self)).call("pad_across_processes"):
            return _each_tensor(lambda own: replicas.pad(own, dim, pad_index, pad_first), tensor)

    def check_trigger(self: Any, stock: Stock) -> bool:
        """Any rank can set it, not only the first of a replica."""
        replicas, is_set = replicas_of(self), self.flag_tensor is not None and bool(self.flag_tensor)
        self.flag_tensor = None
        with replicas.in_job("check_trigger"):
            return any(replicas.world.channel.share(is_set))

    def wait_for_everyone(self: Any, stock: Stock) -> None:
        world, timeout = self.ds_plugin.world(), self.ds_plugin.settings.timeout
        Replicas(world, 1, timeout).wait("wait_for_everyone")

    @contextlib.contextmanager
    def main_process_first(self: Any, stock: Stock) -> Iterator[None]:
        yield from PartialState._goes_first(self, self.is_main_process)  # stock's, with our `wait_for_everyone`

    @contextlib.contextmanager
    def local_main_process_first(self: Any, stock: Stock) -> Iterator[None]:
        yield from PartialState._goes_first(self, self.is_local_main_process)

    @contextlib.contextmanager
    def split_between_processes(self: Any, stock: Stock, inputs: Any, apply_padding: bool = False) -> Iterator[Any]:
        replicas = replicas_of(self)
        place = SimpleNamespace(num_processes=replicas.size, process_index=replicas.rank)

        def own(values: Any) -> Any:
            if isinstance(values, dict):
                return {key: own(value) for key, value in values.items()}
            if isinstance(values, tuple):
                return tuple(own(list(values)))
            if isinstance(values, Tensor):  # stock would pad one with a collective over every rank
                return values[own(list(range(len(values))))]
            with PartialState.split_between_processes(place, values, apply_padding) as part:
                return part

        if isinstance(inputs, dict) and len(set(map(len, inputs.values()))) > 1:
            raise ValueError("All values in the dictionary must have the same length")
        yield own(inputs)
