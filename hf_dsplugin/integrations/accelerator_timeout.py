"""Honours `InitProcessGroupKwargs(timeout=...)`, which Accelerate drops if a load has made the process group."""

from datetime import timedelta
from typing import Any

from accelerate.accelerator import Accelerator
from accelerate.utils import InitProcessGroupKwargs

from hf_dsplugin.distributed import default_group
from hf_dsplugin.integrations.patching import Stock, override


@override(Accelerator, lambda accelerator: True)  # one without the plugin uses our process group too
class _Timeout:
    def __init__(self: Any, stock: Stock, *args: Any, **kwargs: Any) -> None:
        for handler in kwargs.get("kwargs_handlers") or ():
            if isinstance(handler, InitProcessGroupKwargs) and isinstance(handler.timeout, timedelta):
                default_group.set_timeout(handler.timeout)
        stock(*args, **kwargs)
