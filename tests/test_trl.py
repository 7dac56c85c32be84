"""TRL's trainers, which read the head's weight and scale their own losses, beside one stock process."""

from unittest.mock import patch

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    PreTrainedTokenizerFast,
    PrinterCallback,
)

from tests.models import ON_GPU, VOCABULARY, build, save, saved
from tests.ranks import on_ranks
from tests.training import (
    TP,
    TP_ZERO,
    ZERO,
    assert_same,
    in_one_process,
    layouts,
    loaded,
    plugin_for,
    samples,
    shared_folder,
    weights_of,
)

trl = pytest.importorskip("trl")

LOGGED = ("loss", "grad_norm", "num_tokens", "eval_loss")


def tokenizer():
    words = {"<s>": 0, "<pad>": 1, "</s>": 2} | {f"w{index}": index for index in range(3, VOCABULARY)}
    inner = Tokenizer(models.WordLevel(words, unk_token="<s>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="<pad>", eos_token="</s>")


def data(method, seed):
    texts = [
        ["".join(f" w{token}" for token in row["input_ids"]) for row in samples(16, seed + part)] for part in range(3)
    ]
    columns = ["prompt", "completion"] if method == "SFT" else ["prompt", "chosen", "rejected"]
    return Dataset.from_dict(dict(zip(columns, texts, strict=False)))


def train(method, lora, plugin, folder, evaluates=True):
    auto_class = AutoModelForSequenceClassification if method == "Reward" else AutoModelForCausalLM
    path = saved("scorer", lambda folder: save(with_one_score(), folder)) if method == "Reward" else "llama"
    model, given, options = loaded(path, plugin, auto_class), {}, {}
    if lora:
        torch.manual_seed(0)
        task = "SEQ_CLS" if method == "Reward" else "CAUSAL_LM"
        model = get_peft_model(model, LoraConfig(task_type=task, target_modules="all-linear", init_lora_weights=False))
    elif method == "DPO":
        given["ref_model"], options = loaded(path, plugin), {"sync_ref_model": True, "ref_model_sync_steps": 1}
    arguments = getattr(trl, f"{method}Config")(
        output_dir=str(folder),
        per_device_train_batch_size=4 // (plugin.dp_size if plugin else 1),
        per_device_eval_batch_size=4,
        gradient_accumulation_steps=2,
        max_steps=3,
        learning_rate=1e-3,
        adam_epsilon=1e-4,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        bf16=False,
        use_cpu=not ON_GPU,
        **options,
    )
    datasets = {"train_dataset": data(method, 0), "eval_dataset": data(method, 5)}
    trainer = getattr(trl, f"{method}Trainer")(model, **given, args=arguments, **datasets, processing_class=tokenizer())
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    if evaluates:
        trainer.evaluate()
    assert bool(trainer.ds_plugin) == bool(plugin)
    logged = {key: torch.tensor([float(e[key]) for e in trainer.state.log_history if key in e]) for key in LOGGED}
    return logged, weights_of(model), weights_of(given["ref_model"].requires_grad_()) if given else {}


def with_one_score():
    causal = build("llama")
    causal.config.num_labels = 1
    scorer = AutoModelForSequenceClassification.from_config(causal.config)
    scorer.model.load_state_dict(causal.model.state_dict())
    return scorer


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("method", ["SFT", "DPO", "Reward"])
@layouts(TP, ZERO, TP_ZERO, gpu=TP_ZERO)
@on_ranks()
def test_it_trains_as_one_stock_process(rank, world, tp_size, stage, method, lora):
    expected = in_one_process(f"trl-{method}-{lora}", lambda folder: train(method, lora, False, folder))
    assert len(expected[0]["grad_norm"]) == 3 and len(expected[0]["eval_loss"]) == 1
    assert_same(train(method, lora, plugin_for(tp_size, stage), shared_folder()), expected)


@on_ranks(2)
def test_replicas_may_score_different_numbers_of_tiles(rank):
    expected = in_one_process("trl-SFT-False", lambda folder: train("SFT", False, False, folder))
    with patch("trl.kernels.chunked_logprob.TOKEN_CHUNK_SIZE", 7 + 50 * rank):
        assert_same(train("SFT", False, plugin_for(1, 3), shared_folder()), expected)


@on_ranks(2)
def test_a_trainer_that_gathers_by_rank_gets_the_right_scale(rank):
    class ByRank(trl.SFTTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            output = model(**inputs, fused_lm_head=True)
            tokens = self.accelerator.gather(output.label_mask.sum()).sum() / self.accelerator.num_processes
            return -output.log_probs.sum() / tokens

    with patch.object(trl, "SFTTrainer", ByRank):
        expected = in_one_process("trl-by-rank", lambda folder: train("SFT", False, False, folder, evaluates=False))
        assert_same(train("SFT", False, plugin_for(2), shared_folder(), evaluates=False), expected)
