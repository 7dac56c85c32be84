"""Loads a model whose weights rest elsewhere."""

from collections.abc import Collection

import psutil
import torch
from torch import nn

from hf_dsplugin.checkpoint.loading import Loader, install
from hf_dsplugin.distributed.group import Group
from hf_dsplugin.distributed.world import World
from hf_dsplugin.errors import DoesNotFitError
from hf_dsplugin.settings import Settings
from hf_dsplugin.sharding.blocks import make_blocks
from hf_dsplugin.sharding.memory import size_text
from hf_dsplugin.zero3.gathering import gatherer_of
from hf_dsplugin.zero3.pager import USABLE, Budget, Pager
from hf_dsplugin.zero3.shares import load_shares


def load_paged(
    model: nn.Module,
    number: int,
    names: Collection[str],
    loader: Loader,
    world: World,
    replicas: Group,
    settings: Settings,
    budget: int,
    folder: str | None,
) -> Pager:
    """Collective. Parameters become blocks and stay empty in the model for now; buffers are loaded as usual."""
    blocks = make_blocks(loader.plan, names, replicas.size)
    share_bytes = sum(block.nbytes for block in blocks) // replicas.size
    host_bytes = psutil.virtual_memory().available // world.ranks_on_host
    world.channel.share(None)  # no rank may fill the host before all have measured it
    if settings.offload == "cpu" and share_bytes > host_bytes:
        raise DoesNotFitError(
            f'offload="cpu" needs {size_text(share_bytes)} of host memory for rank {world.rank}, which has '
            f'{size_text(host_bytes)}. Use offload="disk".'
        )

    paged = {name for block in blocks for name in block.tensors}
    loaded = loader.load(name for name in names if name not in paged)
    for name in paged:
        parts = loader.plan.tensors[name].parts
        loaded[name] = {key: torch.empty(p.shard.local_shape, dtype=p.dtype, device="meta") for key, p in parts.items()}
    for name, parts_of_name in loaded.items():
        install(model, name, parts_of_name)
    shares = load_shares(blocks, loader, replicas, settings.offload, folder)

    others = sum(
        tensor.nbytes for name, tensor in loader.plan.tensors.items() if name not in paged and not tensor.tied_to
    )
    room = int(budget * USABLE) - others - (0 if settings.offload else share_bytes)
    rooms, costs = zip(*world.channel.share([room, [block.nbytes for block in blocks]]), strict=True)
    agreed = Budget(min(rooms), [max(sizes) for sizes in zip(*costs, strict=True)], world.ranks_on_device)
    return Pager(number, blocks, shares, agreed, gatherer_of(replicas), settings, folder)
