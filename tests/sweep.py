"""Compares a tiny model of each type in Transformers, split and partitioned, with one stock process.

python -m tests.sweep                 # every causal and seq2seq type; rewrites the table in the docs
python -m tests.sweep gpt2 t5         # only these; prints their rows
"""

import contextlib
import os
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers
from transformers.models.auto import modeling_auto

from hf_dsplugin import DSPlugin
from tests.models import DEVICE, assert_equal, assert_same_weights, save, saved
from tests.ranks import Ranks
from tests.tiny import tiny_config, tiny_model

TABLE = Path(__file__).parent.parent / "docs" / "family-table.md"
KINDS = {
    "causal": (transformers.AutoModelForCausalLM, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "seq2seq": (transformers.AutoModelForSeq2SeqLM, modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES),
    "vision": (transformers.AutoModelForImageTextToText, modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES),
}
LAYOUTS = {"TP=2": (2, {"tp_size": 2}), "TP=3": (3, {"tp_size": 3}), "ZeRO-3": (2, {"tp_size": 1, "zero_stage": 3})}


def tiny_checkpoint(kind, model_type, **changes):
    def write(folder):
        builder = KINDS["vision" if model_type in ("emu3", "mllama") else kind][0]  # their text part is taken from it
        save(tiny_model(builder, tiny_config(model_type, kind == "causal", **changes)), folder)

    return saved(f"{kind}-{model_type}-{changes}", write)


def outputs_of(model, seed):
    """Logits, greedy tokens, and the keys and values that come with them."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(10, 200, (2, 7), generator=generator).to(DEVICE)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if model.main_input_name == "pixel_values" or model.config.model_type.startswith(("blip", "instructblip")):
        side = getattr(model.config, "vision_config", getattr(model.config, "encoder", None)).image_size
        inputs["pixel_values"] = torch.randn(2, 3, side, side, generator=generator).to(DEVICE)
        inputs |= {"qformer_input_ids": ids} if model.config.model_type == "instructblip" else {}
        if model.config.model_type == "vision-encoder-decoder":
            inputs = {"pixel_values": inputs["pixel_values"]}
    decoder = {"decoder_input_ids": ids.flip(1)} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        logits = model(**inputs, **decoder).logits
    output = model.generate(**inputs, max_new_tokens=4, do_sample=False, return_dict_in_generate=True)
    caches = [getattr(value, "self_attention_cache", value) for value in output.values()]
    layers = [layer for cache in caches for layer in getattr(cache, "layers", ())]
    cached = [getattr(layer, name, None) for layer in layers for name in ("keys", "values")]
    return output.sequences, [logits, *(tensor for tensor in cached if tensor is not None)]


def compare(rank, kind, path, settings):
    """The share of the weights that this rank holds. It raises if the rank's results are not stock's."""
    auto_class = KINDS[kind][0]
    model = auto_class.from_pretrained(path, ds_plugin=DSPlugin(timeout=60, **settings))
    oracle = auto_class.from_pretrained(path, ds_plugin=False).to(DEVICE)
    (tokens, tensors), (stock_tokens, stock_tensors) = (outputs_of(each, seed=rank % 2) for each in (model, oracle))
    assert_equal(tokens, stock_tokens)
    for ours, theirs in zip(tensors, stock_tensors, strict=True):
        spread = theirs.std().nan_to_num(1).item() if theirs.numel() > 1 else 1
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-3 * spread)
    model.save_pretrained(copy := f"{path}-saved")
    assert_same_weights(type(oracle).from_pretrained(copy, ds_plugin=False).to(DEVICE), oracle)
    return model.get_memory_footprint(return_buffers=False) / oracle.get_memory_footprint(return_buffers=False)


def _quietly():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()


def _verdict(rank, **case):
    _quietly()
    try:
        return compare(rank, **case)
    except Exception as error:  # a rank may hear of another's refusal before it comes to its own
        return "refused" if "UnsupportedError" in repr(error) else traceback.format_exc()


def _row(pools, kind, model_type, **changes):
    try:
        path = tiny_checkpoint(kind, model_type, **changes)
        oracle, report = KINDS[kind][0].from_pretrained(path, output_loading_info=True)
        if report["missing_keys"] or not outputs_of(oracle.to(DEVICE), 0)[1][0].isfinite().all():
            return None
    except Exception:
        return None
    row = {}
    for layout, (size, settings) in LAYOUTS.items():
        verdicts = pools[size].run(_verdict, kind=kind, path=path, settings=settings)
        if failures := [verdict for verdict in verdicts if isinstance(verdict, str) and verdict != "refused"]:
            print(model_type, changes, layout, min(failures, key=lambda text: "RankError" in text), file=sys.stderr)
        row[layout] = "WRONG" if failures else "refused" if "refused" in verdicts else f"{max(verdicts):.0%}"
    return row


@contextlib.contextmanager
def rank_pools():
    _quietly()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TEST_CHECKPOINTS"] = folder
        with Ranks(2) as two, Ranks(3) as three:
            yield {2: two, 3: three}


def _section(kind, rows):
    ran = {name: row for name, row in rows.items() if row}
    passed = Counter(layout for row in ran.values() for layout, cell in row.items() if cell.endswith("%"))
    counts = ", ".join(f"{passed[layout]} under {layout}" for layout in LAYOUTS)
    yield f"\n## {kind.capitalize()}\n"
    yield f"Of {len(rows)} types, stock runs the tiny model of {len(ran)}. Of those, these pass: {counts}.\n"
    yield f"| Type | {' | '.join(LAYOUTS)} |\n|---|---|---|---|"
    yield from (f"| {name} | {' | '.join(row.values())} |" for name, row in ran.items())
    yield f"\nNot compared: {', '.join(name for name in rows if name not in ran)}."


def main(only):
    lines = [
        "# Table of families\n",
        f"Written by `python -m tests.sweep`, with transformers {transformers.__version__}, on {DEVICE.upper()} ranks. "
        "A percentage is a pass, and the largest share of the weights that a rank holds; ZeRO-3 is over two ranks. "
        "[Families](families.md#the-sweep) gives the method.",
    ]
    with rank_pools() as pools:
        for kind, (_, types) in KINDS.items():
            rows = {}
            for model_type in (name for name in types if not only or name in only or kind in only):
                rows[model_type] = _row(pools, kind, model_type)
                print(kind, model_type, *(rows[model_type] or {0: "not compared"}).values(), flush=True)
            lines += _section(kind, rows)
    if not only:
        TABLE.write_text("\n".join(lines) + "\n")
    return any("WRONG" in line for line in lines)


if __name__ == "__main__":
    from tests import sweep  # under its own name, by which the ranks find its functions

    sys.exit(sweep.main(sys.argv[1:]))
