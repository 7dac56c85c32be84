"""A lock on a folder, for ranks that save into it at once. It leaves no file, and a kill releases it."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from hf_dsplugin.distributed.rendezvous import rank_and_size
from hf_dsplugin.distributed.waiting import Missing, wait_outside_call
from hf_dsplugin.settings import Settings

_LOCK = ".save-lock"


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    path = folder / _LOCK
    with contextlib.ExitStack() as held:
        missing = Missing(f"another process that saves to {folder}")
        wait_outside_call(lambda: _try_lock(path, held), lambda: missing, rank_and_size()[0], Settings.timeout)
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def _try_lock(path: Path, held: contextlib.ExitStack) -> bool:
    import fcntl  # Windows has none, and must get as far as its refusal

    with contextlib.ExitStack() as attempt:
        file = attempt.enter_context(path.open("a"))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.path.samestat(os.fstat(file.fileno()), path.stat()):  # its last holder has removed this one
                return False
        except (BlockingIOError, FileNotFoundError):
            return False
        except OSError:  # Lustre, for one, may be mounted without locks, and must still take a lone writer
            pass
        held.push(attempt.pop_all())
    return True
