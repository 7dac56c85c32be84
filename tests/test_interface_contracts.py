"""What the patches of pipeline, Accelerator, Trainer and PEFT rely on. An upgrade should fail here, by name."""

import inspect
import subprocess
import sys

import pytest
import torch
from accelerate import Accelerator, checkpointing
from accelerate.data_loader import DataLoaderShard, prepare_data_loader
from accelerate.scheduler import AcceleratedScheduler
from accelerate.state import AcceleratorState, GradientState, PartialState
from peft import PeftModel
from peft.tuners import lora, tuners_utils
from peft.utils.other import ModulesToSaveWrapper
from torch.utils.data import DataLoader
from transformers import Pipeline, PreTrainedModel, Seq2SeqTrainer, Trainer, TrainingArguments, pipeline, pipelines

from hf_dsplugin.integrations.patching import override, replace_in_place, replaced
from tests.jobs import ROOT, Job, chat_model, torchrun
from tests.models import ON_GPU

# By what uses them, each private name that we override, call or set; or a public one whose place in it matters.
USES = [
    (pipeline, ["load_model"]),
    (Pipeline.__call__, ["self._batch_size", "is_valid_message", "KeyDataset"]),
    (Accelerator.__init__, ["ACCELERATE_USE_PARALLELISM_CONFIG", "self._models", "self._dataloaders"]),
    (Accelerator._prepare_one, ["self.prepare_model", "self.prepare_optimizer", "self.prepare_scheduler"]),
    (Accelerator.prepare_model, ["if not evaluation_mode", "_is_accelerate_prepared"]),
    (Accelerator.accumulate, ["self.no_sync"]),
    (Accelerator.clip_grad_value_, ["self.unscale_gradients"]),
    (Accelerator.set_trigger, ["self.flag_tensor"]),
    (Accelerator.save_state, ["self.get_state_dict(model, unwrap=False)", "save_accelerator_state("]),
    (Accelerator.load_state, ["load_accelerator_state("]),
    (checkpointing.save_accelerator_state, ["RNG_STATE_NAME"]),
    (AcceleratedScheduler.step, ["self.split_batches", "self.scheduler._step_count", "total_steps"]),
    (AcceleratorState._reset_state, ["reset_partial_state", "PartialState._reset_state()"]),
    (PartialState._reset_state, ["_shared_state.clear()"]),
    (PartialState._goes_first, ["self.wait_for_everyone()", "yield"]),
    (PartialState.split_between_processes, ["self.num_processes", "self.process_index"]),
    (DataLoaderShard.begin, ["self._drop_last", "self.total_batch_size", "self.gradient_state._add_dataloader"]),
    (DataLoaderShard.__iter__, ["self._non_blocking", "self.base_dataloader", "self.skip_batches", "self.iteration"]),
    (TrainingArguments.device.fget, ["self._setup_devices"]),
    (TrainingArguments.n_gpu.fget, ["self._n_gpu"]),
    (TrainingArguments.world_size.fget, ["self.distributed_state"]),
    (Trainer.__init__, ["validate_quantization_for_training(model)"]),
    (Trainer.create_accelerator_and_postprocess, ["Accelerator(**args)"]),
    (Trainer.train, ["self._load_from_checkpoint(resume_from_checkpoint)"]),
    (Trainer._prepare_for_training, ["self._load_optimizer_and_scheduler(", "self.accelerator.prepare(self.model"]),
    (Trainer._run_epoch, ["self._maybe_log_save_evaluate(", "self._clip_grad_norm("]),
    (Trainer._clip_grad_norm, ["self.accelerator.clip_grad_norm_("]),
    (Trainer._finalize_training, ["self._load_best_model()"]),
    (Trainer._maybe_log_save_evaluate, ["self._save_checkpoint(model, trial)"]),
    (Trainer.compute_loss, ["self.accelerator.num_processes", "average_tokens_across_devices"]),
    (Trainer._get_num_items_in_batch, ["self.accelerator.gather(", "average_tokens_across_devices"]),
    (Trainer.evaluation_loop, ["self.gather_function(", "self.accelerator.pad_across_processes(logits, dim=1"]),
    (Seq2SeqTrainer.predict, ["self.gather_function = self.accelerator.gather"]),
    (
        PreTrainedModel.load_adapter,
        ["self._load_pretrained_model(", "inject_adapter_in_model", "_hf_peft_config_loaded"],
    ),
    (lora.LoraLayer._get_in_out_features, ["_get_in_out_features("]),
    (lora.Linear.forward, ["lora_B(lora_A(dropout(x)))"]),
    (lora.Linear.merge, ["self.get_delta_weight("]),
    (tuners_utils.BaseTuner.__init__, ["self.inject_adapter("]),
    (ModulesToSaveWrapper.update, ["copy.deepcopy(self.original_module)"]),
    (PeftModel._setup_prompt_encoder, ["ds_shape"]),
    (PeftModel.save_pretrained, ["get_peft_model_state_dict("]),
    (torch.nn.utils.clip_grad_norm_, ["_get_total_norm("]),
]


def source(function):
    return inspect.getsource(inspect.unwrap(function))


@pytest.mark.parametrize(("function", "names"), USES, ids=[function.__qualname__ for function, _ in USES])
def test_a_function_still_uses_the_names(function, names):
    assert [name for name in names if name not in source(function)] == []


def test_a_checkpoint_ends_with_the_trainers_state():
    steps = ["_get_output_dir(", "save_model(", "_save_optimizer_and_scheduler(", "_save_rng_state(", "save_to_json("]
    places = [source(Trainer._save_checkpoint).index(step) for step in (*steps, "rotate_checkpoints(")]
    assert places == sorted(places)


def test_the_arguments_that_we_take_by_position():
    def first(function, count):
        return list(inspect.signature(function).parameters)[:count]

    assert first(pipeline, 2) == ["task", "model"] and pipelines.load_model is pipelines.base.load_model
    assert first(prepare_data_loader, 4) == ["dataloader", "device", "num_processes", "process_index"]
    for function in (checkpointing.save_accelerator_state, checkpointing.load_accelerator_state):
        assert first(function, 4)[2:] == ["optimizers", "schedulers"]


def test_a_loader_tells_the_gradient_state_where_it_ends():
    loader = DataLoaderShard(range(5), batch_size=2)
    assert isinstance(loader, DataLoader)
    assert [(GradientState().end_of_dataloader, GradientState().remainder) for _ in loader][-1] == (True, 1)


def test_what_backward_asks_of_autograd():
    seen = []

    def look(gradient):
        seen.append((torch._C._autograd._get_current_graph_task_keep_graph(), torch.autograd._is_checkpoint_valid()))

    leaf = torch.ones((), requires_grad=True)
    (result := leaf * 2).register_hook(look)
    torch.autograd.grad(result, leaf, retain_graph=True)
    result.backward()
    assert seen == [(True, False), (False, True)]
    with torch.autograd.graph.saved_tensors_hooks(abs, round):
        assert torch._C._autograd._top_saved_tensors_default_hooks(False) == (abs, round)


def test_patches_reach_earlier_importers_and_come_after_subclasses():
    def double(number, *, times=2):
        return number * times

    imported_earlier, signature = double, inspect.signature(double)
    replace_in_place(double, lambda stock, *args, **kwargs: stock(*args, **kwargs) + 1)
    assert imported_earlier(3) == 7 and inspect.signature(double) == signature

    class Base:
        is_ours = False

        def name(self):
            return "stock"

    class Users(Base):
        def name(self):
            return f"user's {super().name()}"

    override(Base, lambda self: self.is_ours)(type("Ours", (), {"name": lambda self, stock: f"our {stock()}"}))
    with replaced(instance := Users(), is_ours=True):
        assert instance.name() == "user's our stock"
    assert instance.name() == "user's stock"


def test_importing_the_plugin_imports_neither_trainer_nor_peft():
    code = "import sys, hf_dsplugin; print([name for name in ('transformers.trainer', 'peft') if name in sys.modules])"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=ROOT).stdout == "[]\n"


@pytest.mark.skipif(ON_GPU and torch.cuda.device_count() < 2, reason="stock's ranks can't share a GPU")
def test_without_the_argument_all_four_are_stock_and_the_order_of_imports_is_free():
    with Job(*torchrun(), ROOT / "tests" / "scripts" / "stock_before_and_after.py", chat_model()) as job:
        job.succeed()
        reports = job.reports()
    assert len(reports) == 2
    for report in reports:
        stock, ours = report["before"], report["with"]
        assert report["after"] == stock
        assert (stock["wrapper"], stock["gathered"], len(stock["generated"])) == ("DistributedDataParallel", [1, 1], 16)
        assert (ours["wrapper"], ours["gathered"], len(ours["generated"])) == ("LlamaForCausalLM", [1], 7)
        assert ours["text"] == stock["text"] and ours["weights"] < 0.7 * stock["weights"]
