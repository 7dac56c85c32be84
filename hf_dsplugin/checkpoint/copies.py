"""Checks that ranks which read different copies of a checkpoint get the same tensors, byte for byte."""

import contextlib
import hashlib
import json
import re
import socket
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import constants as hub

from hf_dsplugin.checkpoint.stored import OpenFile, Stored, list_tensors
from hf_dsplugin.distributed import progress
from hf_dsplugin.distributed.channel import Channel

Digests = dict[str, str]  # by tensor

_HUB_BLOB = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_PIECE_BYTES = 4 << 20
_THREADS = 8
_SETTLED_SECONDS = 2  # a file that is younger could change again within one tick of its clock


def check_same_copies(channel: Channel, files: Iterable[Path]) -> None:
    """Collective. Raises on every rank, naming a tensor that differs. A file that all ranks share is not read."""
    if len(channel.ranks) == 1:
        return
    own = {_identity(path): path for path in files}
    holders: dict[str, list[int]] = {}
    for rank, identities in zip(channel.ranks, channel.share(list(own)), strict=True):
        for identity in identities:
            holders.setdefault(identity, []).append(rank)
    unshared = {identity: ranks for identity, ranks in holders.items() if len(ranks) < len(channel.ranks)}
    if not unshared:
        return

    # Ranks that have the same file divide the reading.
    readers = {identity: ranks[index % len(ranks)] for index, (identity, ranks) in enumerate(unshared.items())}
    read = {identity: _digests(own[identity], channel) for identity, rank in readers.items() if rank == channel.rank}
    known = {identity: digests for theirs in channel.share(read) for identity, digests in theirs.items()}
    found: dict[str, list[str]] = {}  # a training state has several files with tensors of one name
    for identity in own.keys() & unshared.keys():
        for name, digest in known[identity].items():
            found.setdefault(name, []).append(digest)
    channel.agree({f"the digest of {name} in the checkpoint": " ".join(sorted(found[name])) for name in sorted(found)})


def tensor_files(folder: Path) -> list[Path]:
    """Those of a training checkpoint: its models', adapters' and optimizers', without an unfinished save's."""
    found = [*folder.glob("*.safetensors"), *folder.glob("[!.]*/*.safetensors")]
    return [path for path in found if path.is_file()]


def _identity(path: Path) -> str:
    """Equal only for files with the same bytes: one file, also over NFS, or blobs that the Hub named by content."""
    real = path.resolve()
    if "blobs" in real.parts and _HUB_BLOB.fullmatch(real.name):
        return f"{real.name}-{real.stat().st_size}"
    return _file_identity(real)


def _file_identity(path: Path) -> str:
    """Changes with every write, since no program can set a file's ctime."""
    status = path.stat()
    identity = f"{status.st_ino}-{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"
    # Two hosts' files can match by chance in whole seconds, which is all that a container's image may keep.
    return identity if status.st_ctime_ns % 10**9 else f"{identity}-{status.st_dev}-{socket.gethostname()}"


def _digests(path: Path, channel: Channel) -> Digests:
    """Cached by the file's path, for as long as it has not changed."""
    key = hashlib.sha256(f"{socket.gethostname()}:{path.resolve()}".encode(errors="replace")).hexdigest()[:32]
    record, identity = Path(hub.HF_HOME, "hf_dsplugin", "digests", f"{key}.json"), _file_identity(path)
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        return dict(json.loads(record.read_bytes())[identity])

    is_settled = time.time() - path.stat().st_ctime > _SETTLED_SECONDS
    tensors = list_tensors([str(path)])
    with ThreadPoolExecutor(_THREADS, "dsplugin-digest") as pool:
        digests = dict(zip(tensors, pool.map(partial(_digest, channel), tensors.values()), strict=True))
    if is_settled:
        with contextlib.suppress(OSError):  # a read-only home only costs the reading again
            record.parent.mkdir(parents=True, exist_ok=True)
            record.write_text(json.dumps({identity: digests}))
    return digests


def _digest(channel: Channel, tensor: Stored) -> str:
    digest, nbytes = hashlib.sha256(f"{tensor.dtype}{tensor.shape}".encode()), tensor.nbytes
    flat, buffer = tensor.viewed_as((nbytes,), torch.uint8), np.empty((min(nbytes, _PIECE_BYTES), 1), np.uint8)
    with contextlib.closing(OpenFile()) as opened:
        for start in range(0, nbytes, _PIECE_BYTES):
            channel.check()  # another rank's failure ends the reading
            span = range(start, min(start + _PIECE_BYTES, nbytes))
            flat.read(span, range(1), buffer[: len(span)], opened)
            digest.update(buffer[: len(span)].data)
            progress.advance()
    return digest.hexdigest()[:16]
