"""The one thread that runs the model, and the queue in front of it."""

import asyncio
import logging
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from threading import Condition
from typing import NoReturn

import numpy as np

from prompt_lookup import InputError, Piece, Tokenizer
from prompt_lookup.batching.batch import Batch
from prompt_lookup.batching.jobs import Job
from prompt_lookup.server.events import Logprobs, Scored
from prompt_lookup.server.requests import Refusal
from prompt_lookup.server.tasks import Task

MOST_WAITING = 16
_LEAST_LOGPROB = -9999.0  # JSON has no infinity
_log = logging.getLogger(__name__)
_Sent = tuple[int, Piece, Logprobs | None]  # the number of a reply, and more of it


class Ticket:
    """A request on its way between the event loop, which makes it, and the worker."""

    def __init__(self, task: Task, tokenizer: Tokenizer) -> None:
        self.task, self._tokenizer = task, tokenizer
        self.jobs = [Job(task.order(i), partial(self._send, i)) for i in range(task.n)]
        self._loop = asyncio.get_running_loop()
        self._sent: asyncio.Queue[_Sent | Refusal] = asyncio.Queue()

    @property
    def cancelled(self) -> bool:
        return all(job.cancelled for job in self.jobs)

    def _send(self, i: int, event: Piece | Exception) -> None:
        """The worker calls this, and never waits for the client."""
        sent: _Sent | Refusal
        if isinstance(event, Piece):  # its step is dropped, because that holds the pass's logits
            sent = i, replace(event, step=None), self._logprobs(event)
        elif isinstance(event, Refusal):
            sent = event
        elif isinstance(event, InputError):
            sent = Refusal(str(event))
        else:
            _log.error(f"error: a request failed with {type(event).__name__}")
            sent = Refusal(f"the request failed ({type(event).__name__}: {event})", status=500)
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._sent.put_nowait, sent)

    def _logprobs(self, piece: Piece) -> Logprobs | None:
        """The model's own, before any penalty, bias, temperature or schema."""
        if (n := self.task.logprobs) is None or not (piece.step and piece.tokens):
            return None
        found = []
        for token, row in zip(piece.tokens, piece.step.logits[piece.step.rows], strict=False):
            row = row.astype(np.float64) - row.max()
            row = np.maximum(row - np.log(np.exp(row).sum()), _LEAST_LOGPROB)
            top = sorted(np.argpartition(-row, n)[:n].tolist(), key=lambda i: (-row[i], i))
            own, *others = (
                Scored(self._tokenizer.spelling(i), float(row[i])) for i in [token, *top]
            )
            found.append((own, others))
        return Logprobs(found)

    async def pieces(self) -> AsyncIterator[_Sent]:
        running = len(self.jobs)
        while running:
            if isinstance(sent := await self._sent.get(), Refusal):
                raise sent
            running -= sent[1].finish_reason is not None
            yield sent


class Worker:
    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._waiting: deque[deque[Job]] = deque()  # for each request, its jobs that wait
        self._changed = Condition()

    def check_room(self) -> None:
        if len(self._waiting) >= MOST_WAITING:
            message = f"{MOST_WAITING} requests are waiting already; try again shortly"
            raise Refusal(message, code="rate_limit_exceeded", status=429)

    def submit(self, ticket: Ticket) -> None:
        with self._changed:
            self.check_room()
            self._waiting.append(deque(ticket.jobs))
            self._changed.notify()

    def cancel(self, ticket: Ticket) -> None:
        with self._changed:
            for job in ticket.jobs:
                job.cancelled = True
            self._waiting = deque(jobs for jobs in self._waiting if not jobs[0].cancelled)
        ticket.jobs[0].send(Refusal("the client has gone", status=499))

    def run(self, on_idle: Callable[[], None]) -> NoReturn:
        """Until Ctrl-C."""
        try:
            while True:
                self._admit()
                if self._batch.jobs:
                    self._batch.step()
                else:
                    on_idle()
        finally:
            waiting = [jobs[0] for jobs in self._waiting.copy() if jobs]
            for job in [*self._batch.jobs, *waiting]:
                job.send(Refusal("the server is stopping", status=503))

    def _admit(self) -> None:
        """Move requests from the queue to the batch, in order, for as long as they fit."""
        with self._changed:
            if not (self._waiting or self._batch.jobs):
                self._changed.wait(0.2)  # so that it notices a signal that another thread caught
            while self._waiting and self._batch.has_room(self._waiting[0][0]):
                self._batch.add(self._waiting[0].popleft())
                if not self._waiting[0]:
                    self._waiting.popleft()
