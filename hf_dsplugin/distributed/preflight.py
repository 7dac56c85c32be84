"""Finds a route that works, before any weight is loaded, and remembers it for these GPUs and versions."""

import contextlib
import hashlib
import json
import logging
import os
import platform
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
from huggingface_hub import constants as hub

from hf_dsplugin.distributed.diagnosis import diagnose
from hf_dsplugin.distributed.routes import Route, routes_for
from hf_dsplugin.distributed.trial import Outcome, Party, try_route
from hf_dsplugin.errors import RankError, SettingError
from hf_dsplugin.machine.builds import nccl_library
from hf_dsplugin.machine.gpus import driver
from hf_dsplugin.machine.node import survey, transport_settings

logger = logging.getLogger("hf_dsplugin")

SWITCH = "HF_DSPLUGIN_PREFLIGHT"


def is_wanted(gpus: int) -> bool:
    mode = os.environ.get(SWITCH, "").strip().lower() or "auto"
    if mode not in ("auto", "always", "off"):
        raise SettingError(f"{SWITCH} must be auto, always or off, not {mode!r}.")
    return mode == "always" or (mode == "auto" and gpus > 1)


def permitted_routes(party: Party) -> tuple[list[Route], str]:
    """Collective. Those that override no rank's own settings, and a remark on any that would."""
    routes = routes_for(torch.device(party.seats[0].device).type)
    own = [name for name in ("NCCL_P2P_DISABLE", "NCCL_P2P_LEVEL") if name in transport_settings()]
    if names := [name for theirs in party.share(own) for name in theirs]:
        permitted = [route for route in routes if not route.environment]
        return permitted, f"Your {names[0]} was left as it is." * (permitted != routes)
    return routes, ""


def choose_route(party: Party, node_of_rank: Sequence[str]) -> Route:
    """Collective. The first route that works for all ranks, with its settings made in this process."""
    routes, remark = permitted_routes(party)
    # NCCL reads its settings once in a process, and the user's own process group may have made it do so.
    too_late = any(party.share(dist.is_initialized() and "nccl" in dist.get_backend_config()))
    layout = [node_of_rank.index(node) for node in node_of_rank]
    record = _record_for([party.share(_identity(party)), layout, [asdict(route) for route in routes], too_late])
    recalled = party.share(_recall(record))
    verdict = recalled[0]
    if any(theirs != verdict for theirs in recalled) or verdict.get("route") not in [route.name for route in routes]:
        verdict, lasts = _find(party, routes, too_late, remark, layout)
        if lasts:
            _remember(record, verdict)
    if verdict["message"] and party.seats[0].rank == 0:
        logger.warning(verdict["message"])
    route = next(route for route in routes if route.name == verdict["route"])
    os.environ.update(route.environment)
    return route


def forget() -> None:
    for record in _folder().glob("*.json"):
        with contextlib.suppress(OSError):
            record.unlink()


def _find(
    party: Party, routes: Sequence[Route], too_late: bool, remark: str, layout: list[int]
) -> tuple[dict[str, str], bool]:
    """The route and the message, and whether they are worth remembering."""
    outcomes: list[Outcome] = []
    taken = None
    for route in routes:
        outcomes.append(outcome := try_route(route, party))
        if not outcome.failure and route.environment and too_late:
            remark = f"{route.name} works, but can't be set once your own process group has started NCCL."
        elif not outcome.failure or outcomes[0].untried:
            taken = route
            break
    if not outcomes[0].failure:
        return {"route": routes[0].name, "message": ""}, True

    surveys = party.share(survey() if party.seats[0].rank in layout else None)
    finding = diagnose(outcomes, taken, [node for node in surveys if node], remark)
    message = f"Preflight: {finding.text} Cure: {finding.cure}"
    if taken is None:
        raise RankError(message)
    if any(outcome.untried for outcome in outcomes):
        return {"route": taken.name, "message": message}, False
    return {"route": taken.name, "message": f"{message} This holds until a reboot or `hf-dsplugin doctor`."}, True


def _identity(party: Party) -> list[Any]:
    """What a pass depends on, on this rank."""
    device = torch.device(party.seats[0].device)
    checks = hashlib.sha256(Path(__file__).with_name("probe.py").read_bytes()).hexdigest()
    facts: list[Any] = [checks, torch.__version__, platform.release(), transport_settings()]
    if device.type == "cuda":
        library = nccl_library()
        nccl = library and [str(library), library.stat().st_size, library.stat().st_mtime_ns]
        facts += [str(torch.cuda.get_device_properties(device).uuid), driver(), nccl]
    return facts


def _folder() -> Path:
    return Path(hub.HF_HOME, "hf_dsplugin", "preflight")


def _record_for(facts: Any) -> Path:
    return _folder() / f"{hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]}.json"


def _recall(record: Path) -> dict[str, str]:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        verdict = json.loads(record.read_bytes())
        if not verdict["message"] or record.stat().st_mtime > psutil.boot_time():  # most cures end in a reboot
            return {"route": verdict["route"], "message": verdict["message"]}
    return {}


def _remember(record: Path, verdict: dict[str, str]) -> None:
    with contextlib.suppress(OSError):  # a read-only home only costs the check again
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(json.dumps(verdict))
