"""An adapter's tensors on their way into a sharded model, by PEFT's door or by Transformers' `load_adapter`."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from transformers.integrations.peft import PeftAdapterMixin
from transformers.utils.loading_report import LoadStateDictInfo

from hf_dsplugin.checkpoint.stored import list_tensors
from hf_dsplugin.errors import CheckpointError
from hf_dsplugin.integrations.patching import Stock, override, replaced
from hf_dsplugin.training.checkpoints import named_tensors
from hf_dsplugin.training.placement import Placements, is_sharded


@contextlib.contextmanager
def taking_whole_tensors(model: Any) -> Iterator[None]:
    """An adapter may bring weights of the model along, such as biases or the embedding."""
    stock = model.load_state_dict

    @torch.no_grad()
    def load_state_dict(given: dict[str, torch.Tensor], **kwargs: Any) -> Any:
        placements, own = Placements(), named_tensors(model)
        sharded = {name: placements[own[name]] for name in given if name in own and not placements[own[name]].is_whole}
        for name, placement in sharded.items():
            if (shape := tuple(given[name].shape)) != placement.shard.shape:
                raise CheckpointError(f"The adapter's {name} has the shape {shape}, not {placement.shard.shape}.")
        for name, placement in sharded.items():
            placement.held.copy_(placement.cut(given[name]))
        result = stock({name: value for name, value in given.items() if name not in sharded}, **kwargs)
        return result._replace(missing_keys=[name for name in result.missing_keys if name not in sharded])

    with replaced(model, load_state_dict=load_state_dict, state_dict=lambda **_: named_tensors(model)):
        yield


_LOAD_ADAPTER = inspect.signature(PeftAdapterMixin.load_adapter)


@override(PeftAdapterMixin, is_sharded)
class _Loading:
    def load_adapter(self: Any, stock: Stock, *args: Any, **kwargs: Any) -> Any:
        """Stock's loader would put whole tensors in the place of slices and stand-ins, so PEFT's does that step."""
        from peft import set_peft_model_state_dict

        name = _LOAD_ADAPTER.bind(self, *args, **kwargs).arguments.get("adapter_name") or "default"

        def load(model: Any, state_dict: Any, checkpoint_files: Any, **_: Any) -> Any:
            stored = {key: tensor.read_whole() for key, tensor in list_tensors(checkpoint_files).items()}
            given = {key.removeprefix("base_model.model."): value for key, value in (state_dict or stored).items()}
            result = set_peft_model_state_dict(model, given, name)
            found = {"missing_keys": set(result.missing_keys), "unexpected_keys": set(result.unexpected_keys)}
            none: dict[str, Any] = {"error_msgs": [], "conversion_errors": {}, "skipped_pp_keys": set()}
            return LoadStateDictInfo(**found, mismatched_keys=set(), **none), None

        with replaced(self, _load_pretrained_model=load, state_dict=lambda **_: named_tensors(self)):
            return stock(*args, **kwargs)
