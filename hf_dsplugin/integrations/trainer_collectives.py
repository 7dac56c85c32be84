"""Trainer's own collectives, over our links. On `torch.distributed`, a stuck rank would have no name or deadline."""

from functools import partial
from typing import Any

from torch import Tensor
from transformers import trainer, trainer_pt_utils

from hf_dsplugin.distributed import parcels
from hf_dsplugin.integrations.accelerator import replicas_of
from hf_dsplugin.integrations.patching import Stock, override, replaced_for
from hf_dsplugin.training.replicas import Replicas


@override(trainer.Trainer, lambda own: own.ds_plugin and own.ds_plugin.world().size > 1)
class _OverOurLinks:
    def train(self: Any, stock: Stock, *args: Any, **kwargs: Any) -> Any:
        replicas = replicas_of(self.accelerator)
        with (
            replaced_for(trainer, "dist", barrier=partial(replicas.wait, "Trainer's barrier")),
            replaced_for(trainer_pt_utils, "dist", all_gather=partial(_all_gather, replicas)),
        ):
            return stock(*args, **kwargs)


def _all_gather(replicas: Replicas, gathered: list[Tensor], own: Tensor) -> None:
    """Of the loss and the count of operations, which are too small to need a transport."""
    with replicas.in_job("Trainer's logging"):
        received = replicas.world.channel.exchange(parcels.pack(own.detach().cpu(), "What is logged"))
    for target, parcel in zip(gathered, received, strict=True):
        target.copy_(parcels.unpack(parcel, target.device))
