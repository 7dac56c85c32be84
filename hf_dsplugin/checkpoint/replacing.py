"""Puts a new checkpoint in the place of an old one, so that the folder holds one of them whole at every moment.

Transformers loads `model.safetensors` if it is there, and else the shards that the index names. So new shards go in
beside the old, under other names, and one rename or unlink switches over. The folder's other files are left alone.
"""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from hf_dsplugin.errors import CheckpointError

_DRAFT = ".unfinished-save"


def weight_files(variant: str | None) -> tuple[str, str]:
    """The stem of the weights' files, and the name of their index."""
    tag = f".{variant}" if variant else ""
    return f"model{tag}", f"model.safetensors.index{tag}.json"


@contextlib.contextmanager
def replacing(folder: Path, variant: str | None) -> Iterator[Path]:
    """Gives an empty folder to save into."""
    draft = folder / _DRAFT
    try:
        shutil.rmtree(draft, ignore_errors=True)  # a killed save's
        draft.mkdir(parents=True)
        yield draft
        _commit(draft, folder, *weight_files(variant))
    except OSError as error:
        raise CheckpointError(f"Can't save to {folder}: {error}") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _commit(draft: Path, folder: Path, stem: str, index: str) -> None:
    single, is_shard = f"{stem}.safetensors", re.compile(rf"{re.escape(stem)}(-b)?-\d+-of-\d+\.safetensors").fullmatch
    switch = next((name for name in (single, index) if (draft / name).exists()), None)  # an adapter has neither
    if switch == index and (folder / index).exists():
        _avoid_names_in(folder / index, draft / index, stem)
    names = [path.name for path in draft.iterdir()]
    for name in names:
        with (draft / name).open("rb") as file:
            os.fsync(file.fileno())
    shards, others = [*filter(is_shard, names)], [name for name in names if not is_shard(name) and name != switch]
    (previous := draft / "previous").mkdir()
    for name in (name for name in others if (folder / name).exists()):
        shutil.copy(folder / name, previous)

    try:
        for name in (*shards, *others, *filter(None, [switch])):
            (draft / name).replace(folder / name)
        if switch == index:
            (folder / single).unlink(missing_ok=True)
    except BaseException:
        if switch is None or (draft / switch).exists() or (switch == index and (folder / single).exists()):
            for path in list(previous.iterdir()):  # the old weights still count, so they get their config back
                path.replace(folder / path.name)
        raise
    for path in list(folder.iterdir()) if switch else ():
        if (is_shard(path.name) or path.name == index) and path.name not in names:
            path.unlink()


def _avoid_names_in(old_index: Path, new_index: Path, stem: str) -> None:
    index, in_use = json.loads(new_index.read_text()), old_index.read_bytes()
    shards = set(index["weight_map"].values())
    if any(json.dumps(shard).encode() in in_use for shard in shards):
        other = {shard: shard.replace(stem, f"{stem}-b", 1) for shard in shards}
        for shard in shards:
            new_index.with_name(shard).rename(new_index.with_name(other[shard]))
        index["weight_map"] = {name: other[shard] for name, shard in index["weight_map"].items()}
        new_index.write_text(json.dumps(index, indent=2))
