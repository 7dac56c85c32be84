"""The planner's answer for one model on some hardware, as `plan`, `init` and `card` all need it."""

from dataclasses import replace
from functools import cached_property
from typing import Any

from hf_dsplugin.errors import DoesNotFitError, SettingError
from hf_dsplugin.quantization.config import check_quantizable, resolve_config, smaller_formats, weight_formats
from hf_dsplugin.recipes.hardware import Hardware
from hf_dsplugin.settings import Settings, parse_size
from hf_dsplugin.sharding.layout import advice, choose_layout
from hf_dsplugin.sharding.memory import Need, Planner, Resting
from hf_dsplugin.sharding.workspace import Workload

_FLAGS = {
    "load_in_8bit": "--quantization int8",
    "load_in_4bit": "--quantization nf4",
    "zero_stage=3": "--zero-stage 3",
    'offload="cpu"': "--offload cpu",
    'offload="disk"': "--offload disk",
}


class Fit:
    """`settings` are those asked for, with "auto" settled."""

    def __init__(
        self, model: Any, hardware: Hardware, asked: Settings, batch_size: int = 1, context: int | None = None
    ) -> None:
        check_tp_size(hardware, asked)
        self.hardware, self.workload = hardware, Workload(batch_size, context or Workload.default_for(model).context)
        self._quantization = resolve_config(model.config, None, asked.quantization)
        self.budgets = [min(budget, parse_size(asked.max_memory or budget)) for budget in hardware.budgets]
        planner = Planner(
            model,
            weight_formats(model, self._quantization),
            [str(node) for node in hardware.node_of_rank],
            self.budgets,
            hardware.on_gpu,
            Resting(asked.zero_stage == 3, asked.offload),
        )
        self._planner, self.tp_size = choose_layout(planner, asked.tp_size, self.workload)
        self.settings = replace(asked, tp_size=self.tp_size, zero_stage=3 * self._planner.resting.partitioned)
        self.weights_fit = self._planner.weights_fit(self.tp_size)
        plan = self._planner.plan(self.tp_size, 0)
        if plan.architecture or self._planner.resting.applies(hardware.ranks):  # else Transformers quantizes it
            check_quantizable(plan)

    @cached_property
    def needs(self) -> list[Need]:
        return self._planner.needs(self.tp_size, self.workload)

    @cached_property
    def longest_context(self) -> int | None:
        """None unless the model is a decoder whose attention the planner knows."""
        model = self._planner.model
        is_decoder = model.can_generate() and not getattr(model.config, "is_encoder_decoder", False)
        if not (is_decoder and self._planner.plan(self.tp_size, 0).attention):
            return None
        return self._planner.longest_context(self.tp_size, self.workload.batch_size)

    @property
    def context_fits(self) -> bool | None:
        return None if self.longest_context is None else self.workload.context <= self.longest_context

    def advice(self) -> str:
        text = advice(self._planner, lambda: smaller_formats(self._planner.model, self._quantization))
        for setting, flag in _FLAGS.items():
            text = text.replace(setting, f"{setting} ({flag})")
        return text

    def require(self, with_context: bool) -> None:
        if not self.weights_fit:
            raise DoesNotFitError(f"The weights don't fit {self.hardware}. {self.advice()}")
        if with_context and self.context_fits is False:
            raise DoesNotFitError(
                f"The weights fit {self.hardware}, but at batch {self.workload.batch_size} the context can be "
                f"{self.longest_context:,} tokens, not {self.workload.context:,}."
            )


def check_tp_size(hardware: Hardware, settings: Settings) -> None:
    if settings.tp_size != "auto" and hardware.ranks % settings.tp_size:
        raise SettingError(
            f"--tp-size {settings.tp_size} must divide --nodes x --gpus-per-node, which is {hardware.ranks}."
        )
