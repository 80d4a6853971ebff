"""The HTTP routes, and starting and stopping the server.

The calling thread runs the model, so that Ctrl-C reaches it. uvicorn runs on its own thread.
"""

import asyncio
import json
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import datetime, timezone
from functools import partial
from threading import Thread
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import ASGIApp

from prompt_lookup.engine.engine import Engine
from prompt_lookup.engine.query import Query
from prompt_lookup.server import access, log
from prompt_lookup.server.answer import Answer, never_silent
from prompt_lookup.server.bodies import Refusal
from prompt_lookup.server.chat_api import Chat
from prompt_lookup.server.exchange import Exchange
from prompt_lookup.server.messages_api import Messages
from prompt_lookup.server.planner import Planner
from prompt_lookup.server.responses_api import Responses
from prompt_lookup.server.routes import ROUTES, read_request

MAX_BODY = 32 * 2**20  # bytes
MOST_WAITING = 16  # requests
_RETRY_SECONDS = 2
_POLL_INTERVAL = (
    0.2  # seconds; the main thread must wake to notice a signal that another thread caught
)


@dataclass(frozen=True)
class Options:
    name: str  # the model's name
    defaults: Query  # the settings for a request that leaves them out
    api_key: str | None
    hosts: Collection[str] | None  # allowed names besides loopback; None relies on the API key
    origins: Collection[str] = ()  # the web origins that may send requests
    control_tokens: bool = False


class _Api:
    def __init__(self, engine: Engine, settings: Options) -> None:
        self._engine = engine
        self._settings = settings
        self._planner = Planner(
            engine.model, engine.tokenizer, settings.defaults, settings.control_tokens
        )
        self._model = _described(settings.name, engine.model.args.max_position_embeddings)
        self._planning = asyncio.Semaphore(2)  # a long prompt takes much memory to encode
        self._compiling = asyncio.Semaphore(2)  # so that a slow schema delays no plain request
        # each with the task that watches its client
        self._open: dict[Answer, asyncio.Task[None]] = {}

    def app(self) -> ASGIApp:
        def route(path: str, method: str, handler: Callable[..., Awaitable[Response]]) -> Route:
            async def guarded(request: HttpRequest) -> Response:
                access.check_host(request, self._settings.hosts, self._settings.api_key)
                access.check_key(request, self._settings.api_key)
                return await handler(request)

            return Route(path, guarded, methods=[method])

        routes = [
            route("/v1/models", "GET", self._models),
            route("/v1/models/{name:path}", "GET", self._models),
            route("/v1/messages/count_tokens", "POST", self._count),
            *(route(path, "POST", partial(self._complete, each)) for path, each in ROUTES.items()),
            Route("/health", self._health),
        ]
        failures = Refusal, HTTPException, ClientDisconnect, Exception
        app = Starlette(routes=routes, exception_handlers=dict.fromkeys(failures, _failed))
        app.router.redirect_slashes = False
        return access.open_to(app, self._settings.origins)

    async def _health(self, request: HttpRequest) -> Response:
        access.check_host(request, self._settings.hosts, self._settings.api_key)
        return _json({"status": "ok"})

    async def _models(self, request: HttpRequest) -> Response:
        listed = {"object": "list", "data": [self._model], "has_more": False}
        listed |= dict.fromkeys(("first_id", "last_id"), self._settings.name)
        log.served(request)
        return _json(self._model if request.path_params else listed)

    async def _count(self, request: HttpRequest) -> Response:
        body = await _read_body(request)
        async with self._planning:
            body = await asyncio.to_thread(self._planner.readable, body)
            asked = await asyncio.to_thread(Messages, body, self._settings.name)
            count = await asyncio.to_thread(self._planner.count, asked.request)
        log.served(request)
        return _json({"input_tokens": count})

    async def _complete(self, protocol: type[Exchange], request: HttpRequest) -> Response:
        body = await _read_body(request)
        planner = self._planner
        async with self._turn(self._planning, request):
            exchange = await asyncio.to_thread(
                read_request, protocol, body, planner, self._settings.name
            )
            asked = exchange.request
            self._check_room()
            try:
                plan = await asyncio.to_thread(planner.plan, asked)
            except Refusal as refusal:
                if isinstance(exchange, Responses) and asked.stream and refusal.overflow:
                    log.refused(request, refusal)
                    return _stream(exchange.failing(refusal))
                raise
        if plan.query.tools or plan.query.json_schema is not None:
            async with self._turn(self._compiling, request):
                await asyncio.to_thread(planner.add_grammar, plan)
        answer = Answer(plan, asyncio.get_running_loop())
        self._check_room()
        for reply in answer.replies:
            self._engine.enqueue(reply)
        request.scope["answer"] = answer
        self._open[answer] = asyncio.create_task(self._watch(request, answer))
        if asked.stream:
            return _stream(never_silent(exchange.stream(answer), exchange.beat))
        return _json(await exchange.whole(answer))

    @asynccontextmanager
    async def _turn(self, queue: asyncio.Semaphore, request: HttpRequest) -> AsyncIterator[None]:
        """Wait for a turn at some slow work, and skip the work if the client has disconnected."""
        async with queue:
            if await request.is_disconnected():
                raise Refusal("the client has gone", status=499)
            yield

    async def _watch(self, request: HttpRequest, answer: Answer) -> None:
        """Cancel the answer when ASGI reports a disconnection, which it also does after the
        response.
        """
        while (await request.receive())["type"] != "http.disconnect":
            pass
        del self._open[answer]
        log.answered(request, answer)
        for reply in answer.replies:
            self._engine.cancel(reply)
        answer.replies[0].on_piece(Refusal("the client has gone", status=499))

    def _check_room(self) -> None:
        if sum(answer.replies[-1].is_queued for answer in self._open) >= MOST_WAITING:
            message = f"{MOST_WAITING} requests are waiting already; try again shortly"
            raise Refusal(message, code="rate_limit_exceeded", status=429)


def _described(name: str, context: int) -> dict[str, Any]:
    """Describe the model for /v1/models, with the fields that clients of both protocols read."""
    now = int(time.time())
    date = datetime.fromtimestamp(now, timezone.utc).isoformat()
    openai = {"id": name, "object": "model", "owned_by": "local", "created": now}
    anthropic = {"type": "model", "display_name": name, "created_at": date, "lifecycle": "active"}
    # each client reads a different one
    names = "context_length", "max_model_len", "max_input_tokens"
    return {**openai, **anthropic, **dict.fromkeys(names, context)}


def _json(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """Return a JSON response in ASCII, since a model may emit a lone surrogate, which UTF-8 cannot
    encode.
    """
    return Response(json.dumps(content), status, headers, "application/json")


def _stream(lines: AsyncIterator[str]) -> Response:
    headers = {"Cache-Control": "no-cache"}
    return StreamingResponse(lines, media_type="text/event-stream", headers=headers)


async def _read_body(request: HttpRequest) -> bytes:
    # A page may send a form or plain text anywhere, but JSON only where CORS allows it.
    if request.headers.get("content-type", "").split(";")[0].strip().lower() != "application/json":
        raise Refusal("the body must be JSON; send Content-Type: application/json", status=415)
    too_long = Refusal(f"the body is over {MAX_BODY // 2**20} MB; send less", status=413)
    if int(request.headers.get("content-length", 0)) > MAX_BODY:
        raise too_long
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY:
            raise too_long
    return bytes(body)


async def _failed(request: HttpRequest, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        routes = "POST /v1/chat/completions, /v1/completions, /v1/responses or /v1/messages"
        error = Refusal(f"{error.detail}; use {routes}", status=error.status_code)
    if not isinstance(error, Refusal):
        error = Refusal(f"the request failed ({type(error).__name__})", status=500)
    if "answer" not in request.scope:  # a request that has started is logged when it ends
        log.refused(request, error)
    headers = {"Retry-After": str(_RETRY_SECONDS)} if error.status == 429 else None
    protocol = Messages if request.url.path.startswith("/v1/messages") else Chat
    return _json(protocol.error(error), error.status, headers)


def serve(
    engine: Engine,
    settings: Options,
    listener: socket.socket,
    on_ready: Callable[[], None],
    between_passes: Callable[[], None] = lambda: None,
) -> None:
    """Serve requests until Ctrl-C."""
    app = _Api(engine, settings).app()
    quiet: dict[str, Any] = {"log_config": None, "log_level": "critical", "access_log": False}
    server = uvicorn.Server(uvicorn.Config(app, ws="none", lifespan="off", **quiet))
    # otherwise small chunks would be delayed
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    thread = Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        on_ready()
        while True:
            if engine.wait_for_work(_POLL_INTERVAL):
                engine.step()
            between_passes()
    finally:
        for reply in engine.replies:
            reply.fail(Refusal("the server is stopping", status=503))
        server.should_exit = True
        thread.join(timeout=1)
