"""All that decides one reply. It checks itself, so every front end takes the same values."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

from prompt_lookup.chat.prompts import Prompt
from prompt_lookup.chat.replies.constraint import constraint_for
from prompt_lookup.chat.replies.reply_format import ReplyFormat
from prompt_lookup.chat.tokenizer import Tokenizer
from prompt_lookup.core.errors import SettingError
from prompt_lookup.core.ranges import BIAS, LOGPROBS, MAX_TOKENS, SAMPLING, Range
from prompt_lookup.core.sampling import Constraint, Sampler
from prompt_lookup.core.target import Target, checked_prompt
from prompt_lookup.engine.text import stop_strings

# What a user may set, under these names, by a flag, in a line of a batch or in an HTTP request.
SETTINGS = (*SAMPLING, "logit_bias", "logprobs", "max_tokens", "stop")
_NEVER = -1e9  # a bias that no logit makes up for
_SEEDS = 2**63


@dataclass(frozen=True)
class Request:
    prompt_ids: Sequence[int]
    max_tokens: int = MAX_TOKENS
    sampler: Sampler = field(default_factory=Sampler)
    stop: Sequence[str] = ()
    grammar: Constraint | None = None
    logprobs: int | None = None  # if set, each token is scored, with this many rivals
    continues: bool = False  # keep a space that begins the reply
    reply_format: ReplyFormat | None = None  # tells the thought, the answer and the calls apart
    has_schema: bool = False
    # These only save time.
    prediction: Sequence[int] = ()  # text to copy from, for this request alone
    checkpoints: Sequence[int] = ()  # lengths of the prefixes that later prompts may share
    is_keystroke: bool = False  # an editor's prompt, which makes its last one useless

    def __post_init__(self) -> None:
        Range(int, 1).check("max_tokens", self.max_tokens)
        if self.logprobs is not None:
            LOGPROBS.check("logprobs", self.logprobs)
        object.__setattr__(self, "stop", stop_strings(self.stop))

    @classmethod
    def to(
        cls,
        model: Target,
        prompt: Prompt,
        settings: Mapping[str, Any],
        prediction: Sequence[int] = (),
    ) -> "Request":
        """From the user's `SETTINGS`, where None is the default."""
        ids = checked_prompt(prompt.ids, model)
        stated = {name: settings[name] for name in SETTINGS if settings.get(name) is not None}
        for name in ("max_tokens", "top_k", "seed", "logprobs"):  # to JSON, 2.0 is an integer
            if isinstance(value := stated.get(name), float) and value.is_integer():
                stated[name] = int(value)
        stated.setdefault("seed", secrets.randbelow(10**6))
        if isinstance(stated.get("logprobs"), bool):
            stated["logprobs"] = 0 if stated["logprobs"] else None

        bias = dict.fromkeys(prompt.banned, _NEVER)
        bias |= _read_bias(stated.pop("logit_bias", {}), model.args.vocab_size)
        sampling = {name: stated.pop(name) for name in SAMPLING if name in stated}
        sampler = Sampler(**sampling, bias=tuple(bias.items()), prompt_length=len(ids))
        return cls(
            ids,
            sampler=sampler,
            continues=prompt.continues,
            reply_format=prompt.reply_format,
            prediction=prediction,
            checkpoints=prompt.checkpoints,
            **stated,
        )

    def held_to(self, tokenizer: Tokenizer, schema: Any, must_call: bool = False) -> "Request":
        """The same request, whose answer follows `schema`, and whose calls follow their tools'."""
        grammar = constraint_for(tokenizer, self.reply_format, schema, must_call, self.max_tokens)
        return replace(self, grammar=grammar, has_schema=schema is not None)

    def reseeded(self, step: int) -> "Request":
        """The same request, with a seed that is `step` higher."""
        seed = (self.sampler.seed + step) % _SEEDS
        return replace(self, sampler=replace(self.sampler, seed=seed))


def _read_bias(given: Any, vocab_size: int) -> dict[int, float]:
    """The keys of JSON are text, so an id may be either text or a number."""
    wrong = SettingError(
        "logit_bias", f"logit_bias must give some of the model's own ids, each with {BIAS}"
    )
    if not isinstance(given, Mapping):
        raise wrong
    bias = {}
    for key, amount in given.items():
        token = int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 10 else key
        if not (isinstance(token, Integral) and 0 <= int(token) < vocab_size and amount in BIAS):
            raise wrong
        bias[int(token)] = amount
    return bias
