"""A hook on a split model sees what it would in one process: its own rank's request, and whole activations."""

import contextlib

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForMaskedLM, AutoModelForSeq2SeqLM

from hf_dsplugin import DSPluginError
from tests.layouts import ours_and_stock, under
from tests.models import DEVICE, assert_close, assert_generates_as_stock, build, prompts, save, saved
from tests.ranks import on_ranks
from tests.test_backward import checkpointing
from tests.training import assert_same, batch, weights_of


def tensors_in(values):
    return [value.detach() for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


@contextlib.contextmanager
def recording(model):
    seen = []
    with contextlib.ExitStack() as hooks:
        for path, module in model.named_modules():
            if "experts." not in path:  # how often it runs depends on the implementation
                hook = module.register_forward_hook(
                    lambda _, args, output, path=path: seen.append({path: tensors_in((args, output))})
                )
                hooks.enter_context(hook)
        yield seen


@pytest.mark.parametrize(
    ("world", "family"),
    [
        *[(2, name) for name in ("qwen3", "one-kv-head", "gpt2", "opt", "mixtral", "t5", "bert")],
        *[(4, name) for name in ("llama", "qwen3", "gpt2")],
        pytest.param(2, "llama", marks=pytest.mark.gpu),
    ],
)
@on_ranks()
def test_every_module_shows_its_own_request_whole(rank, world, family):
    """The last rank has no hooks. The prompts are as long as some rank's heads are many."""
    auto_class = {"t5": AutoModelForSeq2SeqLM, "bert": AutoModelForMaskedLM}.get(family)
    path = (
        saved(f"any-{family}", lambda folder: save(build(family, auto_class=auto_class), folder))
        if auto_class
        else family
    )
    records, inputs = [], prompts(2 + rank, seed=rank)
    for model in ours_and_stock(
        path, f"tp{world}", attn_implementation="eager", **{"auto_class": auto_class} if auto_class else {}
    ):
        with recording(model) if rank < world - 1 else contextlib.nullcontext([]) as seen, torch.no_grad():
            model(**inputs, labels=inputs["input_ids"])
            if family in ("llama", "qwen3"):
                seen.append({"tokens": model.generate(**inputs, max_new_tokens=2)})
        records.append(seen)
    assert_same(*records, 2e-4)


def ablate(module, args, output):
    output[..., 40:50] = 0


def steer(module, args):
    return args[0] + torch.arange(args[0].shape[-1], device=DEVICE).sin()


@under("tp2", "tp2-zero2")
@on_ranks()
def test_a_hook_changes_only_its_own_ranks_answer(rank, world, layout):
    models = ours_and_stock("llama", layout)
    for model in models:
        layer = model.model.layers[0]
        if rank % 2:
            layer.mlp.act_fn.register_forward_hook(ablate)
        else:
            layer.self_attn.o_proj.register_forward_pre_hook(steer)
    inputs = prompts(5, seed=rank)
    assert_close(*(model(**inputs).logits for model in models))
    assert_generates_as_stock(*models, **inputs, max_new_tokens=6)
    with pytest.raises(DSPluginError, match=r"hook on model\.layers\.0\.self_attn\.o_proj"):
        models[0](**prompts(5))


@on_ranks(2)
def test_a_hook_may_call_the_head_and_a_global_one_counts(rank):
    def lens(model):
        seen, widths = [], []
        with (
            model.model.layers[0].register_forward_hook(
                lambda _, __, out: seen.append(model.lm_head(model.model.norm(out)))
            ),
            torch.no_grad(),
        ):
            model(**prompts(4, seed=rank))
        note = torch.nn.modules.module.register_module_forward_hook
        with note(lambda _, __, out: widths.append(getattr(out, "shape", None))) if rank else contextlib.nullcontext():
            model(**prompts(4))
        return seen, [(shape and tuple(shape)) or () for shape in widths]

    assert_same(*map(lens, ours_and_stock("llama", "tp2")))


@on_ranks(2)
def test_a_replaced_forward_of_a_layer_gets_and_gives_wholes(rank):
    models = ours_and_stock("llama", "tp2")
    for model in models:
        mlp = model.model.layers[0].mlp
        up, down = mlp.up_proj.forward, mlp.down_proj.forward
        mlp.up_proj.forward = lambda x, up=up: up(x).flip(-1)
        mlp.gate_proj.forward = lambda x, mlp=mlp: x @ mlp.up_proj.weight.T
        mlp.act_fn.forward = lambda x: x.softmax(-1) * 30
        mlp.down_proj.forward = lambda x, down=down: down(x.roll(3, -1))
        model(**batch(2)).loss.backward()
    assert_same(*(weights_of(model, gradients=True) for model in models))
    assert_generates_as_stock(*models, **prompts(5, seed=rank), max_new_tokens=4)


@pytest.mark.parametrize("runs_again", [False, True])
@under("tp2", "tp2-zero2")
@on_ranks()
def test_hooks_see_whole_gradients(rank, world, layout, runs_again):
    def run(model):
        model = checkpointing(model, use_reentrant=False) if runs_again else model
        mlp, seen = model.model.layers[0].mlp, {}
        gate = torch.ones(90, device=DEVICE, requires_grad=True)

        def gating(module, args, output):
            output.register_hook(lambda gradient: seen.update(activation=gradient))
            return output * gate

        mlp.up_proj.register_forward_hook(gating)
        if rank == 0:
            mlp.down_proj.register_full_backward_hook(lambda _, given, got: seen.update(layer=(given, got)))
        model(**batch(2), use_cache=False).loss.backward()
        assert len(seen) == 1 + (rank == 0)
        return seen, gate.grad, weights_of(model, gradients=True)

    assert_same(*map(run, ours_and_stock("llama", layout)))


@pytest.mark.parametrize("lora", [False, True])
@under("tp2", "tp2-zero2")
@on_ranks()
def test_any_layer_can_be_called_by_itself(rank, world, layout, lora):
    def run(model, seed):
        torch.manual_seed(0)
        if lora:
            get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False))
        layer, x = (
            model.model.layers[0],
            torch.randn(1, 3, 72, generator=torch.Generator().manual_seed(seed)).to(DEVICE),
        )
        turns = model.model.rotary_emb(x, torch.arange(3, device=DEVICE)[None])
        inner = layer.mlp.up_proj(x)
        results = inner, layer.mlp.down_proj(inner), layer.mlp(x), *layer.self_attn(x, turns, None)
        return *results, layer(x, position_embeddings=turns)

    models = ours_and_stock("llama", layout, attn_implementation="eager")
    with torch.no_grad():
        assert_same(*(run(model, rank) for model in models))
    if not lora:
        for model in models:
            sum(result.sin().mean() for result in run(model, 0)).backward()
        assert_same(*(weights_of(model, gradients=True) for model in models))
