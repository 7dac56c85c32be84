"""Reading and writing users' text files, without losing any."""

import os
import secrets
import shutil
from collections.abc import Mapping
from pathlib import Path

from hf_dsplugin.errors import SettingError

MAX_TEXT_BYTES = 10 << 20
BOM = "\ufeff"


def read_text(path: Path) -> str:
    """As it is: with its line endings, and its BOM if it has one."""
    if not path.is_file():
        raise SettingError(f"{path} {'is not a file' if path.exists() else 'does not exist'}.")
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise SettingError(f"{path} is too large: the limit is {MAX_TEXT_BYTES >> 20} MiB.")
    try:
        return path.read_bytes().decode()
    except UnicodeDecodeError as error:
        raise SettingError(f"{path} is not UTF-8 text: {error}.") from None


def same_text(one: str, other: str) -> bool:
    return one.removeprefix(BOM).splitlines() == other.removeprefix(BOM).splitlines()


def refuse_to_replace(texts: Mapping[Path, str]) -> None:
    for path, text in texts.items():
        if os.path.lexists(path) and not same_text(read_text(path), text):
            raise SettingError(f"{path} exists and differs, so nothing was written. Give --force to replace it.")


def write(texts: Mapping[Path, str]) -> list[Path]:
    """Gives the files that changed. Each is replaced whole or not at all."""
    changed = {
        path: text
        for path, text in texts.items()
        if not (path.is_file() and same_text(path.read_bytes().decode(errors="replace"), text))
    }
    for path, text in changed.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
        try:
            draft.write_bytes(text.encode())
            if path.exists():
                shutil.copymode(path, draft)
            draft.replace(path)  # nor does it write through a link, which in the Hub's cache would spoil a blob
        finally:
            draft.unlink(missing_ok=True)
    return list(changed)
