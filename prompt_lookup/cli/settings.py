"""Every flag of main.py. To add one, add a line here; `args.NAME` then has its value."""

import json
import re
from argparse import ArgumentTypeError, BooleanOptionalAction
from contextlib import suppress
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

from prompt_lookup.cli.command import ranged
from prompt_lookup.cli.texts import LIMIT
from prompt_lookup.core import ranges
from prompt_lookup.core.ranges import MAX_TOKENS, SAMPLING, Range

RETRY_TEMP = 0.7  # a greedy reply would only come again
KEY_VARIABLE = "PROMPT_LOOKUP_API_KEY"

# Stored work is reused only under the same settings. A new setting counts, unless it is named here.
_CHANGE_NO_REPLY = """
    chat edit write allow_deletions force undo check check_timeout retries batch output report
    prompt_cache prompt_cache_size drafter n_draft ngram_max ngram_min short_tail most_recent
    no_prior draft_from draft_model remember color explain trace compare json quiet serve host port
    api_key allowed_origins cache_memory parallel
"""
_COUNT_BY_THEIR_CONTENT = "model adapter_path prompt file json_schema"
# These change a reply, but not the keys and values of a given text.
_COME_AFTER_THE_CACHE = """
    system raw no_thinking chat_template_config prefill_response context max_tokens temp top_p top_k
    min_p repetition_penalty seed frequency_penalty presence_penalty logit_bias logprobs stop
    control_tokens
"""


def spelt(name: str) -> str:
    return "--" + name.replace("_", "-")


def flag(default: object, metavar: str | None, help: str, **options: object) -> Any:
    """A field that is a flag too. `options` are argparse's, and `aliases` are other spellings."""
    return field(default=default, metadata={"metavar": metavar, "help": help, **options})


def switch(help: str) -> Any:
    return field(default=False, metadata={"help": help})


def number(default: float | None, allowed: Range, help: str, **options: object) -> Any:
    help += f" (default: {default:g})" if default else ""
    return flag(default, "N", help, type=ranged(allowed), **options)


def _filled(text: str) -> str:
    if not text:
        raise ArgumentTypeError("it is empty: give it some text")
    return text


def _path(text: str) -> str:
    if text.strip() in ("", "-"):
        raise ArgumentTypeError("it needs a path, or a command")
    return text


def _bias(text: str) -> dict[str, float]:
    """ID=AMOUNT, or a JSON object of those, as the server takes it."""
    with suppress(ValueError, AttributeError, RecursionError):
        token, _, amount = text.partition("=")
        bias = json.loads(text) if text.lstrip().startswith("{") else {token: float(amount)}
        if all(key.isdecimal() and value in ranges.BIAS for key, value in bias.items()):
            return bias
    raise ArgumentTypeError(f"give a token's id and {ranges.BIAS}, as in 42=-100")


def _origins(text: str) -> list[str]:
    """A browser sends no path, and no capitals."""
    origins = [each.strip().rstrip("/").lower() for each in text.split(",")]
    if not all(re.fullmatch(r"\*|[a-z][a-z+.-]*://[^/\s*]+", each) for each in origins):
        raise ArgumentTypeError("give each as http://localhost:3000, with no path")
    return origins


def _json_object(text: str) -> dict[str, object]:
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise ArgumentTypeError("""give a JSON object, as in '{"enable_thinking": false}'""")


@dataclass(frozen=True)
class InputFlags:
    """input"""

    prompt: str | None = flag(None, "TEXT", "what to ask; - reads stdin", aliases=["-p"])
    file: tuple[str, ...] = flag((), "PATH", f"text to put before it; repeatable, {LIMIT} in all")
    system: str | None = flag(None, "TEXT", "a system prompt", aliases=["--system-prompt"])
    raw: bool = switch("continue the text as it is, with no chat template")
    no_thinking: bool = switch("have a model that thinks answer at once")
    chat_template_config: dict[str, object] | None = flag(
        None, "JSON", "variables for the chat template", type=_json_object
    )
    prefill_response: str | None = flag(None, "TEXT", "begin the reply with this")
    chat: bool = switch("hold a conversation")
    batch: str | None = flag(
        None,
        "FILE",
        "answer each request, or each record whose {fields} --prompt names; - reads stdin",
        type=_filled,
    )
    output: str | None = flag(None, "FILE", "with --batch, write here, and resume", type=_path)
    report: bool = switch("check and time this machine; print one page")


@dataclass(frozen=True)
class EditFlags:
    """editing, as --prompt says"""

    edit: tuple[str, ...] = flag((), "PATH", "or PATH:40-75, or PATH::name; repeatable", type=_path)
    write: bool = switch("apply the diff")
    allow_deletions: bool = switch("accept a loss of code or text")
    force: bool = switch("accept whatever the guards find")
    check: str | None = flag(None, "COMMAND", "keep the edit only if this succeeds", type=_path)
    check_timeout: float = number(600, Range(float, 0.01, 10**6), "seconds for the check")
    retries: int | None = number(None, Range(int, 0, 20), "default: 0, but 1 with --check")
    undo: str | None = flag(None, "PATH", "take back the last edit [of PATH]", nargs="?", const="")


@dataclass(frozen=True)
class ModelFlags:
    """model"""

    model: str | None = flag(
        None,
        "MODEL",
        "a folder or a Hugging Face repo id (default: ./mlx_model if it exists; else "
        "Mistral-7B-Instruct in 4 bits with a GPU, and SmolLM2-360M-Instruct without)",
    )
    dtype: str | None = flag(
        None, None, "default: the weights' own", choices=["float32", "float16", "bfloat16"]
    )
    pure_mlx: bool = switch("without a GPU, still run the code that a Mac runs")
    adapter_path: str | None = flag(None, "DIR", "a LoRA adapter of mlx-lm's", type=_path)
    distributed: bool = switch("split it over the ranks that mlx.launch starts")
    context: int | None = number(None, Range(int, 2), "lower the model's context to N")
    prompt_cache: str | None = flag(None, "DIR", "keep what was read of long prompts", type=_path)
    prompt_cache_size: float = number(10, Range(float, 0, 100_000), "GB that that folder may hold")


@dataclass(frozen=True)
class SamplingFlags:
    """sampling"""

    max_tokens: int | None = number(
        None, Range(int, 1), f"default: {MAX_TOKENS}; with --edit, enough", aliases=["-m"]
    )
    temp: float = number(0.0, SAMPLING["temp"], "the temperature (default: 0, greedy)")
    top_p: float = number(1.0, SAMPLING["top_p"], "keep this share of the probability")
    top_k: int = number(0, SAMPLING["top_k"], "keep the N likeliest tokens")
    min_p: float = number(0.0, SAMPLING["min_p"], "drop tokens below N times the best")
    repetition_penalty: float = number(
        1.0, SAMPLING["repetition_penalty"], "above 1, discourages tokens that the text has"
    )
    seed: int | None = number(None, SAMPLING["seed"], "default: random, and printed")
    frequency_penalty: float = number(0.0, ranges.PENALTY, "taken off a token's logit for each use")
    presence_penalty: float = number(0.0, ranges.PENALTY, "taken off once, if it was used at all")
    logit_bias: tuple[dict[str, float], ...] = flag(
        (), "ID=B", "add B, from -100 to 100, to that token's logit; repeatable", type=_bias
    )
    stop: tuple[str, ...] = flag((), "TEXT", "end before this; repeatable", type=_filled)
    json_schema: str | None = flag(None, "PATH", "hold the reply to this JSON schema")


@dataclass(frozen=True)
class DraftingFlags:
    """drafting, which changes the speed and not the reply"""

    drafter: str = flag("auto", "D", "auto (default), lookup, ngram, model, none or FILE.py:CLASS")
    n_draft: int | None = number(
        None,
        Range(int, 0, 256),
        "guesses in a pass (default: auto measures what pays, lookup 10, ngram 7, model 3)",
        aliases=["--num-draft-tokens"],
    )
    ngram_max: int | None = number(None, Range(int, 1, 32), "longest n-gram (4; lookup 3)")
    ngram_min: int | None = number(None, Range(int, 1, 32), "shortest n-gram (1)")
    short_tail: bool = switch("lookup: use a match with fewer than --n-draft tokens after it too")
    most_recent: bool = switch("lookup: take the latest match, and not the first")
    no_prior: bool = switch("auto: guess from the text alone")
    draft_from: tuple[str, ...] = flag((), "PATH", "text to copy from, unseen by the model")
    draft_model: str | None = flag(None, "MODEL", "a small model to guess with")
    remember: str | None = flag(None, "PATH", "auto: keep what it learns here", type=_path)


@dataclass(frozen=True)
class OutputFlags:
    """output"""

    color: bool = field(
        default=None,  # type: ignore[assignment]  # until flags.py has looked at the terminal
        metadata={"help": "kept guesses in green", "action": BooleanOptionalAction},
    )
    explain: bool = switch("show each pass's draft and verdict on stderr")
    trace: str | None = flag(None, "FILE.html", "write a page of the reply's passes", type=_path)
    compare: bool = switch("also decode plainly; report speed-up and sameness")
    json: bool = switch("print one JSON object in place of the stream")
    logprobs: int | None = number(
        None, ranges.LOGPROBS, "in JSON, score each token and N rivals", nargs="?", const=0
    )
    quiet: bool = switch("print no statistics, progress or notes")


@dataclass(frozen=True)
class ServerFlags:
    """server"""

    serve: bool = switch("answer requests in OpenAI's and Anthropic's protocols")
    host: str = flag("127.0.0.1", "H", "default: %(default)s; any but loopback needs --api-key")
    port: int = number(8080, Range(int, 0, 65535), "0 takes any free one")
    api_key: str | None = flag(None, "K", f"the key that requests must give (or {KEY_VARIABLE})")
    allowed_origins: tuple[str, ...] = flag(
        (), "URL,...", "web pages that may ask (default: none)", type=_origins, action="extend"
    )
    control_tokens: bool = switch("let a raw prompt spell control tokens")
    cache_memory: float = number(2, Range(float, 0, 10_000), "GB for caches, also with --batch")
    parallel: int = number(4, ranges.PARALLEL, "replies that share a pass, also with --batch")


GROUPS = InputFlags, EditFlags, ModelFlags, SamplingFlags, DraftingFlags, OutputFlags, ServerFlags


@dataclass(frozen=True)
class Settings(
    InputFlags, EditFlags, ModelFlags, SamplingFlags, DraftingFlags, OutputFlags, ServerFlags
):
    @cached_property
    def stated(self) -> dict[str, object]:
        """Those that are not at their defaults."""
        values = vars(self)
        return {x.name: values[x.name] for x in fields(self) if values[x.name] != x.default}

    def deciding(self, only_the_cache: bool = False) -> dict[str, object]:
        """For a fingerprint. One at its default is left out, so a new flag changes no old one."""
        exempt = f"{_CHANGE_NO_REPLY} {_COUNT_BY_THEIR_CONTENT}".split()
        exempt += _COME_AFTER_THE_CACHE.split() if only_the_cache else []
        return {name: value for name, value in self.stated.items() if name not in exempt}

    @property
    def of_a_request(self) -> dict[str, Any]:
        """The settings for `Request.to`. A line of a batch or an HTTP request may override them."""
        same = {name: vars(self)[name] for name in (*SAMPLING, "logprobs", "stop")}
        bias = {token: amount for given in self.logit_bias for token, amount in given.items()}
        same["chat_template_kwargs"] = self.template_options
        return same | {"logit_bias": bias, "max_tokens": self.max_tokens or MAX_TOKENS}

    @property
    def template_options(self) -> dict[str, object]:
        """Variables for the chat template. Templates know the switch for thought by two names."""
        off = dict.fromkeys(("enable_thinking", "thinking"), False) if self.no_thinking else {}
        return {**(self.chat_template_config or {}), **off}

    @property
    def mode(self) -> str:
        """The job, unless it is one plain prompt and its reply."""
        modes = "undo", "serve", "batch", "report", "chat", "edit"
        return next((name for name in modes if name in self.stated), "")

    @property
    def stdin_readers(self) -> int:
        paths = [self.prompt, *self.file, *self.draft_from, self.json_schema, self.batch]
        return paths.count("-") + self.chat
