from hf_dsplugin.sharding.scope import Scope, current_scope, entering, set_scope

__all__ = ["Scope", "current_scope", "entering", "set_scope"]
