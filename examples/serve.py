"""An HTTP service on rank 0, with the model split over all the ranks. Needs the `serve` extra.

torchrun --nproc-per-node 2 examples/serve.py
curl -N localhost:8000/generate --json '{"prompt": "What is the capital of France?"}'
"""

import asyncio
import contextlib
import os
import signal
import threading
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor

import torch
import typer
import uvicorn
from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field, ValidationError
from starlette.requests import ClientDisconnect
from transformers import AsyncTextIteratorStreamer, AutoModelForCausalLM, AutoTokenizer, StoppingCriteria

from hf_dsplugin import DSPlugin

MAX_BODY_BYTES = 64 << 10
MAX_NEW_TOKENS = 1024
MAX_PENDING = 64
STOP_SECONDS = 10  # for answers under way; torchrun kills the ranks after 30


class Question(BaseModel, extra="forbid"):
    prompt: str = Field(min_length=1)
    max_new_tokens: int = Field(128, ge=1, le=MAX_NEW_TOKENS)
    temperature: float = Field(0, ge=0, le=10, description="0 decodes greedily")


class ClientGone(StoppingCriteria):
    def __init__(self) -> None:
        self.event = threading.Event()

    def __call__(self, input_ids: torch.Tensor, scores: object, **kwargs: object) -> torch.Tensor:
        return input_ids.new_full((len(input_ids),), self.event.is_set(), dtype=torch.bool)


async def read_question(request: Request) -> Question:
    body = b""
    try:
        async for chunk in request.stream():  # counted as it comes: a chunked body declares no length
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise HTTPException(413, f"A request may have at most {MAX_BODY_BYTES} bytes.")
        return Question.model_validate_json(body)
    except ClientDisconnect:
        raise HTTPException(400, "The request was broken off.") from None
    except ValidationError as error:
        raise HTTPException(422, error.errors(include_input=False, include_url=False, include_context=False)) from None


def make_app(model, tokenizer, worker: ThreadPoolExecutor) -> FastAPI:
    app = FastAPI()
    pending: set[asyncio.Future] = set()

    @app.post("/generate")
    async def generate(request: Request) -> StreamingResponse:
        question = await read_question(request)
        if len(pending) >= MAX_PENDING:
            raise HTTPException(503, f"{MAX_PENDING} requests are waiting already.")
        if tokenizer.chat_template:
            messages = [{"role": "user", "content": question.prompt}]
            inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        else:
            inputs = tokenizer(question.prompt, return_tensors="pt", return_token_type_ids=False)
        if inputs["input_ids"].shape[1] + question.max_new_tokens > (limit := model.config.max_position_embeddings):
            raise HTTPException(422, f"The prompt and max_new_tokens exceed the model's {limit} tokens.")

        streamer = AsyncTextIteratorStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
        gone = ClientGone()
        settings = (
            {"do_sample": True, "temperature": question.temperature} if question.temperature else {"do_sample": False}
        )

        def run() -> None:
            try:
                model.generate(
                    **inputs,
                    max_new_tokens=question.max_new_tokens,
                    streamer=streamer,
                    stopping_criteria=[gone],
                    **settings,
                )
            except Exception:
                streamer.end()
                raise

        job = asyncio.wrap_future(worker.submit(run))
        pending.add(job)
        job.add_done_callback(pending.discard)

        async def text() -> AsyncIterator[str]:
            try:
                async for piece in streamer:
                    yield piece
                await job  # a failure breaks the response off, so it can't pass for a whole answer
            finally:
                gone.event.set()

        return StreamingResponse(text(), media_type="text/plain")

    return app


def serve(model, tokenizer, host: str, port: int) -> None:
    worker = ThreadPoolExecutor(1)  # the group serves one call at a time
    try:
        uvicorn.run(make_app(model, tokenizer, worker), host=host, port=port, timeout_graceful_shutdown=STOP_SECONDS)
    finally:
        worker.shutdown(cancel_futures=True)  # no call may start once the other ranks are dismissed


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", host: str = "127.0.0.1", port: int = 8000) -> None:
    plugin = DSPlugin(tp_size=int(os.environ.get("WORLD_SIZE", 1)))
    loaded = AutoModelForCausalLM.from_pretrained(model, ds_plugin=plugin)
    tokenizer = AutoTokenizer.from_pretrained(model)
    # torchrun signals every rank. Rank 0 finishes the answers under way, and until then it needs the others.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.default_int_handler if plugin.is_main_process else signal.SIG_IGN)
    with contextlib.suppress(KeyboardInterrupt):
        plugin.run_on_main(lambda: serve(loaded, tokenizer, host, port))


if __name__ == "__main__":
    typer.run(main)
