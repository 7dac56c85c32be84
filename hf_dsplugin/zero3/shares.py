"""This rank's share of each block, read straight from the checkpoint to where it rests."""

import os
import tempfile
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from hf_dsplugin.checkpoint.buffers import new_buffer, pinned_buffer
from hf_dsplugin.checkpoint.loading import Loader
from hf_dsplugin.checkpoint.stored import Stored
from hf_dsplugin.checkpoint.streaming import Transfer
from hf_dsplugin.distributed.group import Group
from hf_dsplugin.errors import DoesNotFitError
from hf_dsplugin.sharding.blocks import Block

# The bytes themselves, or what reads them from disk into their place in a block's buffer.
Share = Tensor | Callable[[Tensor], None]


def own_bytes(buffer: Tensor, group: Group) -> Tensor:
    return buffer.view(group.size, -1)[group.rank]


def load_shares(
    blocks: Sequence[Block], loader: Loader, group: Group, offload: str | None, folder: str | None
) -> list[Share]:
    """Only one block is ever on the device beside the shares."""
    shares: list[Share] = []
    spill = None
    for block in blocks:
        read = partial(_read_from_checkpoint, block, loader, group)
        if offload == "disk" and all(map(loader.reads_in_place, block.tensors)):
            shares.append(read)
            continue
        buffer = new_buffer(block.nbytes, group.device)
        read(buffer)
        own = own_bytes(buffer, group)
        if offload == "disk":
            spill = spill or _Spill(loader, group, folder)
            shares.append(spill.write(own))
        elif offload and group.device.type == "cuda":
            shares.append(pinned_buffer(len(own)).copy_(own))
        else:
            shares.append(new_buffer(len(own), group.device).copy_(own) if group.size > 1 else own)
        del buffer, own
    return shares


def _read_from_checkpoint(block: Block, loader: Loader, group: Group, buffer: Tensor) -> None:
    targets = [
        (tensor, {attribute: slot.view(buffer) for attribute, slot in block.slots[name].items()})
        for name, tensor in block.tensors.items()
    ]
    loader.fill(targets, own_bytes(buffer, group))


class _Spill:
    """For what the checkpoint doesn't hold as it is. The file has no name, so nothing is left even after a kill."""

    def __init__(self, loader: Loader, group: Group, folder: str | None) -> None:
        self._streamer, self._group, self._folder = loader.streamer, group, folder or tempfile.gettempdir()
        os.makedirs(self._folder, exist_ok=True)
        self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def write(self, share: Tensor) -> Share:
        stored = Stored(
            "offloaded weights",
            Path(f"/proc/self/fd/{self._file.fileno()}"),
            torch.uint8,
            (len(share),),
            self._file.tell(),
        )
        try:
            self._file.write(share.cpu().numpy().data)
            self._file.flush()
        except OSError as error:
            raise DoesNotFitError(f"Can't offload to {self._folder} ({error}). Pass another offload_folder.") from None
        return partial(self._read, stored)

    def _read(self, stored: Stored, buffer: Tensor) -> None:
        rows = range(stored.nbytes)
        self._streamer.run([Transfer(stored, rows, range(1), own_bytes(buffer, self._group)[:, None], rows)])
