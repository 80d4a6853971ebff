"""decoder.py's loop for compat.py, with mlx-lm's kind of sampler, processors and cache."""

import logging
import weakref
from collections.abc import Generator, Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any

import mlx.core as mx

from prompt_lookup.chat.tokenizer import Tokenizer
from prompt_lookup.core.errors import InputError
from prompt_lookup.core.logits import Logits
from prompt_lookup.core.runner import Runner
from prompt_lookup.core.sampling import Sampler
from prompt_lookup.decoder import Generation, decode
from prompt_lookup.drafters.factory import DrafterFactory
from prompt_lookup.drafters.memory import Memory
from prompt_lookup.runners.mlx_lm.cache import LayerCaches
from prompt_lookup.runners.mlx_lm.callers_cache import CallersCache, is_usual
from prompt_lookup.runners.mlx_lm.loading import our_tokenizer, stop_ids, wrap

_OURS = {"sampler", "logits_processors", "prompt_cache", "prefill_step_size"}
_OURS |= {"prompt_progress_callback"}
_IDLE = {"kv_group_size", "quantized_kv_start", "num_draft_tokens"}  # `auto` sizes its own drafts
_NONE_BY_DEFAULT = {"kv_bits", "max_kv_size", "input_embeddings"}
_NO_LIMIT = 2**31  # mlx-lm lets a text run past the model's context
_log = logging.getLogger(__name__)


@dataclass
class _Prepared:
    """What lasts from one call to the next, for as long as the caller's model does."""

    modules: list[int]  # if the caller swaps layers, as for LoRA, the model is checked again
    runner: Runner
    tokenizer: Tokenizer | None = None
    memory: Memory = field(default_factory=Memory)
    drafting: DrafterFactory | None = None


_prepared: dict[int, _Prepared] = {}


def _prepare(model: Any, tokenizer: Any) -> _Prepared:
    modules = list(map(id, model.modules()))
    if id(model) not in _prepared or _prepared[id(model)].modules != modules:
        runner: Any = wrap(model, stop_ids(tokenizer), {})
        runner.args = replace(runner.args, max_position_embeddings=_NO_LIMIT)
        runner.target.inner = weakref.proxy(model)  # so that `del model` frees its memory
        _prepared[id(model)] = _Prepared(modules, runner)
        weakref.finalize(model, _prepared.pop, id(model), None)
    return _prepared[id(model)]


def obstacle(model: Any, tokenizer: Any, options: Mapping[str, Any]) -> str | None:
    """What keeps this call from making guesses, if anything does."""
    for name, value in options.items():
        if name not in _OURS | _IDLE and not (name in _NONE_BY_DEFAULT and value is None):
            return name
    runner = _prepare(model, tokenizer).runner
    if not runner.takes_drafts:
        return "This model"
    if (theirs := options.get("prompt_cache")) is not None and not is_usual(model, theirs):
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
    return DrafterFactory(draft_model=_prepare(draft_model, tokenizer).runner, **shared)


class _TheirPicks(Generation):
    """A pick is made only for a token that joins the reply, so a random stream is used in order."""

    options: Mapping[str, Any]
    start: int  # of the caller's prompt, after whatever their cache held
    logprobs: list[mx.array]

    def pick(self, logits: Logits, row: int, kept: list[int]) -> int:
        logits.require_finite()
        scores = logits.on_device(row)[None]
        processors = self.options.get("logits_processors") or ()
        history = mx.array(self.tokens[self.start :] + kept) if processors else None
        for processor in processors:
            scores = processor(history, scores)
        logprobs = scores - mx.logsumexp(scores, keepdims=True)
        self.logprobs.append(logprobs[0])
        if sampler := self.options.get("sampler"):
            return int(sampler(logprobs).item())
        return int(logprobs.argmax()) if processors else logits.best[row]


def token_steps(
    model: Any,
    tokenizer: Any,
    prompt: list[int],
    max_tokens: int,
    draft_model: Any,
    stream: Any,
    options: Mapping[str, Any],
) -> Generator[tuple[int, mx.array, bool], None, None]:
    """Each token, with the logprobs that it was picked from, and whether it was a guess."""
    runner = copy(_prepare(model, tokenizer).runner)
    runner.eos_ids = frozenset(tokenizer.eos_token_ids)
    runner.prefill_step = options.get("prefill_step_size") or runner.prefill_step
    drafter = _drafting(model, tokenizer, draft_model).new()
    cache = runner.make_cache()
    theirs = options.get("prompt_cache")
    callers = None
    if theirs is not None:
        assert isinstance(cache, LayerCaches)  # `obstacle` has seen to that
        callers = CallersCache(model, draft_model, theirs, cache)
    earlier = callers.tokens if callers else []

    limit = max_tokens if max_tokens > 0 else _NO_LIMIT
    generation = _TheirPicks(runner, cache, earlier + prompt, limit, drafter, Sampler())
    generation.options = options
    generation.start = len(earlier)
    generation.logprobs = []
    progress = options.get("prompt_progress_callback") or (lambda done, total: None)
    progress(0, len(prompt))
    steps = decode(generation)
    n_out = 0
    is_in_a_pass = False  # an error there may leave our cache half written
    try:
        while not generation.finished:
            if callers:
                callers.before_a_pass()
            is_in_a_pass = True
            with mx.stream(stream):
                while (step := next(steps)) is None:
                    if generation.in_prefill:
                        progress(cache.offset - len(earlier), len(prompt))
            is_in_a_pass = False
            for i, token in enumerate(step.tokens):
                n_out += 1
                yield token, generation.logprobs.pop(0), i < len(step.tokens) - 1
    finally:
        if callers and n_out and not is_in_a_pass:
            with mx.stream(stream):
                callers.update(generation.tokens[: generation.prompt_length + n_out])
