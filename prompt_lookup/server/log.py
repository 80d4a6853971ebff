"""Log one line for each request. The log never contains the text of a prompt or a reply."""

import logging
import re

from starlette.requests import Request

from prompt_lookup.server.answer import Answer
from prompt_lookup.server.bodies import Refusal

_log = logging.getLogger(__name__)


def _route(request: Request) -> str:
    return f"{request.method} {request.url.path[:80]}"


def served(request: Request) -> None:
    _log.info(f"{_route(request)} 200")


def refused(request: Request, refusal: Refusal) -> None:
    cause = re.sub(r"(?s) \(.*\)", "", refusal.message)  # text in parentheses may quote the request
    _log.info(f"{_route(request)} {refusal.status}: {cause[:300]}")


def answered(request: Request, answer: Answer) -> None:
    replies = answer.replies
    reused = answer.cached_tokens
    passes = sum(x.passes for x in replies)
    accepted = sum(x.accepted for x in replies)
    status = "failed" if any(reply.error for reply in replies) else 200
    line = f"{_route(request)} {status}: {reused:,} tokens reused, "
    line += f"{answer.prompt_tokens - reused:,} read, "
    line += f"{answer.written_tokens:,} written in {passes + len(replies):,} passes, "
    line += f"{1 + accepted / max(passes, 1):.2f} tokens per pass"
    if not all(reply.is_over or reply.cancelled for reply in replies):
        line += "; then the client left"
    _log.info(line + "".join(f"; {remark}" for remark in answer.plan.remarks))
