"""All ranks' timelines as one file in Chrome's trace format, which Perfetto opens."""

import gzip
import json
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hf_dsplugin.profiling.accounting import Account
from hf_dsplugin.profiling.work import Work


def pack(rank: int, zero: int, account: Account, work: Sequence[Work], on_gpu: bool) -> bytes:
    """One rank's events, to be sent to the rank that writes them."""
    tracks: dict[str, list[Any]] = {"phases": account.phases, "with other ranks": account.dealings}
    for piece in work:
        tracks.setdefault(f"{'stream' if on_gpu else 'thread'} {piece.lane}", []).append(piece)
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "process_name", "pid": rank + 1, "args": {"name": f"rank {rank}"}}
    ]
    for number, (track, spans) in enumerate(tracks.items()):
        place = {"pid": rank + 1, "tid": ((rank + 1) << 16) + number}  # Perfetto takes a thread's id to be unique
        events.append({"ph": "M", "name": "thread_name", "args": {"name": track}} | place)
        reached = zero - 10**18
        for start, end, name, *_ in sorted(spans):
            if end > (start := max(start, reached)):  # it drops a slice that overlaps another of its track
                events.append({"ph": "X", "name": name, "ts": (start - zero) / 1e3, "dur": (end - start) / 1e3} | place)
                reached = end + 2  # more than rounding to microseconds and back can lose
    return zlib.compress(json.dumps(events, separators=(",", ":"))[1:-1].encode(), 1)


def write(path: Path, packed: Sequence[bytes]) -> None:
    text = b'{"traceEvents":[' + b",".join(map(zlib.decompress, packed)) + b"]}"
    path.write_bytes(gzip.compress(text, 4) if path.suffix.lower() == ".gz" else text)
