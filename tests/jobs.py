"""Jobs started as a user starts them: real interpreters and launchers, with a deadline on every wait."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import psutil
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.models import EOS, PAD, VOCABULARY, build, save, saved, stock
from tests.ranks import DEADLINE, free_port

ROOT = Path(__file__).parent.parent
EXAMPLES = ROOT / "examples"


def tokenizer():
    """A token for each character. The others are words, which make a streamer flush."""
    pieces = ["<s>", "<pad>", "</s>", *map(chr, range(32, 127))]
    pieces += [f"w{index} " for index in range(len(pieces), VOCABULARY)]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Split("\n", "removed"), decoders.Fuse()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token=pieces[0],
        pad_token=pieces[PAD],
        eos_token=pieces[EOS],
        padding_side="left",
        chat_template="Q: {{ messages[0].content }} A:",
    )


def chat_model(name="llama", ends=True):
    """`checkpoint(name)` with a tokenizer. One that never `ends` keeps a job busy for as long as a test needs."""

    def write(folder):
        model = build(name)
        if not ends:
            model.generation_config.eos_token_id = None
        save(model, folder)
        tokenizer().save_pretrained(folder)

    return saved(f"chat-{name}-{ends}", write)


def stock_answer(prompt, max_new_tokens, chat=True, **settings):
    model, words = stock("llama"), tokenizer()
    inputs = words(f"Q: {prompt} A:" if chat else prompt, return_tensors="pt").to(model.device)
    output = model.generate(**inputs, max_new_tokens=max_new_tokens, **settings)
    return words.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def torchrun(ranks=2):
    return ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", f"--master-port={free_port()}"]


def accelerate(launch_file, port=None):
    launcher = ["-m", "accelerate.commands.accelerate_cli", "launch"]
    return [*launcher, "--config_file", launch_file, "--main_process_port", port or free_port()]


class Job:
    """`python ARGUMENTS` in a process group of its own, as in a terminal."""

    def __init__(self, *arguments, **environment):
        self._mark = uuid.uuid4().hex  # inherited, so it also finds ranks that have outlived their launcher
        self._logs = tempfile.TemporaryDirectory()
        self._out, self._err = (Path(self._logs.name, name) for name in ("out", "err"))
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        fixed = {"TEST_JOB": self._mark, "PYTHONPATH": path, "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
        # A shell's background job ignores SIGINT and would pass that on. A handler is reset by exec.
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        with self._out.open("ab") as out, self._err.open("ab") as err:
            self.process = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                env=os.environ | fixed | {name: str(value) for name, value in environment.items()},
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )
        signal.signal(signal.SIGINT, previous)

    @property
    def out(self):
        return self._out.read_text()

    @property
    def err(self):
        return self._err.read_text()

    @property
    def messages(self):
        """The lines on stderr, progress bars aside."""
        return [line for line in self.err.splitlines() if line.strip() and not line.startswith("Loading weights")]

    def reports(self):
        """What the ranks of a script have printed with `report`, in rank order."""
        return sorted(map(json.loads, self.out.splitlines()), key=lambda report: report["rank"])

    def processes(self):
        """The job's living processes, by their RANK; the launcher has None."""
        found = {}
        for process in psutil.process_iter(["environ"]):
            environment = process.info["environ"] or {}
            if environment.get("TEST_JOB") == self._mark:
                found[process] = environment.get("RANK")
        return found

    def rank(self, number):
        return next((process for process, rank in self.processes().items() if rank == str(number)), None)

    def until(self, condition, within=DEADLINE):
        deadline = time.monotonic() + within
        while True:
            over = self.process.poll() is not None and not self.processes()
            if result := condition():
                return result
            if over or time.monotonic() > deadline:
                pytest.fail(f"Waited in vain. Running: {self.processes()}\n{self.out}\n{self.err}")
            time.sleep(0.05)

    def finish(self, within=DEADLINE):
        """The exit status, once no process of the job is left."""
        self.until(lambda: self.process.poll() is not None and not self.processes(), within)
        return self.process.returncode

    def succeed(self):
        assert self.finish() == 0, self.err

    def press_ctrl_c(self):
        os.killpg(self.process.pid, signal.SIGINT)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()
        self._logs.cleanup()
