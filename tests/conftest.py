import os

os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # the usual check for a GPU would break forking
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL would report each trainer

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _shared_by_all_tests(tmp_path_factory):
    from tests.ranks import close_pools

    os.environ["TEST_CHECKPOINTS"] = str(tmp_path_factory.mktemp("checkpoints"))
    yield
    close_pools()
