"""HTTP: who may ask, the routes, and the server's life.

The calling thread runs the model, so Ctrl-C reaches it at once. uvicorn has a thread of its own.
"""

import asyncio
import re
import socket
import time
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from secrets import compare_digest
from threading import Thread
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from prompt_lookup import Drafter, Target, Tokenizer
from prompt_lookup.batching.batch import Batch
from prompt_lookup.server.requests import ChatRequest, Refusal, TextRequest, read_request
from prompt_lookup.server.responses import Answer
from prompt_lookup.server.tasks import Planner
from prompt_lookup.server.worker import Job, Worker

MAX_BODY = 4_000_000  # bytes
_RETRY_SECONDS = 2


@dataclass(frozen=True)
class Options:
    name: str  # of the model
    sampling: Mapping[str, Any]  # `Sampler`'s fields, for a request that leaves them out
    max_tokens: int
    cache_bytes: int
    api_key: str | None
    hosts: Collection[str] | None  # names besides loopback's own; None leaves it to the key


class _Api:
    def __init__(self, planner: Planner, worker: Worker, settings: Options) -> None:
        self._planner, self._worker, self._settings = planner, worker, settings
        self._model = {"id": settings.name, "object": "model", "owned_by": "local"}
        self._started = int(time.time())
        self._planning = asyncio.Semaphore(2)  # a long prompt takes much memory to encode
        self._watchers: set[asyncio.Task[None]] = set()

    def app(self) -> Starlette:
        def route(path: str, method: str, handler: Callable[..., Awaitable[Response]]) -> Route:
            async def guarded(request: Request) -> Response:
                self._admit(request)
                return await handler(request)

            return Route(f"/v1{path}", guarded, methods=[method])

        routes = [
            route("/models", "GET", self._models),
            route("/models/{name:path}", "GET", self._models),
            route("/chat/completions", "POST", partial(self._complete, ChatRequest)),
            route("/completions", "POST", partial(self._complete, TextRequest)),
        ]
        failures = Refusal, HTTPException, ClientDisconnect, Exception
        app = Starlette(routes=routes, exception_handlers=dict.fromkeys(failures, _failed))
        app.router.redirect_slashes = False
        return app

    def _admit(self, request: Request) -> None:
        """A web page can reach loopback too, under a name of its own that resolves there."""
        hosts, key = self._settings.hosts, self._settings.api_key
        host = re.sub(r":\d+$", "", request.headers.get("host", "")).strip("[]").lower()
        if hosts is not None and host not in {"localhost", "127.0.0.1", "::1", *hosts}:
            raise Refusal("the Host header is not this machine's; use 127.0.0.1", status=403)
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        matches = compare_digest(given.encode("latin-1"), (key or "").encode(errors="replace"))
        if key and not (matches and scheme.lower() == "bearer"):
            message = "the API key is missing or wrong; send Authorization: Bearer KEY"
            raise Refusal(message, code="invalid_api_key", status=401)

    async def _models(self, request: Request) -> Response:
        model = {**self._model, "created": self._started}
        return JSONResponse(model if request.path_params else {"object": "list", "data": [model]})

    async def _complete(self, kind: type[ChatRequest | TextRequest], request: Request) -> Response:
        body, chat = await _read_body(request), kind is ChatRequest
        plan: Callable[..., Any] = self._planner.chat if chat else self._planner.text
        async with self._planning:
            asked = await asyncio.to_thread(read_request, kind, body)
            self._worker.check_room()
            job = Job(await asyncio.to_thread(plan, asked))
        self._worker.submit(job)
        self._watchers.add(watcher := asyncio.create_task(self._watch(request, job)))
        watcher.add_done_callback(self._watchers.discard)

        answer = Answer(job, self._settings.name, chat)
        if not asked.stream:
            return JSONResponse(await answer.whole())
        events = answer.events(bool(asked.stream_options and asked.stream_options.include_usage))
        headers = {"Cache-Control": "no-cache"}
        return StreamingResponse(events, media_type="text/event-stream", headers=headers)

    async def _watch(self, request: Request, job: Job) -> None:
        """ASGI reports a disconnection when the client goes, and also once the response is sent."""
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self._worker.cancel(job)


async def _read_body(request: Request) -> bytes:
    # A page may send a form or plain text anywhere, but JSON only where CORS allows it.
    if request.headers.get("content-type", "").split(";")[0].strip().lower() != "application/json":
        raise Refusal("the body must be JSON; send Content-Type: application/json", status=415)
    too_long = Refusal(f"the body is over {MAX_BODY // 10**6} MB; send less", status=413)
    if int(request.headers.get("content-length", 0)) > MAX_BODY:
        raise too_long
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY:
            raise too_long
    return bytes(body)


async def _failed(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        routes = "GET /v1/models, POST /v1/chat/completions or POST /v1/completions"
        error = Refusal(f"{error.detail}; use {routes}", status=error.status_code)
    if not isinstance(error, Refusal):
        error = Refusal(f"the request failed ({type(error).__name__})", status=500)
    headers = {"Retry-After": str(_RETRY_SECONDS)} if error.status == 429 else None
    return JSONResponse(error.body, error.status, headers)


def serve(
    model: Target,
    tokenizer: Tokenizer,
    new_drafter: Callable[[], Drafter],
    settings: Options,
    listener: socket.socket,
    on_ready: Callable[[], None],
) -> None:
    """Until Ctrl-C."""
    worker = Worker(Batch(model, tokenizer, new_drafter, 1, settings.cache_bytes))
    planner = Planner(model, tokenizer, settings.sampling, settings.max_tokens)
    app = _Api(planner, worker, settings).app()
    quiet: dict[str, Any] = {"log_config": None, "log_level": "critical", "access_log": False}
    server = uvicorn.Server(uvicorn.Config(app, ws="none", lifespan="off", **quiet))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or small chunks would wait
    thread = Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        on_ready()
        worker.run()
    finally:
        server.should_exit = True
        thread.join(timeout=1)
