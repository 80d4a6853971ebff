"""A stream of requests through the engine, with the results in the same order."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from prompt_lookup.chat.tokenizer import Tokenizer
from prompt_lookup.decoder import Drafter
from prompt_lookup.drafters.memory import Memory
from prompt_lookup.engine.drafting import Drafting
from prompt_lookup.engine.engine import Engine
from prompt_lookup.engine.prefixes import Prefixes
from prompt_lookup.engine.prompts import Prompt, chat_prompt, raw_prompt
from prompt_lookup.engine.reply import Reply
from prompt_lookup.engine.request import SETTINGS, Request
from prompt_lookup.errors import InputError
from prompt_lookup.ranges import PARALLEL
from prompt_lookup.target import Target

_SETTINGS = ("system", "raw", "json_schema", "chat_template_kwargs", *SETTINGS)
_SETTINGS += ("temperature", "top_logprobs")
_KEYS = ("id", "prompt", "messages", *_SETTINGS)
_MOST_HELD = 256  # results that may wait for an earlier one; then no new request is begun
_CACHE_BYTES = 2 * 10**9
Result = dict[str, Any]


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
    _check_keys(defaults, _SETTINGS)
    if isinstance(requests, str | Mapping):
        raise InputError("requests is a single request; put it in a list")
    if new_drafter is None:
        drafting = Drafting(tokenizer=tokenizer, memory=Memory())
    else:
        drafting = Drafting(new_drafter)
    batch = Batch(Engine(model, tokenizer, drafting, parallel, Prefixes(_CACHE_BYTES)), defaults)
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
        labels = {"id": line.get("id") if isinstance(line, Mapping) else None, **labels}
        try:
            request = self._request(line)
        except Exception as error:
            self._lines.append((labels, error))
        else:
            labels["seed"] = request.sampler.seed
            self._lines.append((labels, self._engine.submit(request)))

    def step(self) -> Iterator[Result]:
        """Run one pass, and yield the results whose turn has come."""
        self._engine.step()
        while self._lines and (result := _result(*self._lines[0])):
            self._lines.popleft()
            yield result

    def finished(self) -> list[Result]:
        """The results that still wait for an earlier one."""
        return [result for line in self._lines if (result := _result(*line))]

    def _request(self, line: object) -> Request:
        if isinstance(line, Exception):
            raise line
        if not isinstance(line, Mapping):
            raise InputError('this is not an object; give one like {"prompt": "..."}')
        _check_keys(line, _KEYS)
        asked = _stated(self._defaults) | _stated(line)
        request = Request.to(self._engine.model, self._prompt(asked), asked)
        return request.held_to(self._engine.tokenizer, asked.get("json_schema"))

    def _prompt(self, asked: dict[str, Any]) -> Prompt:
        prompt, messages, system = asked.get("prompt"), asked.get("messages"), asked.get("system")
        if (prompt is None) == (messages is None):
            raise InputError("give either a prompt or messages")
        if messages is None and not (isinstance(prompt, str) and prompt.strip()):
            raise InputError("the prompt is empty, or is not a string; give it some text")
        if prompt is None and not isinstance(messages, list | tuple):
            raise InputError('messages is not a list; give one of {"role": ..., "content": ...}')
        if not (isinstance(system, str | None) and isinstance(asked.get("raw", False), bool)):
            raise InputError("system must be a string, and raw must be true or false")
        if asked.get("raw") and (messages or system):
            raise InputError("messages and system need the chat template; drop raw")
        if not isinstance(options := asked.get("chat_template_kwargs", {}), Mapping):
            raise InputError('chat_template_kwargs is not an object; give one like {"name": true}')
        options = {**(self._defaults.get("chat_template_kwargs") or {}), **options}
        model, tokenizer = self._engine.model, self._engine.tokenizer
        if prompt and (asked.get("raw") or not (tokenizer.has_chat_template or system)):
            return raw_prompt(model, tokenizer, prompt)
        return chat_prompt(model, tokenizer, prompt or messages or [], system, options=options)


def _result(labels: Result, outcome: Reply | Exception) -> Result | None:
    error = outcome if isinstance(outcome, Exception) else outcome.error
    if isinstance(error, InputError):
        return labels | {"error": str(error)}
    if error:
        return labels | {"error": f"it failed ({type(error).__name__}: {error})"}
    return labels | outcome.record() if isinstance(outcome, Reply) and outcome.is_over else None


def _stated(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Without the settings that are null, and with OpenAI's names translated."""
    stated = {name: value for name, value in settings.items() if value is not None}
    for theirs, ours in (("temperature", "temp"), ("top_logprobs", "logprobs")):
        if theirs in stated:
            stated[ours] = stated.pop(theirs)
    return stated


def _check_keys(settings: Mapping[str, Any], known: tuple[str, ...]) -> None:
    if unknown := [key for key in settings if key not in known]:
        raise InputError(f"there is no setting {unknown[0]!r:.40}; use {', '.join(known)}")
