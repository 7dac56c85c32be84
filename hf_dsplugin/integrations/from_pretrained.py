"""Gives `from_pretrained` its `ds_plugin` argument, through three seams. Without the argument, each is stock."""

from contextvars import ContextVar
from functools import wraps
from typing import Any

from transformers import PreTrainedModel, modeling_utils

from hf_dsplugin.errors import SettingError
from hf_dsplugin.integrations.load import Load
from hf_dsplugin.plugin import DSPlugin
from hf_dsplugin.settings import launched_with_plugin

_load: ContextVar[Load | None] = ContextVar("load", default=None)


def _plugin_for(argument: Any) -> DSPlugin | None:
    if argument is None:  # a model that loads another as one of its parts is already being served
        return DSPlugin() if _load.get() is None and launched_with_plugin() else None
    if argument is False or isinstance(argument, DSPlugin):
        return argument or None
    raise SettingError(f"ds_plugin must be a DSPlugin, or False to load as stock does, not {argument!r}.")


def install() -> None:
    stock_from_pretrained = PreTrainedModel.from_pretrained.__func__
    stock_get_quantizer = modeling_utils.get_hf_quantizer
    stock_load_weights = PreTrainedModel._load_pretrained_model

    @wraps(stock_from_pretrained)
    def from_pretrained(cls: Any, *args: Any, ds_plugin: Any = None, **kwargs: Any) -> Any:
        plugin = _plugin_for(ds_plugin)
        load = plugin and Load(plugin, cls)
        token = _load.set(load)
        try:
            if load is None:
                return stock_from_pretrained(cls, *args, **kwargs)
            return load.run(stock_from_pretrained, args, kwargs)
        finally:
            _load.reset(token)

    @wraps(stock_get_quantizer)
    def get_quantizer(*args: Any, **kwargs: Any) -> Any:
        load = _load.get()
        return load.on_config(stock_get_quantizer, *args, **kwargs) if load else stock_get_quantizer(*args, **kwargs)

    @wraps(stock_load_weights)
    def load_weights(*args: Any, **kwargs: Any) -> Any:
        load = _load.get()
        return load.on_weights(stock_load_weights, *args, **kwargs) if load else stock_load_weights(*args, **kwargs)

    PreTrainedModel.from_pretrained = classmethod(from_pretrained)
    modeling_utils.get_hf_quantizer = get_quantizer
    PreTrainedModel._load_pretrained_model = staticmethod(load_weights)
