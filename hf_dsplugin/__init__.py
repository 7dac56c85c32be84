"""Sharded loading and fast generation for Transformers. Importing it gives `from_pretrained` a `ds_plugin` argument."""

from typing import TYPE_CHECKING

from hf_dsplugin import integrations
from hf_dsplugin.errors import DSPluginError

if TYPE_CHECKING:
    from hf_dsplugin.integrations.generate import why_not_fast
    from hf_dsplugin.plugin import DSPlugin
    from hf_dsplugin.profiling.session import profile
    from hf_dsplugin.sharding.families import register_family
    from hf_dsplugin.sharding.tensor.sharded import local_shard
else:  # the same, but a library that lacks a name can't break the import
    DSPlugin = integrations.public("plugin", "DSPlugin")
    local_shard = integrations.public("sharding.tensor.sharded", "local_shard")
    profile = integrations.public("profiling.session", "profile")
    register_family = integrations.public("sharding.families", "register_family")
    why_not_fast = integrations.public("integrations.generate", "why_not_fast")

__all__ = ["DSPlugin", "DSPluginError", "local_shard", "profile", "register_family", "why_not_fast"]

integrations.install()
