"""The arguments of `from_pretrained` that the plugin can't honour, refused by name."""

from typing import Any

import torch

from hf_dsplugin.errors import SettingError
from hf_dsplugin.settings import Settings

_REFUSED_ARGUMENTS = {
    "state_dict": "it would hold the whole model on every rank",
    "gguf_file": "it loads safetensors and PyTorch checkpoints",
    "max_memory": "pass it to DSPlugin",
    "disable_mmap": "slices of columns are read through a mapping",
    "offload_buffers": "buffers stay on the device",
    **dict.fromkeys(("tp_plan", "tp_size", "distributed_config", "device_mesh"), "pass tp_size to DSPlugin"),
}


def check_arguments(kwargs: dict[str, Any], settings: Settings, device: torch.device) -> None:
    if kwargs.get("offload_folder") and settings.offload != "disk":
        raise SettingError('`offload_folder` needs DSPlugin(offload="disk").')
    for name, reason in _REFUSED_ARGUMENTS.items():
        if kwargs.get(name) not in (None, False):
            raise SettingError(f"`{name}` can't be combined with ds_plugin: {reason}.")
    if kwargs.get("weights_only") is False:
        raise SettingError("weights_only=False can't be combined with ds_plugin: checkpoints are never unpickled.")
    asked = kwargs.get("device_map")
    if isinstance(asked, dict) and list(asked) == [""]:
        asked = asked[""]
    if asked is not None and str(asked) not in ("auto", device.type, str(device), str(device.index)):
        raise SettingError(
            f"device_map={asked!r} can't be combined with ds_plugin, which puts this rank on {device}. "
            "Choose devices with CUDA_VISIBLE_DEVICES; an empty one means the CPU."
        )
