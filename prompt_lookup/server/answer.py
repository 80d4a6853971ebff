"""The events and token usage of a request's replies, independent of any protocol's format."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from prompt_lookup.chat.replies.events import Arguments, Call, End, Event, Text, Thought
from prompt_lookup.chat.replies.splitter import Splitter
from prompt_lookup.core.errors import InputError
from prompt_lookup.engine.logprobs import Scored
from prompt_lookup.engine.reply import Reply
from prompt_lookup.engine.text import Piece
from prompt_lookup.server.bodies import Refusal
from prompt_lookup.server.planner import Plan

HEARTBEAT = 2.0  # seconds of silence after which a stream sends a keep-alive
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Logprobs:
    tokens: list[Scored]


class Answer:
    """Carries the replies to one HTTP request from the engine's thread to the event loop."""

    def __init__(self, plan: Plan, loop: asyncio.AbstractEventLoop | None) -> None:
        """If `loop` is None, the events may be read only after all the replies have finished."""
        self.plan = plan
        self.replies = [  # each reply uses the next seed
            Reply(plan.request.reseeded(i), partial(self._receive, i)) for i in range(plan.n)
        ]
        self.thought_tokens = 0  # counted over the passes that ended inside a thought
        self._loop = loop
        self._received: asyncio.Queue[tuple[int, Piece] | Refusal] = asyncio.Queue()

    def _receive(self, i: int, event: Piece | Exception) -> None:
        """Receive an event on the engine's thread, without ever waiting for the client."""
        received: tuple[int, Piece] | Refusal
        if isinstance(event, Piece):  # its step is dropped, because that holds the pass's logits
            received = i, replace(event, step=None)
        elif isinstance(event, Refusal):
            received = event
        elif isinstance(event, InputError):
            received = Refusal(str(event))
        else:
            _log.error(f"error: a request failed with {type(event).__name__}")
            received = Refusal(f"the request failed ({type(event).__name__}: {event})", status=500)
        if not self._loop:
            self._received.put_nowait(received)
            return
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._received.put_nowait, received)

    async def events(self) -> AsyncIterator[tuple[int, Event | Logprobs]]:
        """Yield each event with the index of its reply, since a request may ask for several
        replies.
        """
        request = self.plan.request
        splitters = [
            Splitter(request.reply_format, (request.prompt_ids, i)) for i in range(self.plan.n)
        ]
        running = self.plan.n
        while running:
            if isinstance(received := await self._received.get(), Refusal):
                raise received
            i, piece = received
            running -= piece.finish_reason is not None
            if piece.logprobs:
                yield i, Logprobs(list(piece.logprobs))
            if self.plan.only_reads:
                if piece.finish_reason:
                    yield i, End("length")
                continue
            for event in splitters[i].add(piece.text, piece.finish_reason, piece.stop_string):
                yield i, event
            self.thought_tokens += len(piece.tokens) * splitters[i].is_thinking

    @property
    def prompt_tokens(self) -> int:
        return len(self.plan.request.prompt_ids)

    @property
    def cached_tokens(self) -> int:
        return self.replies[0].cached_tokens

    @property
    def written_tokens(self) -> int:
        return 0 if self.plan.only_reads else sum(len(reply.tokens) for reply in self.replies)

    async def accepted_prediction(self) -> int:
        prediction = list(self.plan.request.prediction)
        each = [asyncio.to_thread(_in_common, prediction, x.tokens) for x in self.replies]
        return sum(await asyncio.gather(*each))


@dataclass
class Block:
    """A run of events of one kind: a thought, a text, or a call with its arguments."""

    start: Thought | Text | Call
    text: str = ""


@dataclass
class Choice:
    """One reply, assembled from its events."""

    blocks: list[Block] = field(default_factory=list)
    logprobs: list[Scored] = field(default_factory=list)
    end: End = End("stop")

    def opens_block(self, event: Event | Logprobs) -> bool:
        goes_on = self.blocks and type(self.blocks[-1].start) is type(event)
        return isinstance(event, Call) or (isinstance(event, Thought | Text) and not goes_on)

    def add(self, event: Event | Logprobs) -> None:
        if isinstance(event, Thought | Text | Call) and self.opens_block(event):
            self.blocks.append(Block(event))
        if isinstance(event, Thought | Text | Arguments):
            self.blocks[-1].text += event.text
        elif isinstance(event, Logprobs):
            self.logprobs += event.tokens
        elif isinstance(event, End):
            self.end = event


async def whole_choices(answer: Answer) -> list[Choice]:
    """Collect the complete replies.

    A call that was cut short is returned as text, so that no client tries to run it.
    """
    messages = [Choice() for _ in range(answer.plan.n)]
    async for i, event in answer.events():
        if isinstance(event, End) and event.unfinished:
            messages[i].blocks.pop()
            messages[i].add(Text(event.unfinished))
        messages[i].add(event)
    return messages


def server_sent(data: dict[str, Any], named: bool = False) -> str:
    name = f"event: {data['type']}\n" if named else ""
    return f"{name}data: {json.dumps(data)}\n\n"


async def never_silent(lines: AsyncIterator[str], beat: Callable[[], str]) -> AsyncIterator[str]:
    """Yield the lines, and `beat()` whenever the next is late, because clients drop a silent
    stream.
    """
    while True:
        coming = asyncio.ensure_future(anext(lines, None))
        try:
            while not coming.done():
                await asyncio.wait([coming], timeout=HEARTBEAT)
                if not coming.done():
                    yield beat()
        finally:
            coming.cancel()
        if (line := coming.result()) is None:
            return
        yield line


def _in_common(prediction: list[int], reply: list[int]) -> int:
    """Count the prediction's tokens that appear in the reply, in order.

    An isolated match is treated as a coincidence.
    """
    # Both are reversed, because runs are traced from the end and the starts are the likeliest to
    # agree.
    runs = _common_runs(prediction[::-1], reply[::-1]) if prediction else []
    return sum(size for size in runs if size >= min(2, len(prediction)))


def _common_runs(a: list[int], b: list[int]) -> list[int]:
    """Return the run lengths of a longest common subsequence, by Crochemore's bit-parallel method.

    Bit i of rows[j] is 0 if a[i] lengthens the best subsequence in common with b[:j].
    """
    places = dict.fromkeys(b, 0)
    for i, token in enumerate(a):
        if token in places:
            places[token] |= 1 << i
    rows = [ones := (1 << len(a)) - 1]
    for token in b:
        matches = rows[-1] & places[token]
        rows.append((rows[-1] + matches | rows[-1] - matches) & ones)
    i = len(a)
    j = len(b)
    runs = [0]
    while i and j:
        if a[i - 1] == b[j - 1]:
            i -= 1
            j -= 1
            runs[-1] += 1
            continue
        if rows[j] >> (i - 1) & 1:
            i -= 1
        else:
            j -= 1
        runs.append(0)
    return runs
