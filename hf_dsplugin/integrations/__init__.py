"""The only code that patches Transformers, Accelerate or PEFT, or touches their private names."""

import functools
from importlib import import_module

from wrapt import register_post_import_hook

# Each of our modules patches a library's as it is imported, and only a program that uses the library pays for that.
_PATCHES = [
    ("safetensors.torch", "safetensors_files"),
    ("accelerate.accelerator", "accelerator"),
    ("accelerate.accelerator", "accelerator_collectives"),
    ("accelerate.accelerator", "accelerator_checkpoints"),
    ("transformers.integrations.peft", "adapters"),
    ("transformers.pipelines", "pipeline"),
    ("transformers.trainer", "trainer"),
    ("transformers.trainer_seq2seq", "seq2seq"),
    ("peft", "lora"),
    ("trl.trainer.utils", "trl_head"),
]


def install() -> None:
    import_module(f"{__name__}.from_pretrained").install()
    for theirs, ours in _PATCHES:
        register_post_import_hook(functools.partial(_patch, ours), theirs)


def _patch(ours: str, library: object) -> None:
    import_module(f"{__name__}.{ours}")
