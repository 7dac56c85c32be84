"""Jobs that `srun` or `mpirun` starts, and the timeouts that Accelerate and Trainer take."""

import os
import shutil
import sys
from datetime import timedelta
from unittest.mock import patch

import pytest
import torch.distributed as dist
from accelerate import Accelerator, InitProcessGroupKwargs
from transformers import TrainingArguments

from hf_dsplugin import DSPlugin, DSPluginError
from hf_dsplugin.distributed import launchers
from hf_dsplugin.distributed.world import World
from tests.jobs import Job, chat_model, stock_answer
from tests.models import assert_generates_as_stock, prompts, stock
from tests.ranks import Ranks
from tests.training import loaded

TORCHRUNS = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
BATCH_SCRIPT = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "8", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
SRUN = BATCH_SCRIPT | {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "3", "SLURM_LOCALID": "1"}
SRUN |= {"SLURM_STEP_NUM_NODES": "2", "SLURM_STEP_NODELIST": "r[2-3]gpu[07,12-14],cpu1"}
MPIRUN = {"OMPI_COMM_WORLD_SIZE": "6", "OMPI_COMM_WORLD_RANK": "5", "OMPI_COMM_WORLD_LOCAL_RANK": "2"}


def as_slurm_task(rank, nodes=1):
    """Swaps the variables of a rank of two for srun's."""
    own = {"JOB_ID": os.environ["MASTER_PORT"], "STEP_ID": 0, "STEP_NUM_TASKS": 2, "STEP_NUM_NODES": nodes}
    own |= {"PROCID": rank, "LOCALID": rank % (2 // nodes)}
    os.environ.update({f"SLURM_{name}": str(value) for name, value in own.items()})
    for name in (*TORCHRUNS, "GROUP_RANK"):
        del os.environ[name]


def adopted(environment):
    with patch.dict(os.environ, environment, clear=True):
        launchers.adopt_variables()
        return [os.environ.get(name) for name in TORCHRUNS]


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        (SRUN, ["3", "1", "4", "r2gpu07"]),
        (SRUN | {"SLURM_STEP_NODELIST": "a,b[1-2]"}, ["3", "1", "4", "a"]),
        (SRUN | {"SLURM_STEP_NUM_NODES": "1", "PMI_SIZE": "4"}, ["3", "1", "4", "127.0.0.1"]),
        (SRUN | {"MASTER_ADDR": "mine", "WORLD_SIZE": "4"}, ["3", "1", "4", "mine"]),
        (SRUN | MPIRUN | {"MASTER_ADDR": "mine"}, ["5", "2", "6", "mine"]),
        (MPIRUN | {"OMPI_COMM_WORLD_LOCAL_SIZE": "6"}, ["5", "2", "6", "127.0.0.1"]),
        (SRUN | {"RANK": "9", "WORLD_SIZE": "16"}, ["9", None, "16", None]),  # torchrun under srun
        (SRUN | {"WORLD_SIZE": "1"}, [None, None, "1", None]),
        (SRUN | {"SLURM_PTY_PORT": "4000"}, [None] * 4),
        (SRUN | {"SLURM_STEP_NUM_TASKS": "1"}, [None] * 4),
        (BATCH_SCRIPT, [None] * 4),
    ],
)
def test_a_task_finds_its_place(environment, expected):
    assert adopted(environment)[:4] == expected


def test_the_tasks_of_a_step_share_a_port_that_other_steps_avoid():
    changes = [{}, {"SLURM_PROCID": "0"}, {"SLURM_STEP_ID": "1"}, {"SLURM_JOB_ID": "8"}, {"MASTER_PORT": "1234"}]
    own, same, *others = (adopted(SRUN | change)[-1] for change in changes)
    assert own == same and len({own, *others}) == 4 and others[-1] == "1234"


@pytest.mark.parametrize(
    ("environment", "cause"),
    [
        (MPIRUN, "Open MPI does not say where rank 0 runs.*MASTER_ADDR"),
        (SRUN | {"WORLD_SIZE": "8"}, "WORLD_SIZE is 8, but SLURM started 4"),
        (SRUN | {"SLURM_PROCID": "x"}, "SLURM_PROCID must be a number"),
        ({"PMI_SIZE": "2"}, "MPICH.*torchrun"),
        (SRUN | {"PMI_SIZE": "8"}, "MPICH"),  # its mpirun starts one daemon a node through srun
        ({"FLUX_JOB_SIZE": "2"}, "Flux"),
    ],
)
def test_tasks_that_cannot_be_joined_are_refused(environment, cause):
    with pytest.raises(DSPluginError, match=cause):
        adopted(environment)


def test_windows_is_refused():
    with patch.object(sys, "platform", "win32"), pytest.raises(DSPluginError, match="Windows"):
        World(1)


def _under_srun(rank):
    as_slurm_task(rank)
    plugin = DSPlugin(1, zero_stage=3)
    assert plugin.is_main_process == (rank == 0)
    model = loaded("llama", plugin)
    assert model.get_memory_footprint() < 0.6 * stock("llama").get_memory_footprint()
    assert_generates_as_stock(model, stock("llama"), **prompts(4 + rank), max_new_tokens=3)
    accelerator = Accelerator(ds_plugin=plugin)
    assert (accelerator.process_index, accelerator.local_process_index, accelerator.num_processes) == (rank, rank, 2)


@pytest.mark.gpu
def test_the_tasks_of_srun_make_one_job():
    with Ranks(2) as ranks:
        ranks.run(_under_srun)


@pytest.mark.skipif(not shutil.which("mpirun.openmpi"), reason="Open MPI is not installed")
def test_the_command_under_mpirun():
    mpirun = ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "--mca", "oob_tcp_if_include", "lo", "-n", 2]
    become = "import os, sys; os.execvp(sys.argv[1], sys.argv[1:])"
    command = ["-m", "hf_dsplugin.cli", "generate", chat_model(), "Hello", "--max-new-tokens", 8]
    with Job("-c", become, *mpirun, sys.executable, *command) as job:
        job.succeed()
        assert job.out.splitlines() == [stock_answer("Hello", 8)]


def _ask_for_a_timeout(rank, way, loads_first, folder):
    os.environ["OMP_NUM_THREADS"] = "1"
    plugin = DSPlugin(2)
    if loads_first:
        loaded("llama", plugin)
    if way == "ddp_timeout":
        TrainingArguments(folder, ddp_timeout=7200)
    else:
        Accelerator(kwargs_handlers=[InitProcessGroupKwargs(timeout=timedelta(hours=2))], ds_plugin=plugin)
    TrainingArguments(folder)  # its default is no request
    model = loaded("llama", plugin)
    model(**prompts(3))
    assert dist.group.WORLD._get_backend(plugin.world().device).options._timeout == timedelta(hours=2)
    assert plugin.timeout == model.ds_engine.group.channel._timeout == 7200
    assert DSPlugin(timeout=600).timeout == 600


@pytest.mark.gpu
@pytest.mark.parametrize("loads_first", [True, False])
@pytest.mark.parametrize("way", ["InitProcessGroupKwargs", "ddp_timeout"])
def test_an_asked_timeout_holds_in_either_order(way, loads_first, tmp_path):
    with Ranks(2) as ranks:
        ranks.run(_ask_for_a_timeout, way=way, loads_first=loads_first, folder=str(tmp_path))
