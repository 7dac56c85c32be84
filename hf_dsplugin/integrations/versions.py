"""The errors for a library that lacks a name which we rely on, as an untested release may."""

import sys
import traceback
from types import ModuleType

from hf_dsplugin.errors import UnsupportedError

TESTED = {
    "accelerate": "1.15 to 1.16",
    "peft": "0.22",
    "safetensors": "0.8",
    "torch": "2.11 to 2.13",
    "transformers": "5.17 to 5.27",
    "trl": "1.21",
}


def library_at_fault(error: ImportError | AttributeError) -> str | None:
    """The library whose module, class or object lacks the name, if it is one of those that we test."""
    if isinstance(error, ImportError):
        modules = [error.name or ""]
    elif isinstance(error.obj, ModuleType):
        modules = [error.obj.__name__]
    else:
        owner = error.obj.__self_class__ if isinstance(error.obj, super) else error.obj  # type: ignore[attr-defined]
        modules = [base.__module__ for base in (owner if isinstance(owner, type) else type(owner)).__mro__]
    return next((library for module in modules if (library := module.partition(".")[0]) in TESTED), None)


def unsupported(feature: str, error: ImportError | AttributeError) -> UnsupportedError:
    library = library_at_fault(error)
    assert library
    installed = sys.modules[library].__version__
    return UnsupportedError(
        f"With hf_dsplugin, {feature} needs something that {library} {installed} lacks: {error}. "
        f"It is tested with {library} {TESTED[library]}. Install such a release, or upgrade hf_dsplugin."
    )


def blame_library(feature: str, error: AttributeError) -> None:
    """Raises if our own code has missed a private name as it ran. An error in anyone else's code is left alone."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_code.co_name != "__getattr__"]
    is_ours = frames[-1].f_globals.get("__name__", "").startswith("hf_dsplugin.")
    is_private = (error.name or "").startswith("_") or isinstance(error.obj, ModuleType)
    if is_ours and is_private and library_at_fault(error):
        raise unsupported(feature, error) from error
