"""`hf-dsplugin init`"""

import re
import shlex
import socket
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from hf_dsplugin.cli import options
from hf_dsplugin.errors import SettingError
from hf_dsplugin.recipes import files, launch_file
from hf_dsplugin.recipes.deepspeed import Translation, translate
from hf_dsplugin.recipes.fitting import Fit, check_tp_size
from hf_dsplugin.settings import LAUNCH_FILE, Settings


def init(
    model: Annotated[
        str | None, typer.Argument(help="A Hub repository or a folder. Optional with --from-deepspeed.")
    ] = None,
    nodes: options.Nodes = 1,
    gpus_per_node: options.GpusPerNode = None,
    gpu_memory: options.GpuMemory = None,
    tp_size: options.TpSize = None,
    quantization: options.Quantization = None,
    zero_stage: options.ZeroStage = None,
    offload: options.Offload = None,
    max_memory: options.MaxMemory = None,
    dtype: options.Dtype = "auto",
    batch_size: options.BatchSize = 1,
    context_length: options.ContextLength = None,
    main_address: Annotated[str | None, typer.Option(help="The first of several nodes. Default: this machine.")] = None,
    main_port: Annotated[int | None, typer.Option(min=1, max=65535, help="Its port. Default: 29500.")] = None,
    from_deepspeed: Annotated[
        Path | None, typer.Option(help="A ds_config.json to translate. Options override it.")
    ] = None,
    output: Annotated[Path, typer.Option(help="The folder to write to.")] = Path(),
    force: options.Force = False,
) -> None:
    """Write a commented ds_infer.yaml for this machine, or one for each node of a described cluster."""
    if model is None and from_deepspeed is None:
        raise SettingError("Name a model, or give --from-deepspeed.")
    if model is None and (batch_size > 1 or context_length):
        raise SettingError("--batch-size and --context-length need a model to plan for.")
    if nodes == 1 and (main_address or main_port):
        raise SettingError("--main-address and --main-port are for several nodes: give --nodes.")
    address = main_address or socket.gethostname()
    if not re.fullmatch(r"[\w.-]+|\[[0-9a-fA-F:]+\]", address, re.ASCII):
        raise SettingError(f"--main-address takes a host name, an IPv4 address or one for IPv6 in [], not {address!r}.")
    if output.suffix.lower() in (".yaml", ".yml") or output.is_file():
        raise SettingError(f"--output takes a folder, not {output}.")

    given = options.settings(tp_size, quantization, zero_stage, offload, max_memory)
    planning = {"dtype": None if dtype == "auto" else dtype, "context": context_length}
    given |= {name: value for name, value in planning.items() if value}
    translation = translate(from_deepspeed) if from_deepspeed else Translation()
    values = translation.values | given
    remarks = [*translation.lines()]
    remarks += [
        f"Overridden by an option: {name}={old}." for name, old in translation.values.items() if values[name] != old
    ]
    dtype, context = values.pop("dtype", "auto"), values.pop("context", None)
    settings = Settings.parse(values)
    hardware = options.hardware(nodes, gpus_per_node, gpu_memory, settings)

    if model is None:
        check_tp_size(hardware, settings)
        summary = f"For {hardware}. No model was named, so nothing says that yours fits."
    else:
        fit = Fit(options.empty(model, dtype), hardware, settings, batch_size, context)
        fit.require(with_context=bool(context_length) or batch_size > 1)
        settings, summary = fit.settings, launch_file.summary(model, fit)
        if fit.longest_context is not None:
            summary += f" At batch {batch_size}, a context of {fit.longest_context:,} tokens fits."
    if dtype != "auto":
        summary += f' A launch file can\'t set the dtype: pass dtype="{dtype}" to from_pretrained.'

    first = launch_file.Place(0, address, main_port or 29500)
    names = [LAUNCH_FILE.replace(".", f".node{node}.") for node in range(nodes)] if nodes > 1 else [LAUNCH_FILE]
    texts = {
        output / name: launch_file.render(
            hardware, settings, replace(first, node=node), [summary, _command(name), *remarks]
        )
        for node, name in enumerate(names)
    }
    if not force:
        files.refuse_to_replace(texts)
    changed = files.write(texts)

    print(*remarks, summary, sep="\n")
    for node, path in enumerate(texts):
        where = f" on node {node}{f' ({address})' * (node == 0)}" * (nodes > 1)
        print(f"{'Wrote' if path in changed else 'Unchanged:'} {path}. Run{where}:\n  {_command(str(path))}")


def _command(path: str) -> str:
    return f"accelerate launch --config_file {shlex.quote(path)} your_script.py"
