"""Sharded loading and fast generation for Transformers. Importing it gives `from_pretrained` a `ds_plugin` argument."""

from hf_dsplugin import integrations
from hf_dsplugin.errors import DSPluginError
from hf_dsplugin.integrations.generate import why_not_fast
from hf_dsplugin.plugin import DSPlugin
from hf_dsplugin.profiling.session import profile
from hf_dsplugin.sharding.families import register_family
from hf_dsplugin.sharding.tensor.sharded import local_shard

__all__ = ["DSPlugin", "DSPluginError", "local_shard", "profile", "register_family", "why_not_fast"]

integrations.install()
