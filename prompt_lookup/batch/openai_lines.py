"""A line in the form of OpenAI's Batch API. Its body is answered as the server would answer it."""

import asyncio
import json
import logging
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any
from uuid import uuid4

from prompt_lookup.batch.job import Job, Result, outcome
from prompt_lookup.batch.lines import ENVELOPE, check_keys, followed_by
from prompt_lookup.core.errors import InputError
from prompt_lookup.engine.engine import Engine
from prompt_lookup.server.answer import Answer
from prompt_lookup.server.bodies import Body, ChatBody, Refusal, TextBody, Turn
from prompt_lookup.server.exchange import Exchange
from prompt_lookup.server.planner import Planner
from prompt_lookup.server.routes import ROUTES, read_request

_log = logging.getLogger(__name__)


def job_of(
    line: Mapping[str, Any],
    defaults: Mapping[str, Any],
    instruction: str | None,
    engine: Engine,
    name: str | None,
    max_tokens: int | None,
) -> Job:
    """The last two are as for `read_request`. With no `name`, the body's own comes back."""
    check_keys(line, ENVELOPE)
    protocol = ROUTES.get(str(line.get("url") or "/v1/chat/completions"))
    if not (protocol and isinstance(line["body"], Mapping)):
        raise InputError(f"give an object as the body, and one of {', '.join(ROUTES)} as the url")
    name = name or str(line["body"].get("model"))
    planner = Planner(engine.model, engine.tokenizer, defaults)
    try:
        body = json.dumps(line["body"]).encode()
        exchange = read_request(protocol, body, planner, name, max_tokens)
        _add_defaults(exchange.request, defaults, instruction)
        plan = planner.plan(exchange.request)
        planner.add_grammar(plan)
    except Refusal as refusal:
        return Job([], partial(_refused, protocol, refusal))
    for remark in plan.remarks:
        _log.warning(f"The request {line.get('custom_id')}: {remark}.")
    answer = Answer(plan, loop=None)
    return Job(answer.replies, partial(_answered, exchange, answer))


def _add_defaults(body: Body, defaults: Mapping[str, Any], instruction: str | None) -> None:
    """Those that a batch has and a server lacks. The planner knows the rest."""
    if body.stop is None and body.stop_sequences is None and (stop := defaults.get("stop")):
        body.stop = stop if isinstance(stop, str) else list(stop)
    system = defaults.get("system")
    prefix = defaults.get("prefill_response")
    if not isinstance(body, ChatBody):
        if system or prefix:
            raise InputError("system and prefill_response need a chat's route; drop them")
        if instruction:
            if not (isinstance(body, TextBody) and isinstance(body.prompt, str)):
                raise InputError("an instruction can follow only a prompt's text; drop --prompt")
            body.prompt = followed_by(body.prompt, instruction)
        return
    if defaults.get("raw"):
        raise InputError("messages and system need the chat template; drop raw")
    body.system = body.system or system
    if instruction:
        _instruct(body.messages, instruction)
    if prefix and body.messages[-1].role != "assistant":
        body.messages.append(Turn(role="assistant", content=prefix))


def _instruct(messages: list[Turn], instruction: str) -> None:
    if messages[-1].role != "user":
        messages.append(Turn(role="user", content=instruction))
        return
    last = messages[-1].model_dump()
    if isinstance(last["content"], list):
        last["content"].append({"type": "text", "text": instruction})
    else:
        last["content"] = followed_by(last["content"] or "", instruction)
    messages[-1] = Turn.model_validate(last)


def _answered(exchange: Exchange, answer: Answer) -> Result:
    """OpenAI's keys, and the usual ones for the first reply."""
    try:
        with ThreadPoolExecutor(1) as thread:  # in a notebook, this thread has a loop already
            body = thread.submit(asyncio.run, exchange.whole(answer)).result()
    except Refusal as refusal:
        return _refused(type(exchange), refusal)
    flaw = next(filter(None, (reply.flaw for reply in answer.replies)), None)
    error = {"code": "incomplete_json", "message": flaw} if flaw else None
    return outcome(answer.replies[0]) | {"response": _response(200, body), "error": error}


def _refused(protocol: type[Exchange], refusal: Refusal) -> Result:
    code = refusal.code or refusal.body["error"]["type"]
    response = _response(refusal.status, protocol.error(refusal))
    return {"response": response, "error": {"code": code, "message": refusal.message}}


def _response(status: int, body: object) -> Result:
    return {"status_code": status, "request_id": f"req_{uuid4().hex}", "body": body}
