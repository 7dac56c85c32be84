"""examples/serve.py on two ranks, through real HTTP."""

import contextlib
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.jobs import EXAMPLES, Job, chat_model, stock_answer, torchrun
from tests.ranks import DEADLINE, free_port


@contextlib.contextmanager
def serving():
    port = free_port()
    with (
        Job(*torchrun(), EXAMPLES / "serve.py", "--model", chat_model(ends=False), "--port", port) as job,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=DEADLINE, trust_env=False) as client,
    ):
        job.until(lambda: f"running on http://127.0.0.1:{port}" in job.err)
        yield job, client


@pytest.fixture(scope="module")
def service():
    with serving() as (job, client):
        yield job, client
        assert "Traceback" not in job.err


def ask(client, prompt, tokens):
    return client.stream("POST", "/generate", json={"prompt": prompt, "max_new_tokens": tokens})


def expected(prompt, tokens):
    return stock_answer(prompt, tokens, eos_token_id=None)


def assert_still_right(client):
    with ask(client, "Still there?", 10) as response:
        assert response.read().decode() == expected("Still there?", 10)


def test_concurrent_requests_each_get_their_own_answer(service):
    def answer(question):
        with ask(service[1], *question) as response:
            return "".join(response.raise_for_status().iter_text())

    questions = [(f"Question {'x' * number}{number}", 10 + 3 * number) for number in range(8)]
    with ThreadPoolExecutor(len(questions)) as pool:
        assert list(pool.map(answer, questions)) == [expected(*question) for question in questions]


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b'{"prompt": "%s"}' % (b"x" * 70_000), 413, "at most 65536 bytes"),
        ([b" " * 10_000] * 7, 413, "at most 65536 bytes"),
        (b'{"prompt": ', 422, "Invalid JSON"),
        (b"\xff\xfe", 422, "Invalid JSON"),
        (b'{"prompt": "\\ud800"}', 422, "Invalid JSON"),
        (b'{"prompt": ""}', 422, "prompt"),
        (b'{"prompt": "Hi", "max_tokens": 5}', 422, "max_tokens"),
        (b'{"prompt": "Hi", "max_new_tokens": 1025}', 422, "max_new_tokens"),
        (b'{"prompt": "Hi", "temperature": NaN}', 422, "temperature"),
        (b'{"prompt": "%s"}' % (b"x" * 9000), 422, "the model's 8192 tokens"),
    ],
    ids=["large", "chunked", "cut", "binary", "surrogate", "empty", "unknown", "many-tokens", "nan", "long"],
)
def test_a_bad_request_is_refused(service, body, status, cause):
    _, client = service
    response = client.post("/generate", content=iter(body) if isinstance(body, list) else body)
    assert response.status_code == status and cause in response.text
    assert_still_right(client)


def test_clients_that_disconnect(service):
    job, client = service
    with socket.create_connection((client.base_url.host, client.base_url.port)) as half:
        half.sendall(b'POST /generate HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{"prompt"')
    with ask(client, "Hello", 1024) as response:
        first = next(response.iter_text())
    assert expected("Hello", 1024).startswith(first)
    assert_still_right(client)
    assert "Traceback" not in job.err


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM], ids=lambda stop: stop.name)
def test_a_stop_lets_the_answer_under_way_finish(stop):
    with serving() as (job, client):
        with ask(client, "Hello", 300) as response:
            pieces = response.iter_text()
            first = next(pieces)
            job.process.send_signal(stop)
            assert first + "".join(pieces) == expected("Hello", 300)
        job.finish(within=20)
        # torchrun prints a traceback of its own for any signal.
        assert "Application shutdown complete" in job.err and "died" not in job.err and "serve.py" not in job.err
