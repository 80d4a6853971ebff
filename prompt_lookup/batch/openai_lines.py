"""Lines in the format of OpenAI's Batch API.

Each body is answered as the server would answer it.
"""

import asyncio
import json
import logging
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any
from uuid import uuid4

from prompt_lookup.batch.job import Job, Result, outcome
from prompt_lookup.batch.lines import OPENAI_LINE_KEYS, check_keys
from prompt_lookup.core.errors import InputError
from prompt_lookup.engine.engine import Engine
from prompt_lookup.engine.query import Query
from prompt_lookup.server.answer import Answer
from prompt_lookup.server.bodies import Refusal
from prompt_lookup.server.exchange import Exchange
from prompt_lookup.server.planner import Planner
from prompt_lookup.server.routes import ROUTES, read_request

_log = logging.getLogger(__name__)


def job_of(line: Mapping[str, Any], defaults: Query, engine: Engine, name: str | None) -> Job:
    """Return the job for a line.

    The response reports `name` as the model, or repeats the model in the body if `name` is None.
    """
    check_keys(line, OPENAI_LINE_KEYS)
    protocol = ROUTES.get(str(line.get("url") or "/v1/chat/completions"))
    if not (protocol and isinstance(line["body"], Mapping)):
        raise InputError(f"give an object as the body, and one of {', '.join(ROUTES)} as the url")
    name = name or str(line["body"].get("model"))
    planner = Planner(engine.model, engine.tokenizer, defaults)
    try:
        body = json.dumps(line["body"]).encode()
        exchange = read_request(protocol, body, planner, name)
        plan = planner.plan(exchange.request)
        planner.add_grammar(plan)
    except Refusal as refusal:
        return Job([], partial(_refused, protocol, refusal))
    for remark in plan.remarks:
        _log.warning(f"The request {line.get('custom_id')}: {remark}.")
    answer = Answer(plan, loop=None)
    return Job(answer.replies, partial(_answered, exchange, answer))


def _answered(exchange: Exchange, answer: Answer) -> Result:
    """Return OpenAI's result keys, and our standard keys for the first reply."""
    try:
        # in a notebook, this thread already runs an event loop
        with ThreadPoolExecutor(1) as thread:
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
