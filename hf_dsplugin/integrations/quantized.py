"""How a model that we have quantized looks to Transformers."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from transformers import BitsAndBytesConfig
from transformers.quantizers import AutoHfQuantizer

from hf_dsplugin.errors import UnsupportedError
from hf_dsplugin.quantization.four_bit import FourBitLinear
from hf_dsplugin.sharding.mixins import mix_in
from hf_dsplugin.sharding.tensor.storage import quantized_write


class _Quantized:
    def dequantize(self, *args: Any, **kwargs: Any) -> None:
        raise UnsupportedError("dequantize is not supported with ds_plugin. Load the model without quantization.")

    def load_state_dict(self: Any, state_dict: Mapping[str, Tensor], *args: Any, **kwargs: Any) -> Any:
        """Stock would round 16-bit values to codes. Nothing changes if any is refused."""
        for name, weight in self.named_parameters():
            if not weight.is_floating_point() and name in state_dict and state_dict[name].dtype != weight.dtype:
                raise quantized_write(name)
        return super().load_state_dict(state_dict, *args, **kwargs)  # type: ignore[misc]

    def num_parameters(self: Any, only_trainable: bool = False, *args: Any, **kwargs: Any) -> int:
        """A 4-bit weight has two values in each byte."""
        packed = sum(module.weight.numel() for module in self.modules() if isinstance(module, FourBitLinear))
        return super().num_parameters(only_trainable, *args, **kwargs) + packed * (not only_trainable)  # type: ignore[misc]


def mark_quantized(model: Any, config: BitsAndBytesConfig) -> None:
    """Leaves the marks by which Transformers knows a quantized model, so that it saves it and won't cast it."""
    model.is_quantized, model.quantization_method = True, config.quant_method
    model.hf_quantizer = AutoHfQuantizer.from_config(config, pre_quantized=False)
    model.hf_quantizer.postprocess_model(model)
    mix_in(model, _Quantized)
