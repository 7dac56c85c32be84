"""One node's facts, as plain data that names no person, host, address or path."""

import contextlib
import os
import platform
import re
import shutil
from importlib import metadata
from pathlib import Path
from typing import TypedDict

import psutil
import torch

from hf_dsplugin.machine.builds import Build, nccl_build, torch_build
from hf_dsplugin.machine.gpus import Driver, Gpu, driver, visible_gpus
from hf_dsplugin.machine.privacy import scrub

_PACKAGES = ("hf-dsplugin", "transformers", "accelerate", "triton", "bitsandbytes")
_SETTINGS = ("NCCL_", "GLOO_", "TORCH_NCCL_", "CUDA_VISIBLE_DEVICES")
_NOT_SETTINGS = ("NCCL_DEBUG", "NCCL_VERSION")  # container images set the second
_NUMBERS = re.compile(r"(-?\d{1,10}(,|$))*")  # a longer one may be a machine's or a job's id
_NAMES_NOTHING = re.compile(r"NCCL_(\w+_LEVEL|ALGO|PROTO|NET|IB_HCA)|\w+_SOCKET_IFNAME")


class Interface(TypedDict):
    name: str
    megabits: int  # 0: not reported
    mtu: int


class Node(TypedDict):
    versions: dict[str, str]
    driver: Driver | None
    torch: Build
    torch_cuda: str | None
    nccl: Build | None
    gpus: list[Gpu]
    shared_memory: int | None  # free bytes in /dev/shm
    interfaces: list[Interface]  # those that are up and have an address
    settings: dict[str, str]


def survey() -> Node:
    versions = {"python": platform.python_version(), "system": f"{platform.system()} {platform.machine()}"}
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    gpus = visible_gpus()
    return {
        "versions": versions,
        "driver": driver(),
        "torch": torch_build(),
        "torch_cuda": torch.version.cuda,
        "nccl": nccl_build() if gpus else None,
        "gpus": gpus,
        "shared_memory": shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else None,
        "interfaces": _interfaces(),
        "settings": {name: _shown(name, value) for name, value in transport_settings().items()},
    }


def transport_settings() -> dict[str, str]:
    """The user's own, from NCCL's files and then from the environment, which overrides them."""
    settings: dict[str, str] = {}
    for path in ("/etc/nccl.conf", os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")):
        with contextlib.suppress(OSError):
            settings |= re.findall(r"^(\w+)=(.*)", Path(path).read_text("utf-8-sig", "replace"), re.MULTILINE)
    return {
        name: value
        for name, value in sorted((settings | dict(os.environ)).items())
        if name.startswith(_SETTINGS) and not name.startswith(_NOT_SETTINGS)
    }


def _shown(name: str, value: str) -> str:
    return scrub(value) if _NUMBERS.fullmatch(value) or _NAMES_NOTHING.fullmatch(name) else "<set>"


def _interfaces() -> list[Interface]:
    addresses = psutil.net_if_addrs()
    return [
        {"name": scrub(name), "megabits": state.speed, "mtu": state.mtu}
        for name, state in psutil.net_if_stats().items()
        if state.isup
        and any(entry.netmask and not entry.address.startswith("fe80") for entry in addresses.get(name, ()))
    ]
