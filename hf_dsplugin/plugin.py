"""`DSPlugin`: the one extra argument."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

from transformers.utils import cached_file

from hf_dsplugin.distributed import rendezvous
from hf_dsplugin.distributed.mesh import Mesh
from hf_dsplugin.distributed.waiting import timeout_in_force
from hf_dsplugin.distributed.world import World, join
from hf_dsplugin.errors import SettingError
from hf_dsplugin.generation.main_rank import run_on_main
from hf_dsplugin.settings import LAUNCH_FILE, Settings, read_launch_file, read_launcher_settings

T = TypeVar("T")


class DSPlugin:
    """Pass it to `from_pretrained` as `ds_plugin=`. A setting left out comes from the launch file, if there is one.

    Args:
        tp_size: Ranks that split each layer. "auto" takes the smallest that fits; the rest hold replicas.
        zero_stage: 3 also partitions the weights across the replicas.
        offload: "cpu" or "disk": where the weights rest between calls, and during one if they exceed the budget.
        max_memory: Each rank's budget, in bytes or as text such as "22GiB". By default, what its device has free.
        timeout: Seconds to wait for a rank that makes no progress. By default Accelerate's or Trainer's, or else 600.
        fast: False always runs the model's own forward.
        quantization: "int8", "nf4" or "fp4": short for a `quantization_config`, for use in launch files.
    """

    def __init__(self, tp_size: int | Literal["auto"] | None = None, **settings: Any) -> None:
        given = settings if tp_size is None else {"tp_size": tp_size, **settings}
        self.settings = Settings.parse(read_launcher_settings() | given)
        self._tp_size = None if self.settings.tp_size == "auto" else self.settings.tp_size

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Self:
        """The settings of a `ds_infer.yaml`."""
        return cls(**read_launch_file(path))

    @classmethod
    def from_pretrained(cls, repo_or_folder: str | os.PathLike[str], **hub_kwargs: Any) -> Self:
        """The settings of the `ds_infer.yaml` beside a model. It is data, and can't run code."""
        try:
            path = cached_file(repo_or_folder, LAUNCH_FILE, **hub_kwargs)
        except OSError as error:
            raise SettingError(f"Can't get {LAUNCH_FILE} from {repo_or_folder}: {error}") from None
        return cls.from_file(path or Path(repo_or_folder, LAUNCH_FILE))

    def __repr__(self) -> str:
        return f"DSPlugin({', '.join(f'{name}={value!r}' for name, value in vars(self.settings).items())})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # the Auto classes copy their arguments, and a load must settle "auto" on the user's own plugin

    def __getattr__(self, name: str) -> Any:
        if name in Settings.__dataclass_fields__:
            return getattr(self.settings, name)
        raise AttributeError(f"'DSPlugin' object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in Settings.__dataclass_fields__:
            raise SettingError(f"A plugin's settings are fixed. Make a new one: DSPlugin({name}={value!r}).")
        super().__setattr__(name, value)

    @property
    def tp_size(self) -> int | Literal["auto"]:
        """Stays "auto" until the first model is loaded."""
        return self._tp_size or "auto"

    @property
    def timeout(self) -> float:
        return timeout_in_force(self.settings.timeout)

    @property
    def tp_rank(self) -> int:
        return self._mesh().tp_rank(self.world().rank)

    @property
    def dp_size(self) -> int:
        return self._mesh().dp_size

    @property
    def dp_rank(self) -> int:
        return self._mesh().dp_rank(self.world().rank)

    @property
    def is_main_process(self) -> bool:
        return rendezvous.rank_and_size()[0] == 0

    def run_on_main(self, fn: Callable[[], T]) -> T | None:
        """Call it on every rank. Runs `fn` on rank 0 and returns its result there; the others serve its model calls."""
        return run_on_main(self.world(), fn, self.settings.timeout)

    def world(self) -> World:
        return join(self.settings.timeout)

    def settle_tp_size(self, tp_size: int) -> None:
        """Fixes "auto", so that `dp_rank` means the same for every model of this plugin."""
        self._tp_size = tp_size

    def _mesh(self) -> Mesh:
        world = self.world()
        tp_size = self._tp_size or (1 if world.size == 1 else world.latest_tp_size)
        if tp_size is None:
            raise SettingError('With tp_size="auto", the ranks get their places when the first model is loaded.')
        return Mesh.arrange(world.nodes, tp_size)
