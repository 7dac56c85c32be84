"""safetensors reads a tensor's bytes by their address, so it is handed the whole of a sharded one."""

from typing import Any

import safetensors.torch

from hf_dsplugin.integrations.patching import Stock, replace_in_place
from hf_dsplugin.sharding.tensor.sharded import ShardedTensor


def _to_ndarray(stock: Stock, tensor: Any) -> Any:
    return stock(tensor.to_host() if isinstance(tensor, ShardedTensor) else tensor)


replace_in_place(safetensors.torch._to_ndarray, _to_ndarray)
