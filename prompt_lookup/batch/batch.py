"""A stream of requests through the engine, with the results in the same order."""

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

from prompt_lookup.batch.lines import (
    LABELS,
    openai_response,
    request_of,
)
from prompt_lookup.core.errors import InputError
from prompt_lookup.engine.engine import Engine
from prompt_lookup.engine.reply import Reply

_MOST_HELD = 256  # results that may wait for an earlier one; then no new request is begun
Result = dict[str, Any]


class Batch:
    """Lines of a batch go in at the back, and their results come out at the front."""

    def __init__(self, engine: Engine, defaults: Mapping[str, Any]) -> None:
        self._engine = engine
        self._defaults = defaults
        self._lines: deque[tuple[Result, Reply | Exception]] = deque()  # each with its labels

    def __len__(self) -> int:
        return len(self._lines)

    @property
    def is_full(self) -> bool:
        """Whether `step` should come before another line is added."""
        self._engine.admit()
        return self._engine.n_queued > 0 or len(self._lines) >= _MOST_HELD

    def add(self, line: object, /, **labels: object) -> None:
        """`labels` go into the result. An exception stands for a line that could not be read."""
        given = line if isinstance(line, Mapping) else {}
        labels = {"id": None, **{key: given[key] for key in LABELS if key in given}, **labels}
        labels |= {"url": given.get("url")} if "body" in given else {}
        try:
            if isinstance(line, Exception):
                raise line
            request = request_of(line, self._defaults, self._engine.model, self._engine.tokenizer)
        except Exception as error:
            self._lines.append((labels, error))
        else:
            labels["seed"] = request.sampler.seed
            self._lines.append((labels, self._engine.submit(request)))

    def step(self, in_order: bool = True) -> Iterator[Result]:
        """Run one pass, and yield the results whose turn has come; or else all that are ready."""
        self._engine.step()
        for line in () if in_order else list(self._lines):
            if result := _result(*line):
                self._lines.remove(line)
                yield result
        while self._lines and (result := _result(*self._lines[0])):
            self._lines.popleft()
            yield result

    def finished(self) -> list[Result]:
        """The results that still wait for an earlier one."""
        return [result for line in self._lines if (result := _result(*line))]


def _result(labels: Result, outcome: Reply | Exception) -> Result | None:
    error = outcome if isinstance(outcome, Exception) else outcome.error
    if isinstance(error, InputError):
        return labels | {"error": str(error)}
    if error:
        return labels | {"error": f"it failed ({type(error).__name__}: {error})"}
    if not (isinstance(outcome, Reply) and outcome.is_over):
        return None
    result = labels | outcome.record()
    return result | (
        {"response": openai_response(result, labels["url"])} if "url" in labels else {}
    )
