"""Whole answers from Python: to one prompt, or to many at once."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from prompt_lookup.batch.batch import Batch, Result
from prompt_lookup.batch.lines import (
    LINE_SETTINGS,
    check_keys,
)
from prompt_lookup.chat.tokenizer import Tokenizer
from prompt_lookup.core.drafter import Drafter
from prompt_lookup.core.errors import InputError
from prompt_lookup.core.ranges import PARALLEL
from prompt_lookup.core.runner import Runner
from prompt_lookup.core.target import Target
from prompt_lookup.drafters.factory import DrafterFactory
from prompt_lookup.drafters.memory import Memory
from prompt_lookup.engine.engine import Engine
from prompt_lookup.engine.prefix_cache import PrefixCache
from prompt_lookup.runners.load import load

_CACHE_BYTES = 2 * 10**9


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
        drafters = DrafterFactory(
            tokenizer=tokenizer, memory=Memory(), identity=Runner.of(model).traits.identity
        )
    else:
        drafters = DrafterFactory(new_drafter)
    batch = Batch(
        Engine(model, tokenizer, drafters, parallel, PrefixCache(_CACHE_BYTES, has_one_user=True)),
        defaults,
    )
    for request in requests:
        batch.add({"prompt": request} if isinstance(request, str) else request)
        while batch.is_full:
            yield from batch.step()
    while batch:
        yield from batch.step()
