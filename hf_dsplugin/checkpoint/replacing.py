"""Puts a new checkpoint in the place of an old one, so that a kill at any instant leaves one of them whole.

A checkpoint is several files, and a rename replaces one. So for a moment each name in the folder becomes a symbolic
link through `current`, which points at the old files. One rename points it at the new, which then move into place.
The folder's other files are left alone.
"""

import contextlib
import os
import re
import shutil
from collections.abc import Collection, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from hf_dsplugin.checkpoint.locking import locked
from hf_dsplugin.distributed.rendezvous import rank_and_size
from hf_dsplugin.errors import CheckpointError

DRAFT = ".unfinished-save"
_SWITCH = ".switching-save"  # holds the old files, the new, and `current`

# The files by which loaders know a checkpoint. Where there are no links, they are the first to go and the last to come.
_KEY_FILES = (
    re.compile(r"\w*model(\.\w+)?\.(safetensors|bin)|.*\.index\..*json"),
    re.compile(r"(adapter_)?config\.json"),
    re.compile(r"random_states_0\.pkl|trainer_state\.json"),
)

_open: ContextVar[tuple[Path, Path] | None] = ContextVar("replacing", default=None)  # a folder and its draft


def weight_files(variant: str | None) -> tuple[str, str]:
    """The stem of the weights' files, and the name of their index."""
    tag = f".{variant}" if variant else ""
    return f"model{tag}", f"model.safetensors.index{tag}.json"


@contextlib.contextmanager
def replacing(folder: Path, variant: str | None = None, superseded: Collection[str] = ()) -> Iterator[Path]:
    """Gives an empty folder to save into. Inside another such block for `folder`, the two make one checkpoint.

    Old weights go if new ones come, whatever their number of shards. So do the files that match `superseded`.
    """
    if (outer := _open.get()) and outer[0] == folder.absolute():
        yield outer[1]
        return
    rank = rank_and_size()[0]
    draft = folder / (f"{DRAFT}-{rank}" if rank else DRAFT)  # every rank may save an adapter
    token = _open.set((folder.absolute(), draft))
    try:
        shutil.rmtree(draft, ignore_errors=True)  # a killed save's
        draft.mkdir(parents=True)
        yield draft
        names = _files_in(draft)
        for name in names:
            with (draft / name).open("rb") as file:
                os.fsync(file.fileno())
        with locked(folder):
            _settle(folder)  # a killed save's
            stale = {path.relative_to(folder) for pattern in superseded for path in folder.glob(pattern)}
            _commit(draft, folder, sorted({*names, *stale, *_old_weights(folder, names, variant)}, key=_precedence))
    except OSError as error:
        raise CheckpointError(f"Can't save to {folder}: {error}") from error
    finally:
        _open.reset(token)
        shutil.rmtree(draft, ignore_errors=True)


def remove(folder: str | os.PathLike[str], **options: Any) -> None:
    """`shutil.rmtree` for a checkpoint, of which a kill then leaves nothing that would load."""
    with contextlib.suppress(OSError):  # `rmtree` reports it, if it is asked to
        for name in sorted(filter(_precedence, _files_in(Path(folder))), key=_precedence, reverse=True):
            Path(folder, name).unlink()
    shutil.rmtree(folder, **options)


def _files_in(folder: Path) -> list[Path]:
    return [path.relative_to(folder) for path in folder.rglob("*") if not path.is_dir()]


def _precedence(name: Path) -> int:
    return next((level for level, pattern in enumerate(_KEY_FILES, 1) if pattern.fullmatch(name.name)), 0)


def _old_weights(folder: Path, names: Collection[Path], variant: str | None) -> Iterator[Path]:
    """A single file would hide new shards, and old shards would be left to fill the disk."""
    stem, index = map(re.escape, weight_files(variant))
    shard = r"((-b)?-\d+-of-\d+)?"  # releases up to 0.2 put "-b" in the names of every second save
    for pattern in (rf"{stem}{shard}\.safetensors|{index}", rf"pytorch_model{shard}\.bin(\.index\.json)?"):
        for parent in {name.parent for name in names if re.fullmatch(pattern, name.name)}:
            yield from (parent / old.name for old in (folder / parent).glob("*") if re.fullmatch(pattern, old.name))


def _commit(draft: Path, folder: Path, names: list[Path]) -> None:
    """Each of `names` gets the draft's file, or goes if the draft has none."""
    switch = folder / _SWITCH
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
    try:
        if any((folder / name).exists() for name in names) and _make_links(folder, names):
            draft.replace(switch / "new")
            for name in names:
                (switch / "links" / name).replace(folder / name)
            (switch / "next").replace(switch / "current")
        else:
            old = [(folder / name, switch / "aside" / name) for name in reversed(names)]
            _rename_in_order([*old, *((draft / name, folder / name) for name in names)])
    finally:
        _settle(folder)


def _rename_in_order(moves: list[tuple[Path, Path]]) -> None:
    """An error takes them all back. A kill in between leaves a folder without its key files, which refuses to load."""
    with contextlib.ExitStack() as undo:
        for source, target in moves:
            if source.exists():
                source.replace(target)
                undo.callback(target.replace, source)
        undo.pop_all()


def _make_links(folder: Path, names: list[Path]) -> bool:
    """Prepares the switch without touching the checkpoint. False on a file system that has no links."""
    switch = folder / _SWITCH
    for name in names:
        for side in ("old", "links", "aside"):
            (switch / side / name).parent.mkdir(parents=True, exist_ok=True)
    try:
        for name in names:
            if (folder / name).exists():
                (switch / "old" / name).hardlink_to((folder / name).resolve())
            (switch / "links" / name).symlink_to(_through_current(name))
        (switch / "next").symlink_to("new")
        (switch / "current").symlink_to("old")
    except OSError:
        return False
    return True


def _through_current(name: Path) -> Path:
    return Path(*[".."] * (len(name.parts) - 1), _SWITCH, "current", name)


def _settle(folder: Path) -> None:
    """Turns the links back into files: those of the checkpoint that is current, be it the old or the new."""
    switch = folder / _SWITCH
    if not switch.exists():
        return
    for name in {*_files_in(switch / "old"), *_files_in(switch / "new")}:
        if (folder / name).is_symlink() and (folder / name).readlink() == _through_current(name):
            if (folder / name).exists():
                (switch / "current" / name).replace(folder / name)
            else:
                (folder / name).unlink()
    shutil.rmtree(switch)
