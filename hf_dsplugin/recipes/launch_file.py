"""The text of a commented `ds_infer.yaml`."""

import json
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hf_dsplugin.recipes.fitting import Fit
from hf_dsplugin.recipes.hardware import Hardware
from hf_dsplugin.settings import Settings, role_for
from hf_dsplugin.sharding.memory import size_text

_WIDTH = 110


@dataclass(frozen=True)
class Place:
    """Where a node stands among several."""

    node: int
    address: str  # of the first
    port: int


def summary(name: str, fit: Fit) -> str:
    weights = max(need.resident for need in fit.needs)
    if place := fit.settings.offload:
        return f"{name} on {fit.hardware}: with offload={place}, a rank needs {size_text(weights)} to stream weights."
    return f"{name} on {fit.hardware}: a rank holds up to {size_text(weights)} of weights."


def render(hardware: Hardware, settings: Settings, place: Place, remarks: Sequence[str]) -> str:
    return "".join(
        f"{line}\n" for line in (*_comments(remarks), *_ranks(hardware, place), *_layout(hardware, settings))
    )


def _comments(remarks: Sequence[str]) -> Iterator[str]:
    for remark in remarks:
        # Whatever a name or a key holds, it must not end the comment, nor be a character that YAML forbids.
        printable = "".join(character if character.isprintable() else " " for character in remark)
        yield from textwrap.wrap(
            printable,
            _WIDTH,
            initial_indent="# ",
            subsequent_indent="#     ",
            break_long_words=False,
            break_on_hyphens=False,
        )


def _ranks(hardware: Hardware, place: Place) -> Iterator[str]:
    if hardware.ranks == 1:
        yield 'distributed_type: "NO" # one process; MULTI_GPU starts several'
    else:
        yield "distributed_type: MULTI_GPU # also without GPUs: MULTI_CPU would start a single process"
    yield f"num_processes: {hardware.ranks} # on all nodes together"
    if hardware.nodes > 1:
        yield f"num_machines: {hardware.nodes}"
        yield f"machine_rank: {place.node} # this node's number, from 0"
        yield f"main_process_ip: {json.dumps(place.address)} # node 0, as the others reach it"
        yield f"main_process_port: {place.port}"


def _layout(hardware: Hardware, settings: Settings) -> Iterator[str]:
    yield "parallelism_config:"
    if settings.tp_size == "auto":
        yield "  # Without parallelism_config_tp_size, a load takes the fewest ranks that fit for each copy."
    else:
        yield f"  parallelism_config_tp_size: {settings.tp_size} # ranks that split each layer"
        if (replicas := hardware.ranks // settings.tp_size) > 1 and settings.zero_stage == 3:
            yield f"  parallelism_config_dp_shard_size: {replicas} # replicas that hold one copy between them (ZeRO-3)"
        elif replicas > 1:
            yield f"  parallelism_config_dp_replicate_size: {replicas} # copies, each for requests of its own"
    yield "  # Turns the plugin on, and carries its other settings, with commas between them: quantization=int8, nf4 or"
    yield "  # fp4; zero_stage=3; offload=cpu or disk; max_memory=22GiB; timeout=600; fast=false."
    yield f"  role: {json.dumps(role_for(settings))}"
