"""Honours `ddp_timeout`, which Accelerate drops if a load has already made the process group."""

from typing import Any

from transformers.training_args import TrainingArguments

from hf_dsplugin.distributed import default_group
from hf_dsplugin.integrations.patching import Stock, override


@override(TrainingArguments, lambda arguments: arguments.ddp_timeout != TrainingArguments.ddp_timeout)
class _Timeout:
    def __post_init__(self: Any, stock: Stock) -> None:
        default_group.set_timeout(self.ddp_timeout_delta)
        stock()
