"""`hf-dsplugin card`"""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from hf_dsplugin.cli import options
from hf_dsplugin.errors import SettingError
from hf_dsplugin.recipes import files, launch_file
from hf_dsplugin.recipes.card import section, smallest_common_fit, with_section
from hf_dsplugin.recipes.fitting import Fit
from hf_dsplugin.recipes.hub import Repository
from hf_dsplugin.settings import LAUNCH_FILE, Settings

_CARD = "README.md"


def card(
    model: options.Model,
    nodes: options.Nodes = 1,
    gpus_per_node: Annotated[
        int | None, typer.Option(min=1, help="Default: as --gpu-memory lists, or --tp-size.")
    ] = None,
    gpu_memory: Annotated[
        str | None,
        typer.Option(help="The launch file's cards, such as 24GB. Default: the smallest common ones that fit."),
    ] = None,
    tp_size: options.TpSize = None,
    quantization: options.Quantization = None,
    zero_stage: options.ZeroStage = None,
    offload: options.Offload = None,
    dtype: options.Dtype = "auto",
    name: Annotated[str | None, typer.Option(help="What the snippet loads. Default: the repository, or '.'.")] = None,
    output: Annotated[
        Path | None, typer.Option(help="Default: the model's folder, or NAME-card for a repository.")
    ] = None,
    push: Annotated[bool, typer.Option("--push", help="Open a pull request on the repository.")] = False,
    force: options.Force = False,
) -> None:
    """Add a section on running the model to its card, and write a ds_infer.yaml beside it."""
    folder = Path(model) if Path(model).is_dir() else None
    if Path(model).is_file():
        raise SettingError(f"{model} is a file. Name the model's folder, or a Hub repository.")
    if push and folder:
        raise SettingError(f"--push needs a Hub repository, and {model} is a folder here.")
    if gpu_memory is None and (gpus_per_node or nodes > 1):
        raise SettingError("Give --gpu-memory too: a card is not written for this machine.")
    asked = Settings.parse(options.settings(tp_size, quantization, zero_stage, offload))
    empty = options.empty(model, dtype)
    if gpu_memory is None:
        fit = smallest_common_fit(empty, asked)
    else:
        per_node = gpus_per_node or (None if "," in gpu_memory else max((tp_size or 1) // nodes, 1))
        fit = Fit(empty, options.hardware(nodes, per_node, gpu_memory, asked), asked)
        fit.require(with_context=False)

    name = name or ("." if folder else model)
    remarks = [
        launch_file.summary("This model" if name == "." else name, fit),
        "The model card shows how to launch it.",
    ]
    launch = launch_file.render(fit.hardware, fit.settings, launch_file.Place(0, "node0", 29500), remarks)
    new_section = section(name, empty, fit, dtype)

    if folder:
        source = _card_in(folder)
        text = with_section(files.read_text(source) if source.exists() else "", new_section)
        _save(output or folder, text, launch, force, source)
        return
    repository = Repository(model)
    readme = _card_among(repository.files)
    current = {file: repository.read(file) for file in (readme, LAUNCH_FILE)}
    text = with_section(current[readme] or "", new_section)
    if output or not push:
        _save(output or Path(f"{model.rpartition('/')[2]}-card"), text, launch, force)
    if push:
        _push(repository, current, {readme: text, LAUNCH_FILE: launch}, force)


def _card_among(names: Iterable[str]) -> str:
    """README.md, or else the same name in other letter case."""
    return min((name for name in names if name.lower() == _CARD.lower()), default=_CARD, key=lambda name: name != _CARD)


def _card_in(folder: Path) -> Path:
    return folder / _card_among(path.name for path in folder.glob("*"))


def _save(folder: Path, text: str, launch: str, force: bool, source: Path | None = None) -> None:
    texts = {_card_in(folder): text, folder / LAUNCH_FILE: launch}
    if not force:  # the card that was read loses nothing but its old section
        is_source = source is not None and source.parent.resolve() == folder.resolve()
        files.refuse_to_replace(dict([*texts.items()][is_source:]))
    changed = files.write(texts)
    for path in texts:
        print(f"{'Wrote' if path in changed else 'Unchanged:'} {path}")


def _push(repository: Repository, current: dict[str, str | None], texts: dict[str, str], force: bool) -> None:
    changed = {file: text for file, text in texts.items() if not files.same_text(current[file] or "", text)}
    if LAUNCH_FILE in changed and current[LAUNCH_FILE] is not None and not force:
        raise SettingError(f"The repository has another {LAUNCH_FILE}. Give --force to propose this one in its place.")
    if not changed:
        print("The repository has both files already.")
    elif address := repository.open_proposal_of(changed):
        print(f"An open pull request has this already: {address}")
    else:
        print(f"Opened {repository.propose(changed)}")
