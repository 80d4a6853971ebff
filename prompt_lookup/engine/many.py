"""A stream of requests through the engine, with the results in the same order."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from prompt_lookup.chat.tokenizer import Tokenizer
from prompt_lookup.drafter import Drafter
from prompt_lookup.drafters.memory import Memory
from prompt_lookup.engine.batch_lines import (
    LABELS,
    LINE_SETTINGS,
    check_keys,
    in_openai_s_shape,
    request_of,
)
from prompt_lookup.engine.drafting import Drafting
from prompt_lookup.engine.engine import Engine
from prompt_lookup.engine.prefixes import Prefixes
from prompt_lookup.engine.reply import Reply
from prompt_lookup.errors import InputError
from prompt_lookup.ranges import PARALLEL
from prompt_lookup.runners.load import load
from prompt_lookup.runners.runner import Runner
from prompt_lookup.target import Target

_MOST_HELD = 256  # results that may wait for an earlier one; then no new request is begun
_CACHE_BYTES = 2 * 10**9
Result = dict[str, Any]


def generate(model: str | Path | None, prompt: str, **settings: Any) -> str:
    """Load a model, and return its answer to one prompt. `settings` are those of a batch's line."""
    check_keys(settings, LINE_SETTINGS)
    (result,) = generate_many(*load(model), [prompt], **{"max_tokens": 4096, **settings})
    if "error" in result:
        raise InputError(result["error"])
    if result["finish_reason"] == "length":
        logging.getLogger(__name__).warning(
            "The answer was cut; raise max_tokens, if there is room."
        )
    return result["answer"]


def generate_many(
    model: Target,
    tokenizer: Tokenizer,
    requests: Iterable[str | Mapping[str, Any]],
    parallel: int = 4,
    new_drafter: Callable[[], Drafter] | None = None,
    **defaults: Any,
) -> Iterator[Result]:
    """Answer up to `parallel` requests at once, and yield a result for each, in their order.

    A request is a prompt, or a mapping like a line of `--batch`, whose settings override
    `defaults`. One that fails yields an "error", and the others go on.
    """
    PARALLEL.check("parallel", parallel)
    check_keys(defaults, LINE_SETTINGS)
    if isinstance(requests, str | Mapping):
        raise InputError("requests is a single request; put it in a list")
    if new_drafter is None:
        drafting = Drafting(
            tokenizer=tokenizer, memory=Memory(), identity=Runner.of(model).traits.identity
        )
    else:
        drafting = Drafting(new_drafter)
    batch = Batch(
        Engine(model, tokenizer, drafting, parallel, Prefixes(_CACHE_BYTES, has_one_user=True)),
        defaults,
    )
    for request in requests:
        batch.add({"prompt": request} if isinstance(request, str) else request)
        while batch.is_full:
            yield from batch.step()
    while batch:
        yield from batch.step()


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

    def add(self, line: object, /, **labels: Any) -> None:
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
        {"response": in_openai_s_shape(result, labels["url"])} if "url" in labels else {}
    )
