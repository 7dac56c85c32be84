"""The waits of `TrainingArguments`: `ddp_timeout`, which Accelerate drops after a load, and `main_process_first`."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

from transformers import training_args
from transformers.training_args import TrainingArguments

from hf_dsplugin.distributed import default_group
from hf_dsplugin.distributed.world import joined_world
from hf_dsplugin.integrations.patching import Stock, override, replaced_for
from hf_dsplugin.training.replicas import barrier


@override(TrainingArguments, lambda arguments: arguments.ddp_timeout != TrainingArguments.ddp_timeout)
class _Timeout:
    def __post_init__(self: Any, stock: Stock) -> None:
        default_group.set_timeout(self.ddp_timeout_delta)
        stock()


@override(TrainingArguments, lambda arguments: joined_world())
class _Barrier:
    @contextlib.contextmanager
    def main_process_first(self: Any, stock: Stock, *args: Any, **kwargs: Any) -> Iterator[None]:
        with (
            replaced_for(training_args, "dist", barrier=partial(barrier, "main_process_first")),
            stock(*args, **kwargs),
        ):
            yield
