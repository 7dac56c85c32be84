"""A plugin given with a model that is already loaded can only describe it."""

from typing import Any

from torch import nn

from hf_dsplugin.errors import SettingError
from hf_dsplugin.plugin import DSPlugin
from hf_dsplugin.training.engines import engines_in, sharded_engines


def check_loaded_with(plugin: DSPlugin, model: nn.Module) -> None:
    """Refuses what `plugin` asks for and no part of `model` has."""
    settings, engines = plugin.settings, engines_in(model)
    asked: dict[str, Any] = {"tp_size": settings.tp_size} if settings.tp_size != "auto" else {}
    asked |= {name: value for name in ("zero_stage", "offload", "quantization") if (value := getattr(settings, name))}
    for name, value in asked.items():
        found = [_setting_of(engine, name) for engine in engines] or [1 if name == "tp_size" else None]
        if value not in found:
            raise SettingError(
                f"ds_plugin has {name}={value!r}, but this {type(model).__name__} was not loaded so, and is not "
                "changed after loading. Pass the same plugin to from_pretrained(..., ds_plugin=plugin)."
            )


def _setting_of(engine: Any, name: str) -> Any:
    return engine.group.size if name == "tp_size" else getattr(engine.settings, name)


def check_layout(model: nn.Module, tp_size: int) -> None:
    """Data goes by the plugin's replicas. A model that is whole on every rank suits any."""
    for engine in engines_in(model):
        if engine in sharded_engines and engine.group.size != tp_size:
            raise SettingError(
                f"This model was loaded with tp_size={engine.group.size}, but ds_plugin has tp_size={tp_size}. "
                "Pass one plugin to both."
            )
