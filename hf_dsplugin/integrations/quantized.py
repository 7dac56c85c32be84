"""How a model that we have quantized looks to Transformers."""

from typing import Any

from transformers import BitsAndBytesConfig
from transformers.quantizers import AutoHfQuantizer

from hf_dsplugin.errors import UnsupportedError
from hf_dsplugin.sharding.mixins import mix_in


class _Quantized:
    def dequantize(self, *args: Any, **kwargs: Any) -> None:
        raise UnsupportedError("dequantize is not supported with ds_plugin. Load the model without quantization.")


def mark_quantized(model: Any, config: BitsAndBytesConfig) -> None:
    """Leaves the marks by which Transformers knows a quantized model, so that it saves it and won't cast it."""
    model.is_quantized, model.quantization_method = True, config.quant_method
    model.hf_quantizer = AutoHfQuantizer.from_config(config, pre_quantized=False)
    model.hf_quantizer.postprocess_model(model)
    mix_in(model, _Quantized)
