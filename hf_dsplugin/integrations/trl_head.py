"""TRL's losses multiply by the head themselves, in tiles whose number depends on each replica's batch."""

import contextlib
from collections.abc import Iterator
from typing import Any

from trl.trainer import utils

from hf_dsplugin.integrations.patching import Stock, replace_in_place
from hf_dsplugin.sharding.tensor.sharded import ShardedTensor


@contextlib.contextmanager
def _gathering_head(stock: Stock, *parameters: Any) -> Iterator[None]:
    """Gathers it once for all of them, where TRL does the same for DeepSpeed."""
    with stock(*parameters), contextlib.ExitStack() as stack:
        for parameter in parameters:
            if isinstance(parameter, ShardedTensor):
                stack.enter_context(parameter.store.gathered())
        yield


replace_in_place(utils.maybe_gather_lm_head_ctx, _gathering_head)
