"""The one thread that runs the model, and the queue in front of it."""

import asyncio
import logging
from collections import deque
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import replace
from threading import Condition
from typing import NoReturn

from prompt_lookup import InputError, Piece
from prompt_lookup.batching import jobs
from prompt_lookup.batching.batch import Batch
from prompt_lookup.server.requests import Refusal
from prompt_lookup.server.tasks import Task

MOST_WAITING = 16
_log = logging.getLogger(__name__)


class Job(jobs.Job):
    def __init__(self, task: Task) -> None:
        order = jobs.Order(
            task.prompt_ids, task.max_tokens, task.sampler, task.stop, task.grammar, task.prediction
        )
        super().__init__(order, self._send)
        self.task = task
        self._loop = asyncio.get_running_loop()
        self._events: asyncio.Queue[Piece | Refusal] = asyncio.Queue()

    def _send(self, event: Piece | Exception) -> None:
        if isinstance(event, Piece):
            event = replace(event, step=None)
        elif isinstance(event, InputError):
            event = Refusal(str(event))
        elif not isinstance(event, Refusal):
            _log.error(f"error: a request failed with {type(event).__name__}")
            event = Refusal(f"the request failed ({type(event).__name__}: {event})", status=500)
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._events.put_nowait, event)

    async def pieces(self) -> AsyncIterator[Piece]:
        while not isinstance(event := await self._events.get(), Refusal):
            yield event
            if event.finish_reason:
                return
        raise event


class Worker:
    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._waiting: deque[Job] = deque()
        self._changed = Condition()

    def check_room(self) -> None:
        if len(self._waiting) >= MOST_WAITING:
            message = f"{MOST_WAITING} requests are waiting already; try again shortly"
            raise Refusal(message, code="rate_limit_exceeded", status=429)

    def submit(self, job: Job) -> None:
        with self._changed:
            self.check_room()
            self._waiting.append(job)
            self._changed.notify()

    def cancel(self, job: Job) -> None:
        with self._changed, suppress(ValueError):
            job.cancelled = True
            self._waiting.remove(job)
        job.send(Refusal("the client has gone", status=499))

    def run(self) -> NoReturn:
        """Until Ctrl-C."""
        batch, waiting = self._batch, self._waiting
        try:
            while True:
                with self._changed:
                    while not (waiting or batch.jobs):
                        self._changed.wait(0.2)  # so that it notices a signal to another thread
                    while waiting and batch.has_room(waiting[0]):
                        batch.add(waiting.popleft())
                batch.step()
        finally:
            for job in [*batch.jobs, *waiting.copy()]:
                job.send(Refusal("the server is stopping", status=503))
