"""Gives `from_pretrained` its `ds_plugin` argument. Without the argument, everything patched here is stock."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from typing import Any

from transformers import GenerationMixin, PreTrainedModel, modeling_utils
from transformers.models.auto.auto_factory import _BaseAutoModelClass

from hf_dsplugin.errors import SettingError
from hf_dsplugin.integrations.load import Load, loading_together
from hf_dsplugin.integrations.versions import blame_library
from hf_dsplugin.plugin import DSPlugin
from hf_dsplugin.settings import launched_with_plugin

# Our `generate` calls or overrides these. An override of one that has been renamed would be skipped in silence.
_GENERATION_STEPS = (
    "_prepare_generation_config",
    "_sample",
    "_assisted_decoding",
    "_get_logits_processor",
    "_get_stopping_criteria",
    "_valid_auto_compile_criteria",
)

_load: ContextVar[Load | None] = ContextVar("load", default=None)


def plugin_for(argument: Any) -> DSPlugin | None:
    if argument is None:  # a model that loads another as one of its parts is already being served
        return DSPlugin() if _load.get() is None and launched_with_plugin() else None
    if argument is False or isinstance(argument, DSPlugin):
        return argument or None
    raise SettingError(f"ds_plugin must be a DSPlugin, or False to load as stock does, not {argument!r}.")


def _divert(stock: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(stock)
    def step(*args: Any, **kwargs: Any) -> Any:
        load = _load.get()
        return ours(load, stock, *args, **kwargs) if load and not load.is_finished else stock(*args, **kwargs)

    return step


def _model_from_pretrained(stock: Callable[..., Any]) -> Any:
    @wraps(stock)
    def from_pretrained(cls: Any, *args: Any, ds_plugin: Any = None, **kwargs: Any) -> Any:
        plugin = plugin_for(ds_plugin)
        load = Load(plugin, cls) if plugin else None
        token = _load.set(load)
        try:
            return load.run(stock, args, kwargs) if load else stock(cls, *args, **kwargs)
        except AttributeError as error:
            blame_library("from_pretrained", error)
            raise
        finally:
            _load.reset(token)

    return classmethod(from_pretrained)


def _auto_from_pretrained(stock: Callable[..., Any]) -> Any:
    @wraps(stock)
    def from_pretrained(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if (plugin := plugin_for(kwargs.get("ds_plugin"))) is None:
            return stock(cls, *args, **kwargs)
        # From here on, so that the others hear if this rank can't find the config.
        with loading_together(plugin, args[0] if args else kwargs.get("pretrained_model_name_or_path")):
            return stock(cls, *args, **kwargs | {"ds_plugin": plugin})

    return classmethod(from_pretrained)


def _install() -> None:
    """Looks every name up before it changes any."""
    for name in _GENERATION_STEPS:
        getattr(GenerationMixin, name)
    on_config = _divert(modeling_utils.get_hf_quantizer, Load.on_config)
    on_files = _divert(modeling_utils._get_resolved_checkpoint_files, Load.on_files)
    on_weights = _divert(PreTrainedModel._load_pretrained_model, Load.on_weights)

    modeling_utils.get_hf_quantizer, modeling_utils._get_resolved_checkpoint_files = on_config, on_files
    PreTrainedModel._load_pretrained_model = staticmethod(on_weights)
    PreTrainedModel.from_pretrained = _model_from_pretrained(PreTrainedModel.from_pretrained.__func__)
    for auto_class in (_BaseAutoModelClass, *_BaseAutoModelClass.__subclasses__()):
        if own := vars(auto_class).get("from_pretrained"):  # each has a copy, for the sake of its docstring
            auto_class.from_pretrained = _auto_from_pretrained(own.__func__)


_install()
