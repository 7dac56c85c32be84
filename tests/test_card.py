"""`hf-dsplugin card`, on folders and on a local stand-in for the Hub, and the ready cards in examples/."""

import ast
import re
import shlex
import shutil
from pathlib import Path

import pytest
from huggingface_hub import ModelCard, snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer, BertConfig, BitsAndBytesConfig, LlamaConfig, T5Config
from transformers.utils.hub import hf_api

from hf_dsplugin import DSPlugin, DSPluginError
from hf_dsplugin.recipes.card import END, START
from hf_dsplugin.settings import Settings
from tests.commands import CARDS, LLAMA_70B, refusal, run
from tests.hub import REPOSITORY, commit_of, local_hub
from tests.jobs import Job
from tests.models import SMOLLM

CONFIG = b'{"model_type": "llama", "num_hidden_layers": 1}'
CARD = "---\n# the owner's comment\nlicense:   'mit'\ntags: [a, b]\n---\n\n# Modèle\n\nIts own text.  \n"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def folder():
    Path("model").mkdir()
    Path("model/config.json").write_bytes(CONFIG)
    return Path("model")


@pytest.fixture
def hub(tmp_path_factory):
    with local_hub({"config.json": CONFIG, "README.md": CARD.encode()}, tmp_path_factory.mktemp("cache")) as hub:
        yield hub


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def block(card, language):
    return re.search(rf"^```{language}\n(.*?)^```$", card, re.M | re.S)[1]


@pytest.mark.parametrize(
    "before", [CARD, "\ufeff" + CARD.replace("\n", "\r\n"), "No metadata, and no last newline", ""]
)
def test_the_rest_of_the_card_stays(folder, before):
    readme = folder / "README.md"
    readme.write_bytes(before.encode())
    assert run("card", folder)[1].count("Wrote") == 2
    once = readme.read_bytes().decode()
    assert once.startswith(before) and once.removeprefix(before).lstrip().startswith(START)
    assert once.count("\n") == once.count("\r\n") or "\r" not in once
    assert DSPlugin.from_pretrained(folder).settings == Settings(1)

    readme.write_bytes(f"{once}\n## Added later\n".encode())
    edited = contents(folder)
    assert run("card", folder.resolve())[1].count("Unchanged") == 2 and contents(folder) == edited
    assert "Give --force" in refusal("card", folder, "--tp-size", 2) and contents(folder) == edited
    assert run("card", folder, "--tp-size", 2, "--force")[0] == 0
    twice = readme.read_bytes().decode()
    assert twice.count(START) == 1 and "2 x 24 GB: `tp_size=2`" in twice
    assert twice.startswith(once.partition(START)[0]) and twice.endswith(f"{once.partition(END)[2]}\n## Added later\n")


def test_a_card_in_other_letter_case_or_behind_a_link(folder):
    Path("blob").write_text(CARD)
    (folder / "Readme.md").symlink_to("../blob")
    assert run("card", folder)[0] == 0
    assert contents(folder).keys() == {"config.json", "Readme.md", "ds_infer.yaml"} and Path("blob").read_text() == CARD
    assert ModelCard.load(folder / "Readme.md").data.license == "mit"


@pytest.mark.parametrize(
    ("card", "cause"),
    [
        (f"{START}\nThe owner's text".encode(), "or neither"),
        (f"{END}\n{START}\n".encode(), "or neither"),
        (b"```python\nx = 1\n", "ends inside a block of code"),
        (b"---\nlicense: [\n---\n", "metadata can't be read"),
        ("é".encode("latin-1"), "not UTF-8"),
    ],
)
def test_a_card_that_could_lose_text_is_refused(folder, card, cause):
    (folder / "README.md").write_bytes(card)
    assert cause in refusal("card", folder, "--force")
    assert contents(folder) == {"config.json": CONFIG, "README.md": card}


@pytest.mark.parametrize(("fence", "newline"), [("```", "\n"), ("~~~~", "\r\n")])
def test_markers_that_the_owner_quotes_stay(folder, fence, newline):
    before = f"{CARD}\u2028\n{fence}html\n{START}\nThe owner's example\n{END}\n{fence}\n".replace("\n", newline)
    (folder / "README.md").write_bytes(before.encode())
    assert run("card", folder)[0] == 0 and run("card", folder)[1].count("Unchanged") == 2
    assert (folder / "README.md").read_bytes().decode().startswith(before + newline + START)


def test_a_name_stays_text(folder):
    name = f'a"\n```\n{END}\nimport os\\'
    assert (
        run("card", folder, "--name", name)[0] == 0 and run("card", folder, "--name", name)[1].count("Unchanged") == 2
    )
    script = ast.parse(block((folder / "README.md").read_text(), "python"))
    assert script.body[2].value.value == name and DSPlugin.from_pretrained(folder).settings == Settings(1)


def test_the_table_follows_the_planner(folder):
    card = (LLAMA_70B / "README.md").read_text()  # another test keeps it current
    assert "| 4 x 24 GB | no | `tp_size=4`, 32,768 tokens | `tp_size=2`" in card and "| 1 x 24 GB" not in card

    config = LlamaConfig.from_pretrained(LLAMA_70B)
    config.quantization_config = BitsAndBytesConfig(load_in_8bit=True).to_dict()
    config.save_pretrained(folder)
    assert run("card", folder)[0] == 0
    card = (folder / "README.md").read_text()
    assert "| GPUs | as saved, quantized |\n|---|---|\n| 1 x 80 GB | `tp_size=1`" in card
    assert "written for 1 x 80 GB: `tp_size=1`" in card


def test_the_script_takes_the_models_own_auto_class(folder):
    T5Config().save_pretrained(folder)
    assert run("card", folder)[0] == 0 and "= AutoModelForSeq2SeqLM.from" in (folder / "README.md").read_text()
    BertConfig(architectures=["BertModel"]).save_pretrained(folder)
    assert "not for BertModel" in refusal("card", folder)


def test_nothing_is_uploaded_without_push(hub):
    assert run("card", REPOSITORY)[0] == 0 and hub.posts == []
    card = Path("model-card/README.md")
    assert card.read_text().startswith(CARD) and f'name = "{REPOSITORY}"' in card.read_text()
    card.write_text("edited")
    assert "exists and differs" in refusal("card", REPOSITORY) and card.read_text() == "edited"


def test_push_opens_one_pull_request(hub):
    before, command = dict(hub.main), ["card", REPOSITORY, "--tp-size", 2, "--quantization", "int8", "--push"]
    assert run(*command) == (0, f"Opened {hub.url}/{REPOSITORY}/discussions/1\n")
    [request] = hub.pull_requests
    assert hub.main == before and request["parentCommit"] == commit_of(before) and not contents(".")
    assert request["files"]["README.md"].startswith(CARD.encode())
    assert run(*command)[1].startswith("An open pull request has this already")

    hub.main = request["files"]
    assert run(*command)[1] == "The repository has both files already.\n"
    assert DSPlugin.from_pretrained(REPOSITORY).settings == Settings(2, quantization="int8")
    assert "Give --force" in refusal("card", REPOSITORY, "--push") and len(hub.pull_requests) == 1


def test_a_repositorys_card_in_other_letter_case(hub):
    hub.main["Readme.md"] = hub.main.pop("README.md")
    assert run("card", REPOSITORY, "--push")[0] == 0
    proposed = hub.pull_requests[0]["files"]
    assert "README.md" not in proposed and proposed["Readme.md"].startswith(f"{CARD}\n{START}".encode())


def test_refusals(hub, folder):
    assert "is a file" in refusal("card", folder / "config.json", "--push")
    hub.read_only = True
    assert "Your token may only read" in refusal("card", REPOSITORY, "--push")
    assert "test/absent" in refusal("card", "test/absent")
    assert "needs a Hub repository" in refusal("card", folder, "--push")
    assert "Give --gpu-memory too" in refusal("card", folder, "--nodes", 2)
    assert "Describe the hardware" in refusal("card", folder, "--tp-size", 3)
    hub.hangs_up = True  # once the config has been read
    assert "The Hub can't be reached" in refusal("card", REPOSITORY)


def test_the_stand_in_leaves_no_client_pointed_at_it(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.utils.hub._hf_api", None)
    with local_hub({}, tmp_path) as hub:
        assert hf_api().endpoint == hub.url
    assert hf_api().endpoint != hub.url


@pytest.mark.parametrize(
    "text",
    [
        "distributed_type: !!python/object/apply:os.mkdir [ran]",
        "parallelism_config: {role: 'dsplugin:offload=!!python/object/apply:os.mkdir [ran]'}",
        "parallelism_config: {role: 'dsplugin:trust_remote_code=true'}",
    ],
)
def test_a_launch_file_from_the_hub_is_data(hub, text):
    hub.main["ds_infer.yaml"] = text.encode()
    with pytest.raises(DSPluginError, match=r"ds_infer\.yaml"):
        DSPlugin.from_pretrained(REPOSITORY)
    assert not Path("ran").exists()


READY = [shlex.split(line)[1:] for line in (CARDS / "update.sh").read_text().splitlines() if line.startswith("hf-")]


@pytest.mark.parametrize("command", READY, ids=lambda command: command[1])
def test_the_ready_cards_are_current(command):
    shutil.copytree(CARDS / command[1], command[1])
    assert run(*command)[1].count("Unchanged") == 2, "Run examples/cards/update.sh."
    assert DSPlugin.from_pretrained(command[1]).tp_size in (1, 2, 4)


def test_smollm2s_card_launches_as_written():
    snapshot = snapshot_download(SMOLLM, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    card = (CARDS / "smollm2-135m" / "README.md").read_text()
    shutil.copy(CARDS / "smollm2-135m" / "ds_infer.yaml", ".")
    Path("generate.py").write_text(block(card, "python"))
    program, *arguments = shlex.split(block(card, "sh"))
    with Job("-m", f"{program}.commands.accelerate_cli", *arguments) as job:
        tokenizer, model = AutoTokenizer.from_pretrained(snapshot), AutoModelForCausalLM.from_pretrained(snapshot)
        # In bf16, sums in another order may change a later token.
        start = model.generate(**tokenizer("The capital of France is", return_tensors="pt"), max_new_tokens=2)
        job.succeed()
        assert job.out.startswith(tokenizer.decode(start[0], skip_special_tokens=True)) and "Paris" in job.out
