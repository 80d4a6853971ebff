"""Every flag of main.py. Each mode is a class, which inherits the flags that it shares.

To add a flag, add a line to a class. `args.NAME` then holds its value. A class's docstring is the
heading of its flags in --help.
"""

import re
from argparse import ArgumentTypeError, BooleanOptionalAction
from contextlib import suppress
from dataclasses import dataclass, field, fields
from functools import partial
from inspect import get_annotations
from typing import Any

from prompt_lookup.chat.messages import parsed
from prompt_lookup.cli.command import ranged
from prompt_lookup.cli.texts import LIMIT
from prompt_lookup.core.errors import SettingError
from prompt_lookup.core.ranges import BIAS, MAX_TOKENS, PARALLEL, Range
from prompt_lookup.engine.query import KEYS, RANGES, checked

KEY_VARIABLE = "PROMPT_LOOKUP_API_KEY"


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def declared_in(*groups: type) -> list[str]:
    """Return the names of the flags that these classes declare, without inherited ones."""
    return [name for group in groups for name in get_annotations(group)]


def flag(default: object, metavar: str | None, help: str, **options: object) -> Any:
    """Declare a dataclass field that is also a flag.

    `options` go to argparse, except `aliases`, which lists other spellings.
    """
    return field(default=default, metadata={"metavar": metavar, "help": help, **options})


def switch(help: str, action: object = "store_true") -> Any:
    return field(default=False, metadata={"help": help, "action": action})


def number(default: float | None, allowed: Range | str, help: str, **options: object) -> Any:
    """Declare a numeric flag.

    `allowed` is a range, or the name of the `Query` setting that validates the value.
    """
    help += f" (default: {default:g})" if default else ""
    parse = partial(_setting, allowed) if isinstance(allowed, str) else ranged(allowed)
    return flag(default, "N", help, type=parse, **options)


def _setting(name: str, text: str) -> Any:
    """Parse a number or JSON, and validate it as the `Query` setting `name`."""
    value = parsed(text)
    if name in RANGES and not (RANGES[name].kind is int and isinstance(value, int)):
        with suppress(ValueError):
            value = float(text)
    try:
        return checked(name, value)
    except SettingError as error:
        raise ArgumentTypeError(str(error)) from None


def _filled(text: str) -> str:
    if not text:
        raise ArgumentTypeError("it is empty: give it some text")
    return text


def _path(text: str) -> str:
    if text.strip() in ("", "-"):
        raise ArgumentTypeError("it needs a path, or a command")
    return text


def _bias(text: str) -> dict[str, float]:
    """Parse ID=AMOUNT, or a JSON object of ids and amounts as the server accepts."""
    with suppress(ValueError):
        token, _, amount = text.partition("=")
        bias = parsed(text) if text.lstrip().startswith("{") else {token: float(amount)}
        checked("logit_bias", bias)
        return bias
    raise ArgumentTypeError(f"give a token's id and {BIAS}, as in 42=-100")


def _origins(text: str) -> list[str]:
    """Parse a list of origins into the form that browsers send: in lower case, with no path."""
    origins = [each.strip().rstrip("/").lower() for each in text.split(",")]
    if not all(re.fullmatch(r"\*|[a-z][a-z+.-]*://[^/\s*]+", each) for each in origins):
        raise ArgumentTypeError("give each as http://localhost:3000, with no path")
    return origins


@dataclass(frozen=True)
class Settings:
    """messages"""

    mode = ""  # the name of the flag that selects the mode
    quiet: bool = switch("print no statistics, progress or notes")


@dataclass(frozen=True)
class ModelSettings(Settings):
    """model"""

    model: str | None = flag(
        None,
        "MODEL",
        "a folder or a Hugging Face repo id (default: ./mlx_model if it exists; otherwise "
        "Mistral-7B-Instruct in 4 bits with a GPU, and SmolLM2-360M-Instruct without one)",
    )
    dtype: str | None = flag(
        None, None, "default: that of the weights", choices=["float32", "float16", "bfloat16"]
    )
    pure_mlx: bool = switch("run the code that a Mac runs, even without a GPU")
    adapter_path: str | None = flag(None, "DIR", "a LoRA adapter in mlx-lm's format", type=_path)
    distributed: bool = switch("split the model over the ranks that mlx.launch starts")
    context: int | None = number(None, Range(int, 2), "lower the model's context to N tokens")


@dataclass(frozen=True)
class SamplingFlags:
    """sampling"""

    max_tokens: int | None = number(
        None,
        "max_tokens",
        f"the longest reply (default: {MAX_TOKENS}; with --edit, enough for the text)",
        aliases=["-m"],
    )
    temp: float = number(
        0.0, "temp", "the temperature (default: 0, which is greedy)", aliases=["--temperature"]
    )
    top_p: float = number(1.0, "top_p", "keep this share of the probability")
    top_k: int = number(0, "top_k", "keep the N likeliest tokens")
    min_p: float = number(0.0, "min_p", "drop tokens below N times the highest probability")
    repetition_penalty: float = number(
        1.0, "repetition_penalty", "above 1, discourages tokens that are already in the text"
    )
    seed: int | None = number(
        None, "seed", "the random seed (default: a new one, which is printed)"
    )
    frequency_penalty: float = number(0.0, "frequency_penalty", "lower a logit for each use")
    presence_penalty: float = number(0.0, "presence_penalty", "lower a logit once, after any use")
    logit_bias: tuple[dict[str, float], ...] = flag(
        (), "ID=B", "add B, from -100 to 100, to that token's logit; repeatable", type=_bias
    )


@dataclass(frozen=True)
class SpeedFlags:
    """drafting and caching, which change the speed and not the reply"""

    drafter: str = flag("auto", "D", "auto (default), lookup, ngram, model, none or FILE.py:CLASS")
    n_draft: int | None = number(
        None,
        Range(int, 0, 256),
        "guesses in a pass (default: auto measures what pays, lookup 10, ngram 7, model 3)",
        aliases=["--num-draft-tokens"],
    )
    ngram_max: int | None = number(None, Range(int, 1, 32), "longest n-gram (4; lookup 3)")
    ngram_min: int | None = number(None, Range(int, 1, 32), "shortest n-gram (1)")
    short_tail: bool = switch("lookup: also use a match with fewer than --n-draft tokens after it")
    most_recent: bool = switch("lookup: use the latest match instead of the first")
    no_prior: bool = switch("auto: guess from the text alone, without the built-in n-gram prior")
    draft_from: tuple[str, ...] = flag((), "PATH", "text to copy from, which the model never sees")
    draft_model: str | None = flag(None, "MODEL", "a small model that drafts new text")
    remember: str | None = flag(None, "PATH", "auto: learn across runs in this file", type=_path)
    prompt_cache: str | None = flag(None, "DIR", "store the KV cache of long prompts", type=_path)
    prompt_cache_size: float = number(10, Range(float, 0, 100_000), "that folder's limit, in GB")


@dataclass(frozen=True)
class DecodingSettings(SamplingFlags, SpeedFlags, ModelSettings):
    """chat template"""

    no_thinking: bool = switch("make a reasoning model answer without thinking first")
    chat_template_config: dict[str, object] | None = flag(
        None,
        "JSON",
        "variables for the chat template",
        type=partial(_setting, "chat_template_kwargs"),
    )

    def deciding(self, only_the_cache: bool = False) -> dict[str, object]:
        """Return the settings for a fingerprint of stored work.

        Defaults are left out, so that adding a flag does not change an old fingerprint.
        """
        exempt = _HASHED_BY_CONTENT + _CHANGE_NO_REPLY
        if only_the_cache:
            exempt += _CHANGE_NO_CACHE
        values = vars(self)
        stated = (each.name for each in fields(self) if values[each.name] != each.default)
        return {name: values[name] for name in stated if name not in exempt}


@dataclass(frozen=True)
class PromptFlags:
    """request"""

    prompt: str | None = flag(None, "TEXT", "what to ask; - reads stdin", aliases=["-p"])
    system: str | None = flag(None, "TEXT", "a system prompt", aliases=["-s", "--system-prompt"])
    logprobs: int | None = number(
        None, "logprobs", "in JSON, score each token and N alternatives", nargs="?", const=0
    )


@dataclass(frozen=True)
class RawFlags:
    """raw text"""

    raw: bool = switch("continue the text as it is, with no chat template")


@dataclass(frozen=True)
class ShapeFlags:
    """the form of the reply"""

    prefill_response: str | None = flag(None, "TEXT", "begin the reply with this text")
    stop: tuple[str, ...] = flag((), "TEXT", "end the reply before this text; repeatable")
    json_schema: str | None = flag(None, "PATH|JSON", "constrain the reply to this JSON schema")


@dataclass(frozen=True)
class EngineFlags:
    """several replies at once"""

    parallel: int = number(4, PARALLEL, "the number of replies that share a pass")
    cache_memory: float = number(2, Range(float, 0, 10_000), "the memory for KV caches, in GB")


@dataclass(frozen=True)
class ReplySettings(PromptFlags, DecodingSettings):
    """input and output"""

    file: tuple[str, ...] = flag(
        (),
        "PATH",
        f"a file, PATH:1-20 or PATH::name to put before the prompt; repeatable, {LIMIT} in all",
        aliases=["-f"],
    )
    color: bool = switch("show accepted guesses in green", BooleanOptionalAction)
    explain: bool = switch("show each pass's draft and verdict on stderr")
    trace: str | None = flag(None, "FILE.html", "write a web page of the passes", type=_path)
    compare: bool = switch("also decode without drafts, and compare the speed and the tokens")
    json: bool = switch("print JSON instead of text")


@dataclass(frozen=True)
class PromptSettings(RawFlags, ShapeFlags, ReplySettings):
    mode = "prompt"


@dataclass(frozen=True)
class ChatSettings(ShapeFlags, ReplySettings):
    """chat"""

    mode = "chat"
    chat: bool = switch("hold a conversation; /help lists its commands")


@dataclass(frozen=True)
class EditSettings(ReplySettings):
    """editing"""

    mode = "edit"
    edit: tuple[str, ...] = flag(
        (), "PATH", "the file, PATH:40-75 or PATH::name to change; repeatable", type=_path
    )
    write: bool = switch("apply the diff")
    allow_deletions: bool = switch("accept an edit that removes or changes existing text")
    force: bool = switch("accept an edit whatever the guards find")
    check: str | None = flag(None, "COMMAND", "keep the edit only if this succeeds", type=_path)
    check_timeout: float = number(600, Range(float, 0.01, 10**6), "seconds allowed for the check")
    retries: int | None = number(None, Range(int, 0, 20), "extra tries (default: 0; --check: 1)")


@dataclass(frozen=True)
class BatchSettings(EngineFlags, PromptFlags, RawFlags, ShapeFlags, DecodingSettings):
    """batch"""

    mode = "batch"
    batch: str = flag(
        None,
        "FILE",
        "answer each request, or each record whose {fields} --prompt names; - reads stdin",
        type=_filled,
    )
    output: str | None = flag(
        None, "FILE", "write JSON lines here, or a table if FILE ends in .csv; resumes", type=_path
    )
    json: bool = switch("write JSON lines, whatever the name of --output")


@dataclass(frozen=True)
class ServeSettings(EngineFlags, DecodingSettings):
    """server"""

    mode = "serve"
    serve: bool = switch("answer requests in OpenAI's and Anthropic's protocols")
    host: str = flag("127.0.0.1", "H", "default: 127.0.0.1; any but loopback needs --api-key")
    port: int = number(8080, Range(int, 0, 65535), "the port; 0 takes any free one")
    api_key: str | None = flag(None, "K", f"the key that requests must give (or {KEY_VARIABLE})")
    allowed_origins: tuple[str, ...] = flag(
        (), "URL,...", "web pages that may connect (default: none)", type=_origins, action="extend"
    )
    control_tokens: bool = switch("let a raw prompt spell out control tokens")


@dataclass(frozen=True)
class ReportSettings(ModelSettings):
    """report"""

    mode = "report"
    report: bool = switch("check and time this machine, and print one page")
    max_tokens: int = number(64, "max_tokens", "the longest reply", aliases=["-m"])
    draft_model: str | None = flag(None, "MODEL", "also time auto with this draft model")
    json: bool = switch("print JSON instead of text")


@dataclass(frozen=True)
class UndoSettings(Settings):
    """undo"""

    mode = "undo"
    undo: str = flag(None, "PATH", "revert the last edit [of PATH]", nargs="?", const="")


# The first mode in this list whose flag is given runs.
MODES = (
    UndoSettings,
    ServeSettings,
    BatchSettings,
    ReportSettings,
    EditSettings,
    ChatSettings,
    PromptSettings,
)

# Stored work is reused only under the same settings. A new flag counts unless it is exempted here.
_HASHED_BY_CONTENT = ["model", "adapter_path", "prompt", "file", "json_schema"]
_CHANGE_NO_REPLY = ["color", "explain", "trace", "compare", "chat"]
_CHANGE_NO_REPLY += declared_in(Settings, SpeedFlags, EngineFlags, BatchSettings)
# These may change a reply, but not the keys and values of a given text.
_CHANGE_NO_CACHE = [*KEYS, "no_thinking", "chat_template_config", "context"]
_CHANGE_NO_CACHE += declared_in(EditSettings, ServeSettings)
