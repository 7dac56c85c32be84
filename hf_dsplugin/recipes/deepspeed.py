"""Translates a DeepSpeed config into our settings, and accounts for every key of it."""

import difflib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import hjson

from hf_dsplugin.errors import SettingError, unknown_name
from hf_dsplugin.recipes.deepspeed_keys import ALIASES, REMARKS
from hf_dsplugin.recipes.files import read_text

_TP_SIZES = ("mp_size", *(f"tensor_parallel.{key}" for key in ("tp_size", "autotp_size", "tp.tp_size")))
_STAGE, _DEVICE = "zero_optimization.stage", "zero_optimization.offload_param.device"
_OLD_OFFLOAD = ("zero_optimization.cpu_offload_param", "zero_optimization.cpu_offload_params")
_QUANTIZERS = tuple(
    f"{section}.{method}"
    for section in ("weight_quantization", "quant.weight")
    for method in ("quantized_initialization", "post_init_quant")
)
_SWITCHES = ("tensor_parallel.enabled", "fp16.enabled", "bf16.enabled", "quant.enabled", "quant.weight.enabled")
_BITS = "quant.weight.num_bits"
_LEAVES = (*_TP_SIZES, _STAGE, _DEVICE, *_OLD_OFFLOAD, *_QUANTIZERS, *_SWITCHES, _BITS, "dtype", "max_out_tokens")
_DTYPES = {
    **dict.fromkeys(("fp16", "float16", "half"), "float16"),
    **dict.fromkeys(("bf16", "bfloat16", "bfloat"), "bfloat16"),
    **dict.fromkeys(("fp32", "float32", "float"), "float32"),
    "int8": "int8",
}
_OTHER_FILES = {  # by a key that they have, and DeepSpeed's has not
    "model_type": "a model's config, not DeepSpeed's.",
    "distributed_type": "a launch file of Accelerate, not DeepSpeed's config. Name its deepspeed_config_file, or give "
    "its settings as options, such as --zero-stage 3 --offload cpu.",
}
_OPTIONS = {  # for the keys whose "auto" TrainingArguments does not fill
    **dict.fromkeys(_TP_SIZES, "--tp-size"),
    **dict.fromkeys((_DEVICE, *_OLD_OFFLOAD), "--offload"),
    _STAGE: "--zero-stage",
    "dtype": "--dtype",
    "max_out_tokens": "--context-length",
}
_FORMATS = {8: "int8", 4: "nf4"}
_MISSPELT = 0.8  # a key less like a known one than this may come from another release of DeepSpeed


@dataclass
class Translation:
    values: dict[str, Any] = field(default_factory=dict)  # our settings, and "dtype" and "context" for the planner
    translated: dict[str, str] = field(default_factory=dict)  # by key
    in_script: dict[str, str] = field(default_factory=dict)
    no_equivalent: dict[str, str] = field(default_factory=dict)

    def lines(self) -> Iterator[str]:
        lists = {
            "Translated": self.translated,
            "Belongs in your script": self.in_script,
            "No equivalent": self.no_equivalent,
        }
        for title, remarks in lists.items():
            if remarks:
                yield f"{title}:"
            for remark in dict.fromkeys(remarks.values()):
                yield f"  {', '.join(key for key in remarks if remarks[key] == remark)}: {remark}"


def translate(path: Path) -> Translation:
    text = read_text(path)
    try:
        document = hjson.loads(text, object_pairs_hook=_without_duplicates)  # like DeepSpeed, it allows comments
        if not isinstance(document, dict) or not (document or "{" in text):
            raise SettingError("A DeepSpeed config is a JSON object.")
        for key, kind in _OTHER_FILES.items():
            if key in document:  # Hjson reads even YAML, whose settings would be dropped
                raise SettingError(f"This is {kind}")
        return _Translator(dict(_flatten(document))).result
    except (ValueError, IndexError, OverflowError, RecursionError) as error:
        raise SettingError(f"{path} is not valid JSON: {error}.") from None
    except SettingError as error:
        raise SettingError(f"{path}: {error}") from None


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    section: dict[str, Any] = {}
    for key, value in pairs:
        if key.lower() in section:
            raise SettingError(f"The key {key!r} appears twice.")
        section[key.lower()] = value.lower() if isinstance(value, str) else value
    return section


def _flatten(section: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    known = {key.removeprefix(prefix).partition(".")[0] for key in (*_LEAVES, *REMARKS) if key.startswith(prefix)}
    for name, value in section.items():
        if not prefix and name in ALIASES:
            if ALIASES[name] in section:
                raise SettingError(f"{name!r} and {ALIASES[name]!r} are the same key.")
            name = ALIASES[name]
        key = prefix + name
        if name not in known and (nearest := difflib.get_close_matches(name, known, 1, _MISSPELT)):
            raise unknown_name("key", key, [prefix + nearest[0]])
        if name not in known or key in _LEAVES or key in REMARKS:
            yield key, value
        elif isinstance(value, dict):
            yield from _flatten(value, f"{key}.")
        elif value is not None:
            raise SettingError(f"{key} must be an object, not {json.dumps(value)}.")


class _Translator:
    def __init__(self, config: dict[str, Any]) -> None:
        self._config, self._sources = config, dict[str, str]()
        self.result = result = Translation()
        self._tensor_parallel()
        self._zero()
        self._precision()
        if context := self._number("max_out_tokens"):
            self._set("max_out_tokens", "context", context, f"{context:,} tokens to plan for; no call is held to that")
        for key, value in config.items():
            if key in result.translated or key in result.in_script or key in result.no_equivalent:
                continue
            if remark := REMARKS.get(key):
                (result.in_script if remark.in_script else result.no_equivalent)[key] = remark.text
            elif key not in _LEAVES:
                result.no_equivalent[key] = "not a key of DeepSpeed 0.20"
            elif value == "auto" and key in _OPTIONS:
                result.no_equivalent[key] = f'"auto" names no value; {_OPTIONS[key]} sets it'
            elif value == "auto":
                result.in_script[key] = '"auto" leaves it to TrainingArguments'
            else:
                result.translated[key] = "needs no setting"

    def _tensor_parallel(self) -> None:
        for key in _TP_SIZES:
            if (size := self._number(key)) and self._switch("tensor_parallel.enabled", default=True):
                self._set(key, "tp_size", size)

    def _zero(self) -> None:
        stage = self._choice(_STAGE, (0, 1, 2, 3))
        if stage == 3:
            self._set(_STAGE, "zero_stage", 3)
        elif stage:
            self.result.no_equivalent[_STAGE] = f"there is no stage {stage}; --zero-stage 3 partitions weights as well"
        places = {key: "cpu" for key in _OLD_OFFLOAD if self._switch(key)}
        if (device := self._choice(_DEVICE, ("none", "cpu", "nvme"))) in ("cpu", "nvme"):
            places[_DEVICE] = "disk" if device == "nvme" else "cpu"
        for key, place in places.items():
            if stage == 3:
                self._set(key, "offload", place)
            else:
                self.result.no_equivalent[key] = f"DeepSpeed ignores it below stage 3; --offload {place} asks for it"

    def _precision(self) -> None:
        dtypes = {f"{name}.enabled": _DTYPES[name] for name in ("fp16", "bf16") if self._switch(f"{name}.enabled")}
        if named := self._choice("dtype", (*_DTYPES, *(f"torch.{name}" for name in _DTYPES))):
            dtypes["dtype"] = _DTYPES[named.removeprefix("torch.")]
        bits = {"dtype": self._config.get(_BITS, 8)} if dtypes.get("dtype") == "int8" else {}
        for key, dtype in dtypes.items():
            if dtype != "int8":
                self._set(key, "dtype", dtype)
                del self.result.translated[key]
                self.result.in_script[key] = f'from_pretrained(..., dtype="{dtype}")'

        enabled = self._switch("quant.enabled", default=True) and self._switch("quant.weight.enabled", default=True)
        for key in _QUANTIZERS:
            if (method := self._config.get(key)) and (enabled or not key.startswith("quant.")):
                bits[key] = _bits_of(key, method)
        for key, count in bits.items():
            if type(count) is not int or count not in _FORMATS:
                raise SettingError(f"{key} asks for {json.dumps(count)} bits, and weights can have 8 or 4.")
            remark = f"quantization={_FORMATS[count]}, in bitsandbytes' format and for every linear layer but the head"
            self._set(key, "quantization", _FORMATS[count], remark)
        if _BITS in self._config and not bits:
            self.result.no_equivalent[_BITS] = 'DeepSpeed ignores it without "dtype": "int8"; see --quantization'

    def _set(self, key: str, name: str, value: Any, remark: str = "") -> None:
        other = self._sources.setdefault(name, key)
        if self.result.values.setdefault(name, value) != value:
            raise SettingError(f"{key} makes {name} {value}, but {other} makes it {self.result.values[name]}.")
        self.result.translated[key] = remark or f"{name}={value}"

    def _choice(self, key: str, choices: tuple[Any, ...]) -> Any:
        if (value := self._config.get(key)) in (None, "auto"):
            return None
        if value not in choices or type(value) is not type(choices[0]):
            listed = ", ".join(json.dumps(choice) for choice in choices if not str(choice).startswith("torch."))
            raise SettingError(f"{key} must be one of {listed}, not {json.dumps(value)}.")
        return value

    def _switch(self, key: str, default: bool = False) -> bool:
        value = self._choice(key, (True, False))
        return default if value is None else value

    def _number(self, key: str) -> int | None:
        if (value := self._config.get(key)) in (None, "auto"):
            return None
        if type(value) is not int or value < 0:
            raise SettingError(f"{key} must be a whole number, not {json.dumps(value)}.")
        return value


def _bits_of(key: str, method: Any) -> Any:
    """A method has its `num_bits`, or one for each kind of layer."""
    layers = [method] if not isinstance(method, dict) or "num_bits" in method else list(method.values())
    counts = [layer.get("num_bits") if isinstance(layer, dict) else None for layer in layers]
    if None in counts or any(count != counts[0] for count in counts):
        raise SettingError(f"{key} needs a num_bits, and the same one for all layers.")
    return counts[0]
