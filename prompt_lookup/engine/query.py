"""What a user asks for. Every front end describes its input with a `Query`.

A setting is validated here and nowhere else, so the command line, a batch, the Python functions
and the server all accept the same values. This file does not import MLX.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

from prompt_lookup.chat.grammars.wrappers import schema_among
from prompt_lookup.core.errors import InputError, SettingError
from prompt_lookup.core.ranges import BIAS, LOGPROBS, SAMPLING, Range

N_SEEDS = 2**63
RANGES = {**SAMPLING, "max_tokens": Range(int, 1), "logprobs": LOGPROBS, "top_logprobs": LOGPROBS}
_ALIASES = {"temperature": "temp", "max_completion_tokens": "max_tokens"}  # OpenAI's names
_THINKING = ("enable_thinking", "thinking")
_RETRY_TEMP = 0.7
_MOST_STOPS = 1000
_LONGEST_STOP = 1000  # characters
_TYPES: dict[str, tuple[Any, str]] = {
    "prompt": (str, "a string"),
    "messages": (list | tuple, 'a list of {"role": ..., "content": ...}'),
    "system": (str, "a string"),
    "raw": (bool, "true or false"),
    "chat_template_kwargs": (Mapping, 'an object, such as {"name": true}'),
    "prefill_response": (str, "a string"),
}
# The keys that `Query.updated` reads.
DECODING_KEYS = (*RANGES, *_ALIASES, "logit_bias", "stop", "json_schema", "response_format")
KEYS = (*_TYPES, *DECODING_KEYS)


@dataclass(frozen=True)
class Query:
    # The text: either a prompt or messages.
    prompt: str | None = None
    messages: Sequence[Any] | None = None
    instruction: str = ""  # follows the user's last words; this is --prompt in a batch
    # How the chat template presents it.
    raw: bool = False
    system: str | None = None
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    prefill_response: str = ""
    tools: Sequence[Mapping[str, Any]] = ()
    # What the reply must look like.
    json_schema: Any = None
    must_call: bool = False
    only_tool: str | None = None  # if set, no other tool may be called
    one_call: bool = False  # the reply may make at most one call
    stop: Sequence[str] = ()
    max_tokens: int | None = None
    # How its tokens are chosen and scored.
    sampling: Mapping[str, float] = field(default_factory=dict)  # arguments for `Sampler`
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: int | None = None

    def __post_init__(self) -> None:
        if self.prompt is not None and not (self.prompt if self.raw else self.prompt.strip()):
            raise InputError("the prompt is empty; give it some text")
        if self.prefill_response and self.is_constrained:
            raise InputError("a schema cannot continue the assistant's text; drop prefill_response")
        if self.raw and self.needs_template:
            raise InputError("messages, system and prefill_response need a chat template; drop raw")

    def updated(self, settings: Mapping[str, Any]) -> "Query":
        """Return a copy with these settings validated and applied. A null changes nothing."""
        changes = {
            _ALIASES.get(key, key): checked(key, settings[key])
            for key in KEYS
            if settings.get(key) is not None
        }
        sampling = {name: changes.pop(name) for name in SAMPLING if name in changes}
        changes["sampling"] = {**self.sampling, **sampling}
        options = template_options(changes.get("chat_template_kwargs", {}))
        changes["chat_template_kwargs"] = {**self.chat_template_kwargs, **options}
        if changes.keys() & {"logprobs", "top_logprobs"}:
            n_top = changes.pop("top_logprobs", 0)
            wanted = changes.get("logprobs", True)
            changes["logprobs"] = n_top or _n_alternatives(wanted)
        changes.pop("response_format", None)
        if (schema := schema_among(settings)) is not None:
            changes["json_schema"] = schema
        return replace(self, **changes)

    def for_retry(self, seed: int) -> "Query":
        """Return a copy that samples with a new seed, since a greedy retry repeats the reply."""
        return self.updated({"temp": self.sampling.get("temp") or _RETRY_TEMP, "seed": seed})

    @property
    def is_constrained(self) -> bool:
        """True if a grammar decides the whole answer."""
        return self.json_schema is not None or self.must_call

    @property
    def needs_template(self) -> bool:
        return self.messages is not None or bool(self.system or self.prefill_response)

    @property
    def callable_tools(self) -> list[Mapping[str, Any]]:
        """The definition of each function that the reply may call."""
        functions = (tool["function"] for tool in self.tools)
        return [each for each in functions if self.only_tool in (None, each["name"])]


def _n_alternatives(logprobs: bool | int) -> int | None:
    """Return how many alternatives to score for each token, or None to score nothing."""
    if isinstance(logprobs, bool):
        return 0 if logprobs else None
    return logprobs


def template_options(options: Mapping[str, Any], *thinks: object) -> dict[str, Any]:
    """Return the options with the thinking switch under both of the names that templates use.

    `thinks` are a protocol's own fields for that switch. Thinking is off if any setting says so.
    """
    stated = [x for x in (*thinks, *map(options.get, _THINKING)) if isinstance(x, bool)]
    if options.get("reasoning_effort") == "none":
        stated.append(False)
    switches = dict.fromkeys(_THINKING, all(stated)) if stated else {}
    return {**options, **switches}


def checked(key: str, value: Any) -> Any:
    """Return a setting's value in its normal form, or raise `SettingError`."""
    name = _ALIASES.get(key, key)
    if name in _TYPES and not isinstance(value, _TYPES[name][0]):
        raise SettingError(key, f"{key} cannot be {value!r:.40}; use {_TYPES[name][1]}")
    if name == "stop":
        value = stop_strings(value)
        if len(value) > _MOST_STOPS or any(len(text) > _LONGEST_STOP for text in value):
            most = f"{_MOST_STOPS:,} strings of {_LONGEST_STOP:,} characters"
            raise SettingError(key, f"stop takes at most {most}; give fewer or shorter ones")
    if name == "logit_bias":
        return _logit_bias(value)
    if name not in RANGES or (name == "logprobs" and isinstance(value, bool)):
        return value
    if RANGES[name].kind is int and isinstance(value, float) and value.is_integer():
        value = int(value)  # in JSON, 2.0 is an integer
    if name == "top_k" and value == -1:  # other servers' value for "off"
        value = 0
    if name == "seed" and type(value) is int:
        value %= N_SEEDS
    RANGES[name].check(key, value)
    return value


def stop_strings(stop: object) -> tuple[str, ...]:
    """Accept one string or a list. An empty string, which some clients send, means no stop."""
    stops = [stop] if isinstance(stop, str) else stop
    if not (isinstance(stops, list | tuple) and all(isinstance(text, str) for text in stops)):
        raise SettingError("stop", "stop is not text; give a string, or a list of strings")
    return tuple(text for text in stops if text)


def _logit_bias(given: Any) -> dict[int, float]:
    """JSON keys are strings, so a token id may be either a string or a number."""
    error = SettingError("logit_bias", f"logit_bias must give token ids, each with {BIAS}")
    if not isinstance(given, Mapping):
        raise error
    bias = {}
    for key, amount in given.items():
        token = int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 10 else key
        if not (isinstance(token, Integral) and amount in BIAS):
            raise error
        bias[int(token)] = amount
    return bias
