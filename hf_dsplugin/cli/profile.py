"""`hf-dsplugin profile`"""

import json
import os
import time
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from transformers import AutoModelForCausalLM

from hf_dsplugin.cli import options
from hf_dsplugin.cli import ranks as own_ranks
from hf_dsplugin.distributed import timeline
from hf_dsplugin.errors import SettingError
from hf_dsplugin.plugin import DSPlugin
from hf_dsplugin.profiling import session
from hf_dsplugin.settings import launched_with_plugin
from hf_dsplugin.sharding.workspace import max_context

_WARM_UP_TOKENS = 4


def profile(
    model: options.Model,
    tp_size: options.TpSize = None,
    ranks: Annotated[int | None, typer.Option(min=1, max=64, help="Without a launcher. Default: --tp-size.")] = None,
    batch_size: options.BatchSize = 1,
    prompt_tokens: Annotated[int, typer.Option(min=2)] = 128,
    new_tokens: Annotated[int, typer.Option(min=2, max=256)] = 32,
    dtype: options.Dtype = "auto",
    quantization: options.Quantization = None,
    zero_stage: options.ZeroStage = None,
    offload: options.Offload = None,
    max_memory: options.MaxMemory = None,
    fast: Annotated[bool, typer.Option(help="--no-fast runs the model's own forward.")] = True,
    trace: Annotated[Path | None, typer.Option(help="For Perfetto. Default: a new profile-TIME.json.gz.")] = None,
    as_json: options.AsJson = False,
) -> None:
    """Load a model and generate, and show where each rank's time goes and what to do about it."""
    asked = options.settings(None, quantization, zero_stage, offload, max_memory) | ({} if fast else {"fast": False})
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # torch's profiler would announce its start and stop
    trace = trace or Path(f"profile-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.json.gz")
    if "RANK" not in os.environ and not launched_with_plugin():
        session.check_trace_path(trace)
        _check_length(empty := options.empty(model, dtype, causal=True), prompt_tokens + new_tokens)
        tp_size = own_ranks.needed(empty, tp_size or _default_tp_size(ranks, zero_stage), asked)
        if (ranks := ranks or tp_size) % tp_size:
            raise SettingError(f"--tp-size {tp_size} must divide --ranks {ranks}.")
        if ranks > 1:
            raise typer.Exit(own_ranks.launch(ranks))
    own_ranks.end_with_launcher()
    launched = int(os.environ.get("WORLD_SIZE", 1))
    if ranks not in (None, launched):
        raise SettingError(f"--ranks is {ranks}, but the launcher started {launched}.")
    tp_size = tp_size or (None if launched_with_plugin() else _default_tp_size(launched, zero_stage))
    plugin = DSPlugin(tp_size, **asked)

    def generate(tokens: int) -> float:
        started = time.perf_counter()
        lengths = {"max_new_tokens": tokens, "max_length": None, "eos_token_id": None, "pad_token_id": 0}
        loaded.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, num_beams=1, **lengths).tolist()
        return time.perf_counter() - started

    with own_ranks.one_error_message(plugin):
        with session.profile(trace, show=False) as report:
            loaded = AutoModelForCausalLM.from_pretrained(model, ds_plugin=plugin, dtype=dtype, trust_remote_code=False)
            _check_length(loaded, prompt_tokens + new_tokens)
            vocabulary, generator = loaded.config.get_text_config().vocab_size, torch.Generator().manual_seed(0)
            ids = torch.randint(vocabulary, (batch_size, prompt_tokens), generator=generator).to(loaded.device)
            with timeline.phase("warm-up"):
                generate(min(new_tokens, _WARM_UP_TOKENS))
            call = {"profiled": generate(new_tokens)}
        call["plain"] = generate(new_tokens)
    if not plugin.is_main_process:
        return
    if as_json:
        print(json.dumps({"model": model, "call_seconds": call, "trace": str(trace)} | report.to_dict(), indent=2))
    else:
        report.show(
            f"The call took {call['profiled'] * 1e3:,.0f} ms, and {call['plain'] * 1e3:,.0f} ms without the profiler.\n"
            f"Open {trace} at https://ui.perfetto.dev."
        )


def _default_tp_size(ranks: int | None, zero_stage: str | None) -> int | None:
    """All the ranks split the model, unless ZeRO-3 is to partition it over them."""
    return 1 if zero_stage == "3" else ranks


def _check_length(model: Any, tokens: int) -> None:
    if tokens > (limit := max_context(model) or tokens):
        raise SettingError(f"--prompt-tokens and --new-tokens make {tokens:,}, and the model takes {limit:,}.")
