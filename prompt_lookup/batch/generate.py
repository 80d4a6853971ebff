"""Generate complete answers from Python, for one prompt or for many at once."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from threading import Thread, current_thread
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from prompt_lookup.batch.batch import Batch
from prompt_lookup.batch.job import Result
from prompt_lookup.batch.lines import check_keys
from prompt_lookup.chat.tokenizer import Tokenizer, check_tokenizer
from prompt_lookup.core.errors import InputError
from prompt_lookup.core.ranges import PARALLEL
from prompt_lookup.core.runner import Runner
from prompt_lookup.core.target import Target, check_model
from prompt_lookup.decoder import Drafter
from prompt_lookup.drafters.factory import BUILT_IN, DrafterFactory, named_arguments
from prompt_lookup.drafters.memory import Memory
from prompt_lookup.engine.building import build_request
from prompt_lookup.engine.engine import Engine
from prompt_lookup.engine.prefix_cache import PrefixCache
from prompt_lookup.engine.query import KEYS, Query
from prompt_lookup.runners.load import load

_SETTINGS = [key for key in KEYS if key not in ("prompt", "messages")]
_CACHE_BYTES = 2 * 10**9
_Asked = str | Sequence[str | Mapping[str, Any]]  # a text, or messages
_CUT = "The answer was cut; raise max_tokens, if there is room."
_log = logging.getLogger(__name__)
_USAGE = "call generate(name, prompt), or generate(model, tokenizer, prompt) after load(name)"


class _ModelState(NamedTuple):
    """The state that `generate` keeps between calls, for as long as the caller's model exists."""

    thread: Thread  # MLX can finish a cache's lazy work only on the thread that began it
    tokenizer: Tokenizer
    drafters: DrafterFactory
    prefix_cache: PrefixCache


_model_states: WeakKeyDictionary[Runner, _ModelState] = WeakKeyDictionary()


def generate(
    model: Target | str | os.PathLike[str] | None,
    tokenizer: Tokenizer | _Asked | None = None,
    prompt: _Asked | None = None,
    *,
    drafter: str | Drafter | Callable[..., Drafter] = "auto",
    **settings: Any,
) -> str:
    """Return the answer to a text or a list of messages. `settings` are the keys of a batch line.

    `generate(name, prompt)` loads the model for this one call, and so takes no tokenizer. `drafter`
    is the name of a built-in drafter, a `Drafter`, or a subclass of `Drafter`.
    """
    check_keys(settings, _SETTINGS)
    if model is None or isinstance(model, str | os.PathLike):
        if (tokenizer is None) == (prompt is None):
            raise InputError(f"after a model's name, give the prompt and no tokenizer; {_USAGE}")
        line = _line(tokenizer if prompt is None else prompt)
        return _answer(*load(None if model is None else os.fspath(model)), line | settings, drafter)
    check_model(model)
    if tokenizer is None or prompt is None:
        raise InputError(f"a loaded model needs its tokenizer and a prompt; {_USAGE}")
    return _answer(model, check_tokenizer(tokenizer), _line(prompt) | settings, drafter)


def _line(prompt: object) -> dict[str, Any]:
    if isinstance(prompt, str):
        return {"prompt": prompt}
    if isinstance(prompt, list | tuple) and not any(isinstance(x, Integral) for x in prompt):
        return {"messages": prompt}
    raise InputError(
        "the prompt is neither a text nor a list of messages; give one of those, or give ids to "
        "PromptLookupDecoder.generate"
    )


def _answer(model: Target, tokenizer: Tokenizer, line: Mapping[str, Any], drafter: Any) -> str:
    runner = Runner.of(model)
    request = build_request(Query().updated(line), runner, tokenizer)
    # The state is removed while it is in use, so that neither another thread nor a call after
    # Ctrl-C can reuse it.
    lasting = _model_states.pop(runner, None) if drafter == "auto" else None
    if not (lasting and lasting.thread is current_thread() and lasting.tokenizer is tokenizer):
        drafters = _drafters(drafter, runner, tokenizer)
        lasting = _ModelState(current_thread(), tokenizer, drafters, _prefix_cache())
    engine = Engine(runner, tokenizer, lasting.drafters, 1, lasting.prefix_cache)
    reply = engine.submit(request)
    while engine.replies:
        engine.step()
    # Keep nothing for a model that we did not load, since its owner may train it between calls.
    if runner.traits.files and drafter == "auto":
        _model_states[runner] = lasting

    if reply.error:
        raise reply.error
    if reply.flaw:
        raise InputError(reply.flaw)
    if reply.finish_reason == "length":
        _log.warning(_CUT)
    return reply.thought_and_answer()[1]


def generate_many(
    model: Target,
    tokenizer: Tokenizer,
    requests: Iterable[str | Mapping[str, Any]],
    parallel: int = 4,
    new_drafter: Callable[[], Drafter] | None = None,
    **defaults: Any,
) -> Iterator[Result]:
    """Answer up to `parallel` requests at once, and yield their results in input order.

    A request is a prompt, or a mapping like a line of `--batch`, whose settings override
    `defaults`. A request that fails yields a result with an "error", and the others continue.
    """
    check_model(model)
    check_tokenizer(tokenizer)
    PARALLEL.check("parallel", parallel)
    check_keys(defaults, _SETTINGS)
    if isinstance(requests, str | Mapping):
        raise InputError("requests is a single request; put it in a list")
    drafters = _drafters(new_drafter or "auto", Runner.of(model), tokenizer)
    engine = Engine(model, tokenizer, drafters, parallel, _prefix_cache())
    batch = Batch(engine, Query().updated(defaults))
    for request in requests:
        batch.add({"prompt": request} if isinstance(request, str) else request)
        while batch.is_full:
            yield from _reporting_cuts(batch.step())
    while batch:
        yield from _reporting_cuts(batch.step())


def _reporting_cuts(results: Iterator[Result]) -> Iterator[Result]:
    for result in results:
        if result.get("finish_reason") == "length":
            _log.warning(_CUT)
        yield result


def _drafters(drafter: Any, model: Runner, tokenizer: Tokenizer) -> DrafterFactory:
    if isinstance(drafter, Drafter):
        return DrafterFactory(lambda: drafter)
    kind: Any = BUILT_IN.get(drafter) if isinstance(drafter, str) else drafter
    if not callable(kind):
        raise InputError(
            f"there is no drafter {drafter!r:.40}; use {', '.join(BUILT_IN)} or a class"
        )
    options = named_arguments(kind, model, tokenizer)
    identity = model.traits.identity
    return DrafterFactory(kind, options, tokenizer=tokenizer, memory=Memory(), identity=identity)


def _prefix_cache() -> PrefixCache:
    return PrefixCache(_CACHE_BYTES, has_one_user=True)
