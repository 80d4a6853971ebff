"""Support for compat.py: decide which calls can use drafts, and keep state between calls."""

import logging
import weakref
from collections.abc import Iterator, Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from prompt_lookup.chat.tokenizer import Tokenizer
from prompt_lookup.core.errors import InputError
from prompt_lookup.core.runner import Runner
from prompt_lookup.drafters.factory import DrafterFactory
from prompt_lookup.drafters.memory import Memory
from prompt_lookup.runners.mlx_lm import known
from prompt_lookup.runners.mlx_lm.adapter import Adapter
from prompt_lookup.runners.mlx_lm.callers_cache import OnCallersCache, is_usual
from prompt_lookup.runners.mlx_lm.generation import MlxLmGeneration, Output
from prompt_lookup.runners.mlx_lm.loading import our_tokenizer, stop_ids, wrap

_OURS = {"sampler", "logits_processors", "prompt_cache", "prefill_step_size"}
_OURS |= {"prompt_progress_callback"}
_IDLE = {"kv_group_size", "quantized_kv_start", "num_draft_tokens"}  # `auto` sizes its own drafts
_NONE_BY_DEFAULT = {"kv_bits", "max_kv_size", "input_embeddings"}
_NO_LIMIT = 2**31  # mlx-lm lets a text run past the model's context
_PADDING = 0.01  # vocabulary sizes may differ by this fraction, even with the same tokenizer
_log = logging.getLogger(__name__)


@dataclass
class _Prepared:
    """The state that is kept between calls, for as long as the caller's model exists."""

    # if the caller swaps layers, as for LoRA, the model is checked again
    modules: list[tuple[int, type]]
    runner: Runner
    tokenizer: Tokenizer | None = None
    memory: Memory = field(default_factory=Memory)
    drafting: DrafterFactory | None = None


_prepared: dict[int, _Prepared] = {}


def _prepare(model: Any, tokenizer: Any) -> _Prepared:
    modules = [(id(module), type(module)) for module in model.modules()]
    if id(model) not in _prepared or _prepared[id(model)].modules != modules:
        runner: Any = wrap(model, stop_ids(tokenizer), {})
        if isinstance(runner.target, Adapter):
            runner.target.needs_checkpoints = False  # no later call rewinds this cache
        runner.target.inner = weakref.proxy(model)  # so that `del model` frees its memory
        _prepared[id(model)] = _Prepared(modules, runner)
        weakref.finalize(model, _prepared.pop, id(model), None)
    return _prepared[id(model)]


def obstacle(
    model: Any, tokenizer: Any, draft_model: Any, options: Mapping[str, Any]
) -> str | None:
    """Return the reason why this call cannot use drafts, or None if it can."""
    for name, value in options.items():
        if name not in _OURS | _IDLE and not (name in _NONE_BY_DEFAULT and value is None):
            return name
    models = [model, draft_model] if isinstance(draft_model, nn.Module) else [model]
    if any(map(known.is_sharded, models)):  # each rank would size its own drafts
        return "A sharded model"
    if any(map(known.drops_out, models)):  # a guess would consume the caller's random numbers
        return "Dropout in training mode"
    if not _prepare(model, tokenizer).runner.takes_drafts:
        return "This model"
    if (theirs := options.get("prompt_cache")) is not None:
        if draft_model is not None:
            return "A prompt_cache with a draft_model"
        if not is_usual(model, theirs):
            return "This kind of prompt_cache"
    return None


def _drafting(model: Any, tokenizer: Any, draft_model: Any) -> DrafterFactory:
    own = _prepare(model, tokenizer)
    if own.drafting is None:
        try:
            own.tokenizer = our_tokenizer(model, tokenizer)
        except (InputError, AttributeError, NotImplementedError) as error:
            _log.warning(f"Guesses come from the text alone, with no prior ({error}).")
    shared: Any = {"tokenizer": own.tokenizer, "memory": own.memory}
    shared["identity"] = own.runner.traits.identity
    own.drafting = own.drafting or DrafterFactory(**shared)
    if draft_model is None:
        return own.drafting
    if isinstance(draft_model, nn.Module):  # otherwise it is from `load_draft_model`
        draft_model = _prepare(draft_model, tokenizer).runner
        _check_vocabulary(draft_model.args.vocab_size, own.runner.args.vocab_size)
    return DrafterFactory(draft_model=draft_model, **shared)


def _check_vocabulary(draft_size: int, size: int) -> None:
    """Warn if the vocabulary sizes differ.

    An mlx-lm model comes without its tokenizer, so only the sizes can be compared.
    """
    if abs(draft_size - size) > _PADDING * size:
        _log.warning(
            f"The draft model has {draft_size:,} tokens and the model {size:,}. If their "
            "vocabularies differ, load it with prompt_lookup.load_draft_model(name, tokenizer)."
        )


def token_steps(
    model: Any,
    tokenizer: Any,
    prompt: list[int],
    max_tokens: int,
    draft_model: Any,
    stream: Any,
    options: Mapping[str, Any],
) -> Iterator[Output]:
    runner: Any = copy(_prepare(model, tokenizer).runner)
    if (theirs := options.get("prompt_cache")) is not None:
        runner = Runner(OnCallersCache(runner.target, theirs), runner.traits)
    runner.args = replace(runner.args, max_position_embeddings=_NO_LIMIT)
    runner.eos_ids = frozenset(tokenizer.eos_token_ids)
    runner.prefill_step = options.get("prefill_step_size") or runner.prefill_step
    drafter = _drafting(model, tokenizer, draft_model).new()
    limit = max_tokens if max_tokens > 0 else _NO_LIMIT
    outputs = MlxLmGeneration(
        runner, runner.make_cache(), prompt, limit, drafter, options
    ).outputs()
    while True:
        with mx.stream(stream):  # the stream is not active while the caller's code runs
            output = next(outputs, None)
        if output is None:
            return
        yield output
