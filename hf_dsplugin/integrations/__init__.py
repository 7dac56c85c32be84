"""The only code that patches Transformers, Accelerate or PEFT, or touches their private names."""

import functools
import random
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NoReturn

from wrapt import register_post_import_hook

from hf_dsplugin.integrations import patching, refusals, versions

# Each of our modules patches a library's as it is imported, and only a program that uses the library pays for that.
# After the two come the entry points that refuse the plugin, should a release lack a name that our module needs.
_PATCHES: list[tuple[str, ...]] = [
    ("transformers.modeling_utils", "from_pretrained", "PreTrainedModel.from_pretrained"),
    ("safetensors.torch", "safetensors_files", "save", "save_file"),
    ("accelerate.accelerator", "accelerator", "Accelerator.__init__", "Accelerator.prepare_model"),
    ("accelerate.accelerator", "accelerator_collectives", "Accelerator.__init__"),
    ("accelerate.accelerator", "accelerator_checkpoints", "Accelerator.save_state", "Accelerator.load_state"),
    ("accelerate.accelerator", "accelerator_barrier"),
    ("accelerate.accelerator", "accelerator_timeout", "Accelerator.__init__"),
    ("transformers.integrations.peft", "adapters", "PeftAdapterMixin.load_adapter"),
    ("transformers.pipelines", "pipeline", "pipeline", "Pipeline.__init__"),
    ("transformers.trainer", "trainer", "Trainer.__init__"),
    ("transformers.trainer", "trainer_collectives", "Trainer.__init__"),
    ("transformers.trainer_seq2seq", "seq2seq", "Seq2SeqTrainer.__init__"),
    ("transformers.training_args", "trainer_timeout"),
    ("peft", "lora", "PeftModel.__init__", "tuners.tuners_utils.BaseTuner.inject_adapter"),
    ("trl.trainer.utils", "trl_head"),
]


def install() -> None:
    import_module("transformers.modeling_utils")
    for theirs, ours, *entry_points in _PATCHES:
        register_post_import_hook(functools.partial(_patch, ours, entry_points), theirs)


def public(module: str, name: str) -> Any:
    """One of the package's public names. If a library lacks something that it needs, calling it says so."""
    state = random.getstate()  # Rich draws a number as it is imported, which would shift a seeded program's
    try:
        return getattr(import_module(f"hf_dsplugin.{module}"), name)
    except (ImportError, AttributeError) as error:
        cause = _set_aside(error)
    finally:
        random.setstate(state)

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise versions.unsupported(name, cause) from cause

    return refuse


def _patch(ours: str, entry_points: Sequence[str], library: Any) -> None:
    try:
        import_module(f"{__name__}.{ours}")
    except (ImportError, AttributeError) as error:
        cause = _set_aside(error)
        for name in entry_points:
            refusals.refuse_plugin_at(library, name, cause)


def _set_aside(error: ImportError | AttributeError) -> ImportError | AttributeError:
    """Takes back what the modules that failed to import had already patched."""
    if not versions.library_at_fault(error):
        raise error
    patching.undo(lambda module: module not in sys.modules)
    return error
