"""The plugin's settings: their validation, and how a `ds_infer.yaml` launch file spells them."""

import contextlib
import math
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import psutil
import yaml
from accelerate.utils import convert_file_size_to_int

from hf_dsplugin.errors import SettingError, unknown_name

LAUNCH_FILE = "ds_infer.yaml"
MAX_FILE_BYTES = 1 << 20
QUANTIZATIONS = ("int8", "nf4", "fp4")

_MARKER = "dsplugin"
_MARKER_AS_TYPED = re.compile(r"ds[-_ ]?plug", re.IGNORECASE)  # a near miss is refused, not taken for a stock job
_FILE_FLAGS = ("--config_file", "--config-file")
_READ_ERRORS = (OSError, ValueError, RecursionError, yaml.YAMLError, SettingError)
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
    "timeout": ("a positive number of seconds", lambda v: type(v) in (int, float, DefaultTimeout) and 0 < v < math.inf),
    "fast": ("True or False", lambda v: type(v) is bool),
    "quantization": (f"None or one of {', '.join(QUANTIZATIONS)}", lambda v: v in (None, *QUANTIZATIONS)),
}


class DefaultTimeout(int):
    """A timeout that the user did not choose. It yields to `InitProcessGroupKwargs` and `ddp_timeout`."""


@dataclass(frozen=True)
class Settings:
    tp_size: int | Literal["auto"] = "auto"
    zero_stage: int = 0
    offload: str | None = None
    max_memory: int | str | None = None
    timeout: float = DefaultTimeout(600)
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
    with _blaming(path):
        document = _read_document(Path(path))
        values = _combine(*_sizes_and_role(document), document.get("num_processes"))
        Settings.parse(values)
    return values


def role_for(settings: Settings) -> str:
    """The `role` that carries the settings which differ from their defaults. `tp_size` has a key of its own."""
    defaults = vars(Settings(tp_size=settings.tp_size))
    changed = ",".join(f"{name}={value}" for name, value in vars(settings).items() if value != defaults[name])
    return f"{_MARKER}:{changed}" if changed else _MARKER


def launched_with_plugin() -> bool:
    """Whether `accelerate launch` started this process from a launch file that names the plugin."""
    return _role_from_launcher() is not None or _own_launch_file() is not None


def read_launcher_settings() -> dict[str, Any]:
    """The settings that `accelerate launch` handed to this process.

    The environment has the last word, as the launcher's flags override its file. But it shows no misspelt key, gives
    an absent size as 1, and holds no sizes at all for a single process or after `--multi_gpu`.
    """
    sizes: dict[str, Any] = {}
    role = _MARKER
    if path := _own_launch_file():
        with _blaming(path):
            sizes, role = _sizes_and_role(_read_document(path))
    for key, axis in _SIZES.items():
        if (text := os.environ.get(key.upper())) and (text != "1" or axis in sizes):
            sizes[axis] = int(text) if text.isdecimal() else text
    return _combine(sizes, _role_from_launcher() or role, int(os.environ.get("WORLD_SIZE", 1)))


def _role_from_launcher() -> str | None:
    role = os.environ.get("ROLE_NAME", "")
    return role if _MARKER_AS_TYPED.match(role.strip()) else None


def _own_launch_file() -> Path | None:
    """The launcher's file, if it names the plugin. Any other is none of our business, whatever it holds."""
    if "ACCELERATE_MIXED_PRECISION" not in os.environ:
        return None
    with contextlib.suppress(psutil.Error, *_READ_ERRORS):
        if path := _launcher_file():
            root = yaml.compose(_read_bytes(path), yaml.SafeLoader)  # which still has every copy of a repeated key
            entries = root.value if isinstance(root, yaml.MappingNode) else []
            sections = [yaml.serialize(section) for key, section in entries if key.value == "parallelism_config"]
            if _role_from_launcher() or _MARKER_AS_TYPED.search(str(sections)):
                return path
    return None


def _launcher_file() -> Path | None:
    """Accelerate puts the file's path in no variable, so it comes from the parent's command line."""
    launcher = psutil.Process(os.getppid())
    words, own = launcher.cmdline(), list(sys.orig_argv)
    while words and own and words[-1] == own.pop():  # the script may have a --config_file of its own
        words.pop()
    words = [part for word in words for part in (word.split("=", 1) if word.startswith("--") else [word])]
    return next((Path(launcher.cwd(), path) for flag, path in pairwise(words) if flag in _FILE_FLAGS), None)


@contextlib.contextmanager
def _blaming(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except _READ_ERRORS as error:
        raise SettingError(f"{path}: {error}") from None


class _RefusingRepeats(yaml.SafeLoader):
    """PyYAML, and so Accelerate, would keep a repeated key's last value and drop the others."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        lines: dict[str, int] = {}
        for key, _ in node.value:
            name, line = str(key.value), key.start_mark.line + 1
            if name in lines:
                raise SettingError(f"{name} is repeated, on lines {lines[name]} and {line}. Keep one.")
            lines[name] = line
        return super().construct_mapping(node, deep)


def _read_bytes(path: Path) -> bytes:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise SettingError(f"A launch file may have at most {MAX_FILE_BYTES} bytes.")
    return path.read_bytes()


def _read_document(path: Path) -> dict[Any, Any]:
    document = yaml.load(_read_bytes(path), _RefusingRepeats)
    if not isinstance(document, dict) or not isinstance(section := document.get("parallelism_config") or {}, dict):
        raise SettingError("The file, and `parallelism_config` in it, must hold `key: value` lines.")
    return document | {"parallelism_config": section}


def _sizes_and_role(document: Mapping[Any, Any]) -> tuple[dict[str, Any], str]:
    from accelerate.commands.config.config_args import ClusterConfig  # not public, so no import may depend on it

    section = document["parallelism_config"]
    _refuse_unknown_keys(document, [field.name for field in fields(ClusterConfig)])
    _refuse_unknown_keys(section, [*_SIZES, "role"])
    ranks, kind = document.get("num_processes"), document.get("distributed_type")
    for key, value in {**section, "num_processes": ranks}.items():
        if isinstance(value, list | dict):
            raise SettingError(f"{key} takes a single value, not a {type(value).__name__}.")
    if kind in ("MULTI_CPU", "NO") and type(ranks) is int and ranks > 1:
        raise SettingError(f"distributed_type {kind} starts one process, not {ranks}. Write MULTI_GPU, also for CPUs.")
    sizes = {_SIZES[key]: size for key, size in section.items() if key in _SIZES}
    return sizes, str(section.get("role", _MARKER) or "")


def _refuse_unknown_keys(mapping: Mapping[Any, Any], known: list[str]) -> None:
    for key in mapping:
        if key in known:
            continue
        if key == "role" or key in _SIZES:
            raise SettingError(f"{key} belongs under parallelism_config: indent it.")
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
    if "tp" in sizes or described > 1:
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
        except _READ_ERRORS:
            value = text
        if values.setdefault(name, value) != value:
            raise SettingError(f"role sets {name}={text}, but the file also makes it {values[name]}.")
    return values
