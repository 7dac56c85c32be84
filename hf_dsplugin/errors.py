"""The errors that this package raises.

None derives from ValueError, RuntimeError, TypeError or OSError: `pipeline` answers those by loading the model
again in fp32.
"""

import difflib
from collections.abc import Iterable


class DSPluginError(Exception):
    """The base of every error that hf_dsplugin raises."""


class SettingError(DSPluginError):
    """A setting is unknown, has a wrong value or contradicts another."""


class UnsupportedError(DSPluginError):
    """What was asked for is valid, but can't be done on this model or layout."""


class CheckpointError(DSPluginError):
    """A checkpoint's files are unreadable or don't match the model."""


class DoesNotFitError(DSPluginError):
    """The weights exceed a rank's memory budget."""


class RequestError(DSPluginError):
    """The arguments of a call can't be served."""


class DisagreementError(DSPluginError):
    """Ranks were given different values for something that they must share."""


class RankError(DSPluginError):
    """Another rank failed, left or kept this one waiting too long."""


def unknown_name(kind: str, name: str, known: Iterable[str]) -> SettingError:
    """The error for a misspelt name, with the nearest right one."""
    known = list(known)
    nearest = difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.5)
    hint = f"Did you mean {nearest[0]!r}?" if nearest else f"Known: {', '.join(known)}."
    return SettingError(f"Unknown {kind} {name!r}. {hint}")
