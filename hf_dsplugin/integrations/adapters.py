"""Transformers' `load_adapter` on a sharded model."""

import inspect
from typing import Any

from transformers.integrations.peft import PeftAdapterMixin
from transformers.utils.loading_report import LoadStateDictInfo

from hf_dsplugin.checkpoint.stored import list_tensors
from hf_dsplugin.integrations.patching import Stock, override, replaced
from hf_dsplugin.training.engines import is_sharded

_LOAD_ADAPTER = inspect.signature(PeftAdapterMixin.load_adapter)


@override(PeftAdapterMixin, is_sharded)
class _Loading:
    def load_adapter(self: Any, stock: Stock, *args: Any, **kwargs: Any) -> Any:
        """Stock's loader would put whole tensors in the place of sharded ones, so PEFT's does that step."""
        from peft import set_peft_model_state_dict

        name = _LOAD_ADAPTER.bind(self, *args, **kwargs).arguments.get("adapter_name") or "default"

        def load(model: Any, state_dict: Any, checkpoint_files: Any, **_: Any) -> Any:
            stored = {key: tensor.read_whole() for key, tensor in list_tensors(checkpoint_files).items()}
            given = {key.removeprefix("base_model.model."): value for key, value in (state_dict or stored).items()}
            result = set_peft_model_state_dict(model, given, name)
            found = {"missing_keys": set(result.missing_keys), "unexpected_keys": set(result.unexpected_keys)}
            none: dict[str, Any] = {"error_msgs": [], "conversion_errors": {}, "skipped_pp_keys": set()}
            return LoadStateDictInfo(**found, mismatched_keys=set(), **none), None

        with replaced(self, _load_pretrained_model=load):
            return stock(*args, **kwargs)
