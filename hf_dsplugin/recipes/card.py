"""The plugin's section of a model card."""

import contextlib
import json
import logging
import re
from collections.abc import Iterator
from typing import Any

import yaml
from huggingface_hub import ModelCard
from huggingface_hub.repocard import logger as card_logger
from markdown_it import MarkdownIt
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING

from hf_dsplugin.errors import DoesNotFitError, SettingError, UnsupportedError
from hf_dsplugin.recipes.files import BOM
from hf_dsplugin.recipes.fitting import Fit
from hf_dsplugin.recipes.hardware import Hardware
from hf_dsplugin.settings import LAUNCH_FILE, Settings

START, END = "<!-- hf_dsplugin:start -->", "<!-- hf_dsplugin:end -->"

# Smallest in all first.
_CARDS = ((1, 8), (1, 16), (1, 24), (1, 48), (2, 24), (1, 80), (4, 24), (2, 80), (4, 48), (4, 80), (8, 80), (8, 141))
COMMON_HARDWARE = [Hardware((gigabytes * 10**9,) * count) for count, gigabytes in _CARDS]


def auto_class_of(model: Any) -> str:
    """The card's script generates text from text."""
    classes = {
        "AutoModelForCausalLM": MODEL_FOR_CAUSAL_LM_MAPPING,
        "AutoModelForSeq2SeqLM": MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    }
    for name, mapping in classes.items():
        if mapping.get(type(model.config), None) is type(model):
            return name
    raise UnsupportedError(f"A card is for a language model that generates text, not for {type(model).__name__}.")


def smallest_common_fit(model: Any, asked: Settings) -> Fit:
    candidates = [each for each in COMMON_HARDWARE if asked.tp_size == "auto" or each.ranks == asked.tp_size]
    if not candidates:
        raise SettingError(
            f"Describe the hardware for --tp-size {asked.tp_size}, with --gpus-per-node and --gpu-memory."
        )
    for hardware in candidates:
        if (fit := Fit(model, hardware, asked)).weights_fit and fit.context_fits is not False:
            return fit
    if not fit.weights_fit:
        raise DoesNotFitError(f"The weights don't even fit {hardware}: describe more with --nodes. {fit.advice()}")
    return fit


def section(name: str, model: Any, chosen: Fit, dtype: str) -> str:
    """`chosen` is what the launch file is written for."""
    auto_class = auto_class_of(model)
    settings, nodes = chosen.settings, chosen.hardware.nodes
    asks = [f"tp_size={settings.tp_size}"]
    asks += [f"{key}={value}" for key in ("zero_stage", "quantization", "offload") if (value := getattr(settings, key))]
    places = [f" --machine_rank {node} --main_process_ip $NODE0" for node in range(nodes)] if nodes > 1 else [""]
    commands = "\n".join(f"accelerate launch --config_file {LAUNCH_FILE}{place} generate.py" for place in places)
    where = "one line on each node, with the first node's address in `NODE0`" if nodes > 1 else "it"
    dtype_argument = "" if dtype == "auto" else f', dtype="{dtype}"'
    # In JSON's escapes, which are Python's too, no name can end the string or start a line.
    literal = json.dumps(name, ensure_ascii=not name.isprintable())
    return f"""\
{START}
## Run it with hf_dsplugin

hf_dsplugin is a plugin for Transformers and Accelerate that splits a model over GPUs as it loads, in 8 or 4 bits if you
ask. Its memory planner gives these layouts, with the context that fits one sequence, rounded down. They are computed
from the model's config, not measured.

{chr(10).join(_table(model, chosen))}

`{LAUNCH_FILE}`, beside this card, is written for {chosen.hardware}: `{", ".join(asks)}`.
Save this script as `generate.py`:

```python
from transformers import {auto_class}, AutoTokenizer

from hf_dsplugin import DSPlugin

name = {literal}
plugin = DSPlugin()  # takes the launch file's settings
model = {auto_class}.from_pretrained(name, ds_plugin=plugin{dtype_argument})
tokenizer = AutoTokenizer.from_pretrained(name)

inputs = tokenizer("The capital of France is", return_tensors="pt", return_token_type_ids=False)
output = model.generate(**inputs, max_new_tokens=20, do_sample=False)
if plugin.is_main_process:
    print(tokenizer.decode(output[0], skip_special_tokens=True))
```

With both files in the current folder, run {where}:

```sh
{commands}
```

Under another launcher, `DSPlugin.from_pretrained(repo_or_folder)` reads `{LAUNCH_FILE}` from where it is kept.
For other hardware, `hf-dsplugin init` writes a new one.
{END}"""


def _table(model: Any, chosen: Fit) -> Iterator[str]:
    if getattr(model.config, "quantization_config", None):
        columns: dict[str, str | None] = {"as saved, quantized": None}
    else:
        columns = {str(model.dtype).removeprefix("torch."): None, "int8": "int8", "nf4": "nf4"}
    yield f"| GPUs | {' | '.join(columns)} |"
    yield "|---" * (len(columns) + 1) + "|"
    rows: dict[Hardware, list[str]] = {}
    for hardware in sorted(dict.fromkeys([*COMMON_HARDWARE, chosen.hardware]), key=lambda each: sum(each.budgets)):
        cells = [_cell(model, hardware, quantization) for quantization in columns.values()]
        # More of the same says nothing new: a larger machine that only adds replicas, or fits nothing.
        if hardware == chosen.hardware or (cells not in rows.values() and set(cells) != {"no"}):
            rows[hardware] = cells
    for hardware, cells in rows.items():
        yield f"| {hardware} | {' | '.join(cells)} |"


def _cell(model: Any, hardware: Hardware, quantization: str | None) -> str:
    try:
        fit = Fit(model, hardware, Settings(quantization=quantization))
    except UnsupportedError:  # widths that 4-bit blocks don't divide
        return "no"
    if not fit.weights_fit or fit.longest_context == 0:
        return "no"
    layout = f"`tp_size={fit.tp_size}`" + ", `zero_stage=3`" * (fit.settings.zero_stage == 3)
    return f"{layout}, {1 << fit.longest_context.bit_length() - 1:,} tokens" if fit.longest_context else layout


def with_section(content: str, new: str) -> str:
    """The card with `new` in the place of the old section, or at its end. Every other byte stays."""
    with _quietly(card_logger):  # it warns of a card without metadata
        try:
            text = ModelCard(content.removeprefix(BOM), ignore_metadata_errors=True).text
        except (ValueError, TypeError, yaml.YAMLError) as error:
            raise SettingError(f"The card's metadata can't be read: {error}") from None
    metadata = content[: len(content) - len(text)]  # ModelCard would write it anew, without its comments
    newline = "\r\n" if "\r\n" in content else "\n"
    new = new.replace("\n", newline)
    markers = _markers(text)
    if [marker[0] for marker in markers] == [START, END]:
        return metadata + text[: markers[0].start()] + new + text[markers[1].end() :]
    if markers:
        raise SettingError(f"The card must have one {START} line and then one {END} line, or neither.")
    gap = next(count for count in range(3) if not content or (content + newline * count).endswith(newline * 2))
    if not _markers(text + newline * gap + START):
        raise SettingError("The card ends inside a block of code, which would swallow the section. Close it first.")
    return content + newline * gap + new + newline


def _markers(text: str) -> list[re.Match[str]]:
    """Not those in a block of code: there the owner only quotes them."""
    line_starts = [0, *(end.end() for end in re.finditer(r"\r\n?|\n", text))]
    fences = [token.map for token in MarkdownIt().disable("inline").parse(text) if token.type == "fence" and token.map]
    quoted = {start for first, last in fences for start in line_starts[first:last]}
    found = re.finditer(rf"^({START}|{END})(?=[ \t]*\r?$)", text, re.MULTILINE)
    return [marker for marker in found if marker.start() not in quoted]


@contextlib.contextmanager
def _quietly(logger: logging.Logger) -> Iterator[None]:
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled
