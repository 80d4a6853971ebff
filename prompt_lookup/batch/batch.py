"""Feed a stream of requests to the engine, and return the results in the same order."""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any
from uuid import uuid4

from prompt_lookup.batch.job import Job, Result, described, outcome
from prompt_lookup.batch.lines import LABELS, LINE_KEYS, check_keys
from prompt_lookup.core.errors import InputError, require
from prompt_lookup.engine.building import build_request
from prompt_lookup.engine.engine import Engine
from prompt_lookup.engine.query import Query
from prompt_lookup.engine.reply import Reply

_MOST_HELD = 256  # no new request starts while this many results wait for an earlier one


class Batch:
    """A queue of batch lines: `add` submits a line, and `step` yields the finished results."""

    def __init__(self, engine: Engine, defaults: Query, model_name: str | None = None) -> None:
        """`model_name` is reported in the responses to lines in OpenAI's format."""
        self._engine = engine
        self._defaults = defaults
        self._model_name = model_name
        self._jobs: deque[tuple[Job, Result]] = deque()  # each job with its labels

    def __len__(self) -> int:
        return len(self._jobs)

    @property
    def is_full(self) -> bool:
        """Whether the caller should call `step` before it adds another line."""
        self._engine.admit()
        return self._engine.n_queued > 0 or len(self._jobs) >= _MOST_HELD

    def add(self, line: object, instruction: str = "", /, **labels: object) -> None:
        """Submit a line, whose result will include `labels`.

        A line that could not be read is passed as its exception.
        """
        given = line if isinstance(line, Mapping) else {}
        is_openai = "body" in given
        own = {key: given[key] for key in LABELS if key in given}
        labels = {"id": f"batch_req_{uuid4().hex}" if is_openai else None, **own, **labels}
        defaults = replace(self._defaults, instruction=instruction)
        try:
            job = self._openai_job(given, defaults) if is_openai else self._job(line, defaults)
        except Exception as error:
            failure: Result = {"error": described(error)}
            if is_openai:
                problem = {"code": "invalid_request_error", "message": failure["error"]}
                failure = {"response": None, "error": problem}
            job = Job([], failure.copy)
        self._jobs.append((job, labels))
        for reply in job.replies:
            self._engine.enqueue(reply)

    def _job(self, line: object, defaults: Query) -> Job:
        if isinstance(line, Exception):
            raise line
        if not isinstance(line, Mapping):
            raise InputError('this is not an object; give one like {"prompt": "..."}')
        check_keys(line, LINE_KEYS)
        engine = self._engine
        reply = Reply(build_request(defaults.updated(line), engine.model, engine.tokenizer))
        return Job([reply], partial(outcome, reply))

    def _openai_job(self, line: Mapping[str, Any], defaults: Query) -> Job:
        require("a line in OpenAI's format", "server", "pydantic")
        from prompt_lookup.batch.openai_lines import job_of

        return job_of(line, defaults, self._engine, self._model_name)

    def step(self, in_order: bool = True) -> Iterator[Result]:
        """Run one pass, and yield the finished results: in input order, or as soon as they are
        ready.
        """
        self._engine.step()
        for job, labels in list(self._jobs):
            if job.is_over:
                self._jobs.remove((job, labels))
                yield labels | job.result()
            elif in_order:
                return

    def finished(self) -> list[Result]:
        """Return the finished results that are still waiting for an earlier one."""
        return [labels | job.result() for job, labels in self._jobs if job.is_over]
