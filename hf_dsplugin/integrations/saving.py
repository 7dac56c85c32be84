"""`save_pretrained` under any layout. Stock writes all but the weights of a model that no rank holds whole."""

import contextlib
import inspect
import json
import tempfile
from collections.abc import Callable, Iterator
from functools import partial, wraps
from pathlib import Path
from typing import Any

from huggingface_hub import split_state_dict_into_shards_factory
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightConverter, revert_weight_conversion
from transformers.utils import logging as hf_logging

from hf_dsplugin.checkpoint.replacing import replacing, weight_files
from hf_dsplugin.checkpoint.writing import write_safetensors
from hf_dsplugin.distributed.waiting import Patience
from hf_dsplugin.distributed.world import join
from hf_dsplugin.errors import CheckpointError, RankError, UnsupportedError
from hf_dsplugin.generation.engine import Engine
from hf_dsplugin.generation.wholes import State, Wholes
from hf_dsplugin.integrations.patching import no_progress_bars, replaced
from hf_dsplugin.sharding.tensor.sharded import ShardedTensor

WAIT_FOR_OTHERS = 15  # seconds. Many scripts save on rank 0 alone, while the others wait for it in a barrier

_SIGNATURE = inspect.signature(PreTrainedModel.save_pretrained)


class Saving:
    @wraps(PreTrainedModel.save_pretrained)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> None:
        bound = _SIGNATURE.bind(self, *args, **kwargs)
        bound.apply_defaults()
        options = {**bound.arguments, **bound.kwargs}
        folder = Path(options.pop("save_directory"))
        del options["self"], options["kwargs"]
        if options["push_to_hub"]:
            options.setdefault("repo_id", folder.name)  # stock would name it after the draft
        stock, given = partial(super().save_pretrained, **options), options["state_dict"]  # type: ignore[misc]
        is_whole = self.ds_engine.group.size == 1 and not self.ds_engine.pager
        writes = self.should_save_on_this_rank(options["is_main_process"])

        def write(**stand_ins: Any) -> None:
            if writes:
                with replacing(folder, options["variant"]) as draft, replaced(self, **stand_ins):
                    stock(draft)

        if is_whole or (given is not None and not any(isinstance(value, ShardedTensor) for value in given.values())):
            write()
            return
        with _on_every_rank(self, "save_pretrained", writes):
            if getattr(self, "_hf_peft_config_loaded", False):  # then stock saves the adapter alone
                adapter = self.get_adapter_state_dict(state_dict=given)
                write(get_adapter_state_dict=lambda **_: adapter)
            else:
                _save_together(self, folder if writes else None, stock, options)

    @wraps(PreTrainedModel.push_to_hub)
    def push_to_hub(self: Any, *args: Any, **kwargs: Any) -> Any:
        engine, stock = self.ds_engine, partial(super().push_to_hub, *args, **kwargs)  # type: ignore[misc]
        if engine.group.size == 1 and not engine.pager:
            return stock()
        world = join(engine.timeout)
        with _on_every_rank(self, "push_to_hub", world.rank == 0):
            # Stock saves to a temporary folder, and the other ranks take part in that alone.
            commit = self.save_pretrained(tempfile.gettempdir()) if world.rank else stock()
            address = world.channel.share(commit)[0]
        return address if world.rank else commit


@contextlib.contextmanager
def _on_every_rank(model: Any, name: str, writes: bool) -> Iterator[None]:
    engine, world = model.ds_engine, join(model.ds_engine.timeout)
    advice = f"No rank holds this model whole, so call {name} on every rank; only rank 0 writes"
    if world.main_runs_alone:
        raise UnsupportedError(f"{advice}. Call it outside run_on_main.")
    try:
        with world.channel.call(engine.timeout if world.rank else min(engine.timeout, WAIT_FOR_OTHERS)):
            world.channel.agree({"the call": name, "the model": engine.number, "its dtype": model.dtype})
    except RankError as error:
        raise RankError(f"{advice}. If the others come later, put a barrier first. ({error})") from None
    with world.channel.call(engine.timeout, Patience.WORK):
        if not any(world.channel.share(writes)):
            raise UnsupportedError("Only rank 0 writes, and it was given is_main_process=False.")
        yield


def _save_together(model: Any, folder: Path | None, stock: Callable[..., None], options: dict[str, Any]) -> None:
    engine: Engine = model.ds_engine
    if options.get("distributed_checkpoint"):
        raise UnsupportedError("distributed_checkpoint=True is not supported with ds_plugin, which writes safetensors.")
    if folder and engine.settings.offload == "disk" and folder.resolve() in engine.folders:
        raise CheckpointError(f'With offload="disk" the model reads its weights from {folder}. Save it elsewhere.')
    if engine.group.dp_rank and not (engine.pager and engine.pager.gatherer.group.size > 1):
        return  # the first replica has all that it needs

    with engine.together(), engine.group.call(engine.timeout, Patience.WORK), contextlib.ExitStack() as stack:
        engine.group.meet(None)
        stack.enter_context(engine.weights(0))
        if engine.pager:
            engine.pager.gatherer.group.channel.patience = Patience.WORK  # rank 0 may have a slow disk
        state = model.state_dict() if options["state_dict"] is None else options["state_dict"]
        wholes = Wholes(model, engine, state, model._keys_to_ignore_on_save or ())
        if folder is None:
            for _ in wholes.layers():
                pass
            return
        with replacing(folder, options["variant"]) as draft:
            uploads: list[Callable[[], object]] = []  # stock would start before the weights are there

            def postpone(*args: Any, **kwargs: Any) -> None:
                uploads.append(partial(type(model)._upload_modified_files, model, *args, **kwargs))

            with replaced(model, state_dict=dict, _upload_modified_files=postpone), no_progress_bars():
                stock(draft, state_dict=None)
            _write_weights(model, wholes, draft, options)
            for upload in uploads:
                upload()


def _write_weights(model: Any, wholes: Wholes, draft: Path, options: dict[str, Any]) -> None:
    converts = any(isinstance(step, WeightConverter) for step in getattr(model, "_weight_conversions", ()))
    reverts = options["save_original_format"] and not (converts and getattr(model, "is_quantized", False))

    def as_saved(layers: Iterator[State]) -> Iterator[Any]:
        for layer in layers:
            yield from (revert_weight_conversion(model, layer) if reverts else layer).items()
            del layer

    layout, (stem, index) = dict(as_saved(wholes.layouts())), weight_files(options["variant"])
    split = split_state_dict_into_shards_factory(
        layout,
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern=stem + "{suffix}.safetensors",
        max_shard_size=options["max_shard_size"],
    )
    files = {draft / file: {name: layout[name] for name in names} for file, names in split.filename_to_tensors.items()}
    with hf_logging.tqdm(as_saved(wholes.layers()), total=len(layout), desc="Writing weights") as tensors:
        write_safetensors(files, tensors)
    if split.is_sharded:
        content = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (draft / index).write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")
