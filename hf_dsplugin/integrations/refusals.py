"""What stands at a library's entry point when our patch of it can't be installed."""

import contextlib
from typing import Any

from wrapt import wrap_function_wrapper

from hf_dsplugin.integrations import versions
from hf_dsplugin.integrations.patching import Stock, replace_in_place
from hf_dsplugin.settings import launched_with_plugin


def refuse_plugin_at(library: Any, name: str, cause: ImportError | AttributeError) -> None:
    """Lets stock calls of a function or method through, and refuses those that involve the plugin."""

    def call(stock: Stock, instance: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        asked = kwargs.get("ds_plugin")
        if (
            asked
            or (asked is None and launched_with_plugin())
            or any(map(_is_ours, (instance, *args, *kwargs.values())))
        ):
            raise versions.unsupported(name.removesuffix(".__init__"), cause) from cause
        return stock(*args, **{key: value for key, value in kwargs.items() if key != "ds_plugin"})

    with contextlib.suppress(AttributeError):  # the entry point itself may be what is gone
        if "." in name:
            wrap_function_wrapper(library, name, call)
        else:
            replace_in_place(getattr(library, name), lambda stock, *args, **kwargs: call(stock, None, args, kwargs))


def _is_ours(value: Any) -> bool:
    """Whether it is an object that was given the plugin, one of our models, or a state dict with our tensors."""
    if isinstance(value, dict):
        return any(type(item).__module__.startswith("hf_dsplugin.") for item in value.values())
    return bool(getattr(value, "ds_plugin", None) or getattr(value, "ds_engine", None))
