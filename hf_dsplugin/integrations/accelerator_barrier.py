"""Accelerate's barrier, which libraries such as TRL wait in, over our links once a plugin has made them.

Stock's names no missing rank, and takes the local rank for the index of a card.
"""

from typing import Any

from accelerate.state import PartialState

from hf_dsplugin.distributed.world import joined_world
from hf_dsplugin.integrations.patching import Stock, override
from hf_dsplugin.training.replicas import barrier


@override(PartialState, lambda state: state.num_processes > 1 and joined_world())
class _Barrier:
    def wait_for_everyone(self: Any, stock: Stock) -> None:
        barrier("wait_for_everyone")
