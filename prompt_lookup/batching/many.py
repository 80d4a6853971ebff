"""A stream of requests through a batch, with the results in the same order."""

import json
import secrets
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache, partial
from typing import Any

from prompt_lookup.batching.batch import Batch
from prompt_lookup.batching.jobs import Job, Order
from prompt_lookup.draft import Drafter
from prompt_lookup.drafters.auto import AutoDrafter
from prompt_lookup.drafters.budget import Budget
from prompt_lookup.drafters.memory import Memory
from prompt_lookup.errors import InputError, reading
from prompt_lookup.grammar import Grammar
from prompt_lookup.ranges import PARALLEL, SAMPLING, Range
from prompt_lookup.sampling import Sampler
from prompt_lookup.storage.learnt import load_prior
from prompt_lookup.tally import Tally
from prompt_lookup.target import Target
from prompt_lookup.text import Piece
from prompt_lookup.tokenizing.tokenizer import Tokenizer

_SETTINGS = ("system", "raw", "max_tokens", "stop", "json_schema", *SAMPLING, "temperature")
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
        shared: Any = {"prior": load_prior(tokenizer), "budget": Budget(), "memory": Memory()}
        new_drafter = partial(AutoDrafter, **shared)
    batch = Batch(model, tokenizer, new_drafter, parallel, _CACHE_BYTES)
    line = Line(batch, model, tokenizer, defaults)
    for request in requests:
        line.join({"prompt": request} if isinstance(request, str) else request)
        while line.is_full:
            yield from line.step()
    while line:
        yield from line.step()


class _Place:
    """A request's place in the line, and its result as that grows."""

    def __init__(self, labels: Result) -> None:
        self.labels, self.tally = labels, Tally([])
        self.result: Result | None = None

    def receive(self, event: Piece | Exception) -> None:
        if isinstance(event, InputError):
            self.result = self.labels | {"error": str(event)}
        elif isinstance(event, Exception):
            self.result = self.labels | {"error": f"it failed ({type(event).__name__}: {event})"}
        else:
            self.tally.add(event)
            if event.finish_reason:
                self.result = self.labels | self.tally.record()


class Line:
    """Requests join at the back, and their results leave at the front."""

    def __init__(
        self, batch: Batch, model: Target, tokenizer: Tokenizer, defaults: Mapping[str, Any]
    ) -> None:
        self._batch, self._model, self._tokenizer = batch, model, tokenizer
        self._defaults = defaults
        self._places: deque[_Place] = deque()
        self._next: deque[Job] = deque()  # these wait for room in the batch
        self._grammar = lru_cache(8)(lambda schema: Grammar(tokenizer, json.loads(schema)))

    def __len__(self) -> int:
        return len(self._places)

    @property
    def is_full(self) -> bool:
        """Whether `step` should come before another request joins."""
        return bool(self._next) or len(self._places) >= _MOST_HELD

    def join(self, request: object, **labels: Any) -> None:
        """`labels` go into the result. An exception stands for a request that could not be read."""
        name = request.get("id") if isinstance(request, Mapping) else None
        self._places.append(place := _Place({"id": name, **labels}))
        try:
            order = self._order(request)
        except Exception as error:
            place.receive(error)
        else:
            place.tally.prompt_ids = list(order.prompt_ids)
            place.labels["seed"] = order.sampler.seed
            self._next.append(Job(order, place.receive))
            self._admit()

    def step(self) -> Iterator[Result]:
        """Run one pass, and yield the results whose turn has come."""
        self._admit()
        self._batch.step()
        self._admit()
        while self._places and (result := self._places[0].result):
            self._places.popleft()
            yield result

    def finished(self) -> list[Result]:
        """The results that still wait for an earlier one."""
        return [place.result for place in self._places if place.result]

    def _admit(self) -> None:
        while self._next and self._batch.has_room(self._next[0]):
            self._batch.add(self._next.popleft())

    def _order(self, request: object) -> Order:
        if isinstance(request, Exception):
            raise request
        if not isinstance(request, Mapping):
            raise InputError('this is not an object; give one like {"prompt": "..."}')
        _check_keys(request, _KEYS)
        asked = _stated(self._defaults) | _stated(request)
        asked.setdefault("seed", secrets.randbelow(10**6))
        sampler = Sampler(**{name: asked[name] for name in SAMPLING if name in asked})
        Range(int, 1).check("max_tokens", limit := asked.get("max_tokens", 256))
        stop, schema = asked.get("stop", ()), asked.get("json_schema")
        stop = [stop] if isinstance(stop, str) else stop
        if not (isinstance(stop, list | tuple) and all(isinstance(text, str) for text in stop)):
            raise InputError("stop is not text; give a string, or a list of strings")
        grammar = None if schema is None else self._grammar(json.dumps(schema))
        return Order(self._prompt_ids(asked), limit, sampler, stop, grammar)

    def _prompt_ids(self, asked: dict[str, Any]) -> list[int]:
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
            raise InputError("messages and system need a chat layout; drop raw")
        with reading("the text", "give whole characters"):  # JSON can spell half of one
            text = prompt or json.dumps(messages, ensure_ascii=False)
            (text + (system or "")).encode()
        if prompt:
            self._tokenizer.check_length(prompt, self._model.args.max_position_embeddings)
            if asked.get("raw") or not (self._tokenizer.has_layout or system):
                return self._tokenizer.encode(prompt)
        return self._tokenizer.encode_chat(prompt or messages or [], system)


def _stated(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Without the settings that are null, and with OpenAI's name for `temp` translated."""
    return {"temp" if k == "temperature" else k: v for k, v in settings.items() if v is not None}


def _check_keys(settings: Mapping[str, Any], known: tuple[str, ...]) -> None:
    if unknown := [key for key in settings if key not in known]:
        raise InputError(f"there is no setting {unknown[0]!r:.40}; use {', '.join(known)}")
