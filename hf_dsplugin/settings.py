"""The plugin's settings: their validation, and how a `ds_infer.yaml` launch file spells them."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

import psutil
import yaml
from accelerate.commands.config.config_args import ClusterConfig
from accelerate.utils import convert_file_size_to_int

from hf_dsplugin.errors import SettingError, unknown_name

LAUNCH_FILE = "ds_infer.yaml"
MAX_FILE_BYTES = 1 << 20
QUANTIZATIONS = ("int8", "nf4", "fp4")

_MARKER = "dsplugin"
_FILE_FLAGS = ("--config_file", "--config-file")
_SIZES = {f"parallelism_config_{axis}_size": axis for axis in ("tp", "dp_replicate", "dp_shard", "cp", "sp")}


def parse_size(size: int | str) -> int:
    """Bytes, from a number or from text such as "22GiB"."""
    try:
        # Upper case, or Accelerate would read "24gb" as gigabits.
        return convert_file_size_to_int(size if isinstance(size, int) else size.strip().upper())
    except (ValueError, OverflowError):
        raise SettingError(f"{size!r} is not a size: give bytes, or text such as '22GiB' or '24GB'.") from None


_RULES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "tp_size": ("a positive integer or 'auto'", lambda v: v == "auto" or (type(v) is int and v > 0)),
    "zero_stage": ("0 or 3", lambda v: type(v) is int and v in (0, 3)),
    "offload": ("None, 'cpu' or 'disk'", lambda v: v in (None, "cpu", "disk")),
    "max_memory": ("a positive size", lambda v: v is None or (type(v) in (int, str) and parse_size(v) > 0)),
    "timeout": ("a positive number of seconds", lambda v: type(v) in (int, float) and 0 < v < math.inf),
    "fast": ("True or False", lambda v: type(v) is bool),
    "quantization": (f"None or one of {', '.join(QUANTIZATIONS)}", lambda v: v in (None, *QUANTIZATIONS)),
}


@dataclass(frozen=True)
class Settings:
    tp_size: int | Literal["auto"] = "auto"
    zero_stage: int = 0
    offload: str | None = None
    max_memory: int | str | None = None
    timeout: float = 600
    fast: bool = True
    quantization: str | None = None

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> "Settings":
        for name, value in values.items():
            if name not in _RULES:
                raise unknown_name("setting", name, (field.name for field in fields(cls)))
            expected, accepts = _RULES[name]
            try:
                accepted = accepts(value)
            except SettingError as error:
                raise SettingError(f"{name}: {error}") from None
            if not accepted:
                raise SettingError(f"{name} must be {expected}, not {value!r}.")
        return cls(**values)


def read_launch_file(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The settings in a launch file. Keys that Accelerate would drop in silence are refused."""
    path = Path(path)
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise SettingError(f"A launch file may have at most {MAX_FILE_BYTES} bytes.")
        document = yaml.safe_load(path.read_bytes())
        if not isinstance(document, dict) or not isinstance(section := document.get("parallelism_config", {}), dict):
            raise SettingError("The file, and `parallelism_config` in it, must hold `key: value` lines.")
        _refuse_unknown_keys(document, [field.name for field in fields(ClusterConfig)])
        _refuse_unknown_keys(section, [*_SIZES, "role"])
        sizes = {_SIZES[key]: size for key, size in section.items() if key in _SIZES}
        values = _combine(sizes, str(section.get("role", _MARKER)), document.get("num_processes"))
        Settings.parse(values)
    except (OSError, yaml.YAMLError, SettingError) as error:
        raise SettingError(f"{path}: {error}") from None
    return values


def launched_with_plugin() -> bool:
    """Whether `accelerate launch` started this process from a launch file that names the plugin."""
    return os.environ.get("ROLE_NAME", "").lower().startswith(_MARKER) or _unapplied_file() is not None


def read_launcher_settings() -> dict[str, Any]:
    """The settings that `accelerate launch` handed to this process."""
    if path := _unapplied_file():
        return read_launch_file(path)
    role = _MARKER
    if launched_with_plugin():
        role = os.environ["ROLE_NAME"]
        if path := _launcher_file():
            read_launch_file(path)  # the environment no longer shows a misspelt key
    sizes = {axis: int(os.environ[key.upper()]) for key, axis in _SIZES.items() if key.upper() in os.environ}
    world_size = int(os.environ.get("WORLD_SIZE", 1))
    return _combine(sizes, role, world_size)


def _launcher_file() -> Path | None:
    """Accelerate puts the file's path in no variable, so it comes from the parent's command line."""
    if "ACCELERATE_MIXED_PRECISION" not in os.environ:
        return None
    launcher = psutil.Process(os.getppid())
    words = [part for word in launcher.cmdline() for part in word.split("=", 1)]
    paths = [Path(launcher.cwd(), words[i]) for i in range(1, len(words)) if words[i - 1] in _FILE_FLAGS]
    return paths[0] if paths and paths[0].is_file() else None


def _unapplied_file() -> Path | None:
    """Our launch file, where it describes a single process: Accelerate then hands on none of its settings."""
    if "ROLE_NAME" in os.environ or (path := _launcher_file()) is None:
        return None
    section = yaml.safe_load(path.read_bytes()).get("parallelism_config") or {}
    return path if str(section.get("role")).lower().startswith(_MARKER) else None


def _refuse_unknown_keys(mapping: Mapping[Any, Any], known: list[str]) -> None:
    for key in mapping:
        if key in known:
            continue
        if key in _RULES:
            spelling = "parallelism_config_tp_size: ..." if key == "tp_size" else f'role: "{_MARKER}:{key}=..."'
            raise SettingError(f"Accelerate does not hand on {key!r}. Under parallelism_config, write {spelling}")
        raise unknown_name("key", str(key), known)


def _combine(sizes: Mapping[str, Any], role: str, world_size: int | None) -> dict[str, Any]:
    """Settings from Accelerate's own sizes and from `role`, the one text that it hands to the ranks."""
    for axis, size in sizes.items():
        if type(size) is not int or size < 1 or (axis in ("cp", "sp") and size > 1):
            expected = "1" if axis in ("cp", "sp") else "a positive integer"
            raise SettingError(f"parallelism_config_{axis}_size must be {expected}, not {size!r}.")
    values: dict[str, Any] = {}
    tp_size, described = sizes.get("tp", 1), math.prod(sizes.values())
    if described > tp_size and world_size not in (None, described):
        raise SettingError(f"The sizes in parallelism_config multiply to {described}, but {world_size} ranks run.")
    if described > 1:  # Accelerate reports an absent size as 1
        values["tp_size"] = tp_size
    if sizes.get("dp_shard", 1) > 1:
        values["zero_stage"] = 3

    marker, _, assignments = role.lower().partition(":")
    if marker.strip() != _MARKER:
        raise SettingError(f'role must read "{_MARKER}" or "{_MARKER}:name=value,...", not {role!r}.')
    for assignment in filter(str.strip, assignments.split(",")):
        name, _, text = (part.strip() for part in assignment.partition("="))
        try:
            value = None if text == "none" else yaml.safe_load(text or "''")
        except yaml.YAMLError:
            value = text
        if values.setdefault(name, value) != value:
            raise SettingError(f"role sets {name}={text}, but the file also makes it {values[name]}.")
    return values
