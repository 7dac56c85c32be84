"""Translates the variables of `srun` and `mpirun` into torchrun's, which we, PyTorch and Accelerate all read."""

import os
import re
import zlib
from dataclasses import dataclass

from hf_dsplugin.distributed.network import LOOPBACK
from hf_dsplugin.errors import SettingError, UnsupportedError

_PORTS = range(20_000, 29_000)  # below torchrun's default, and below those of outgoing connections
_UNSUPPORTED = {  # by the variable that counts their tasks
    "PMI_SIZE": "MPICH, Intel MPI or another PMI launcher",
    "MV2_COMM_WORLD_SIZE": "MVAPICH",
    "JSM_NAMESPACE_SIZE": "jsrun",
    "FLUX_JOB_SIZE": "Flux",
}


@dataclass(frozen=True)
class Task:
    """This process, as its launcher describes it."""

    launcher: str
    rank: int
    size: int
    local_rank: int
    job: str  # the same on all tasks, and on no others nearby
    first_host: str | None  # rank 0's, if the launcher tells


def adopt_variables() -> None:
    """Sets RANK and its fellows, unless they are set. WORLD_SIZE=1 keeps each task a job of its own."""
    if "RANK" in os.environ or os.environ.get("WORLD_SIZE") == "1":
        return
    task = _open_mpi_task() or _slurm_task()  # mpirun may itself start its daemons through srun
    for variable, launcher in _UNSUPPORTED.items():
        if _number(variable, 1) not in (1, task and task.size):
            raise UnsupportedError(
                f"Jobs can't be joined from the variables of {launcher}. Have it start torchrun on each node, "
                "or give each task RANK, LOCAL_RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT."
            )
    if task is None or task.size == 1:
        return
    if (asked := _number("WORLD_SIZE", task.size)) != task.size:
        raise SettingError(f"WORLD_SIZE is {asked}, but {task.launcher} started {task.size} tasks.")
    if not (host := os.environ.get("MASTER_ADDR") or task.first_host):
        raise SettingError(f"{task.launcher} does not say where rank 0 runs. Give every task MASTER_ADDR, its host.")
    port = _number("MASTER_PORT", _PORTS[zlib.crc32(task.job.encode()) % len(_PORTS)])
    os.environ.update(RANK=str(task.rank), WORLD_SIZE=str(task.size), MASTER_ADDR=host, MASTER_PORT=str(port))
    os.environ.setdefault("LOCAL_RANK", str(task.local_rank))


def _open_mpi_task() -> Task | None:
    if not (size := _number("OMPI_COMM_WORLD_SIZE", 0)):
        return None
    rank, local_rank = _number("OMPI_COMM_WORLD_RANK"), _number("OMPI_COMM_WORLD_LOCAL_RANK")
    first_host = LOOPBACK if _number("OMPI_COMM_WORLD_LOCAL_SIZE", 0) == size else None
    return Task("Open MPI", rank, size, local_rank, os.environ.get("PMIX_NAMESPACE", ""), first_host)


def _slurm_task() -> Task | None:
    # A batch script sees SLURM_NTASKS too, and the shell of `srun --pty` a step's size. Each is a single process.
    if not (size := _number("SLURM_STEP_NUM_TASKS", 0)) or "SLURM_PTY_PORT" in os.environ:
        return None
    job = f"{os.environ.get('SLURM_JOB_ID')}.{os.environ.get('SLURM_STEP_ID')}"
    is_one_node = _number("SLURM_STEP_NUM_NODES", _number("SLURM_NNODES", 0)) == 1
    first_host = LOOPBACK if is_one_node else _first_of(os.environ.get("SLURM_STEP_NODELIST", ""))
    return Task("SLURM", _number("SLURM_PROCID"), size, _number("SLURM_LOCALID"), job, first_host)


def _first_of(node_list: str) -> str:
    """Gives "gpu07" for "gpu[07-09,12],cpu1"."""
    return re.sub(r"\[(\d+)[^]]*]", r"\1", node_list).partition(",")[0]


def _number(variable: str, default: int | None = None) -> int:
    text = os.environ.get(variable, "")
    if text.isdecimal():
        return int(text)
    if text or default is None:
        raise SettingError(f"The launcher's {variable} must be a number, not {text!r}.")
    return default
