"""main.py's command line. Help and mistaken flags come back at once, before MLX is imported."""

import argparse
import json
import os
import re
import secrets
import sys
from contextlib import suppress
from typing import Any

from prompt_lookup import __version__
from prompt_lookup.cli.command import Parser, ranged
from prompt_lookup.cli.foreign_flags import advice_for
from prompt_lookup.cli.listening import HOST, KEY_VARIABLE, PORT
from prompt_lookup.cli.settings import (
    CACHE_GB,
    CHECK_SECONDS,
    MAX_TOKENS,
    PARALLEL,
    PROMPT_CACHE_GB,
    Settings,
)
from prompt_lookup.cli.texts import LIMIT
from prompt_lookup.core import ranges
from prompt_lookup.core.ranges import SAMPLING, Range


def add_model_flags(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("model")
    add = group.add_argument
    add(
        "--model",
        help="a folder or a Hugging Face repo id (default: ./mlx_model if it exists; else "
        "Mistral-7B-Instruct in 4 bits with a GPU, and SmolLM2-360M-Instruct without)",
    )
    add("--dtype", choices=["float32", "float16", "bfloat16"], help="default: the weights' own")
    add("--pure-mlx", action="store_true", help="without a GPU, still run the code that a Mac runs")
    return group


def add_drafter_flags(group: argparse._ActionsContainer) -> None:
    """All but `--drafter` itself."""
    add = group.add_argument
    add(
        "--n-draft",
        "--num-draft-tokens",
        type=ranged(Range(int, 0, 256)),
        metavar="N",
        help="guesses in a pass (default: auto measures what pays, lookup 10, ngram 7, model 3)",
    )
    size = ranged(Range(int, 1, 32))
    add("--ngram-max", type=size, metavar="N", help="longest context looked up (4; lookup 3)")
    add("--ngram-min", type=size, metavar="N", help="shortest context looked up (1)")
    switch: Any = {"action": "store_const", "const": True}  # so that it is None unless given
    add("--short-tail", **switch, help="lookup: use a match with fewer than N tokens after it too")
    add("--most-recent", **switch, help="lookup: take the latest match, and not the first")
    add("--no-prior", action="store_true", help="auto: guess from the text alone")
    add(
        "--draft-from",
        action="append",
        default=[],
        metavar="PATH",
        help=f"text to copy from, which the model never sees; repeatable, {LIMIT} in all",
    )


def _add_server_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("server").add_argument
    add(
        "--serve", action="store_true", help="answer requests in OpenAI's and Anthropic's protocols"
    )
    add("--host", metavar="H", help=f"default: {HOST}; any but loopback needs --api-key")
    add("--port", type=ranged(Range(int, 0, 65535)), metavar="P", help=f"default: {PORT}")
    add("--api-key", metavar="K", help=f"the key that requests must give (or {KEY_VARIABLE})")
    add(
        "--allowed-origins",
        type=_origins,
        action="extend",
        default=[],
        metavar="URL,...",
        help="web pages that may ask, as in http://localhost:3000 (default: none)",
    )
    add("--control-tokens", action="store_true", help="let a raw prompt spell control tokens")
    add(
        "--cache-memory",
        type=ranged(Range(float, 0, 10_000)),
        metavar="GB",
        help=f"for running replies' caches, and as much for earlier ones' (default: {CACHE_GB:g})",
    )
    add(
        "--parallel",
        type=ranged(ranges.PARALLEL),
        metavar="N",
        help=f"how many replies share a pass, also for --batch (default: {PARALLEL})",
    )


def _bias(text: str) -> dict[str, float]:
    """An argparse type: ID=AMOUNT, or a JSON object of those, as the server takes it."""
    with suppress(ValueError, AttributeError, RecursionError):
        token, _, amount = text.partition("=")
        bias = json.loads(text) if text.lstrip().startswith("{") else {token: float(amount)}
        if all(key.isdecimal() and value in ranges.BIAS for key, value in bias.items()):
            return bias
    raise argparse.ArgumentTypeError(f"give a token's id and {ranges.BIAS}, as in 42=-100")


def _origins(text: str) -> list[str]:
    """An argparse type. A browser sends no path, and no capitals."""
    origins = [each.strip().rstrip("/").lower() for each in text.split(",")]
    if not all(re.fullmatch(r"\*|[a-z][a-z+.-]*://[^/\s*]+", each) for each in origins):
        raise argparse.ArgumentTypeError("give each as http://localhost:3000, with no path")
    return origins


def _json_object(text: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise argparse.ArgumentTypeError("""give a JSON object, as in '{"enable_thinking": false}'""")


def _parser() -> Parser:
    parser = Parser(
        usage="%(prog)s (--prompt TEXT | --chat | --batch FILE | --serve | --report) [options]",
        description="Generate a model's own text in fewer passes, by guessing from text seen.",
    )
    parser.add_argument("--version", action="version", version=f"mlx-prompt-lookup {__version__}")
    add = parser.add_argument_group("input").add_argument
    add("--prompt", "-p", metavar="TEXT", help="what to ask; - reads stdin")
    add(
        "--file",
        action="append",
        default=[],
        metavar="PATH",
        help=f"UTF-8 text to put before the prompt; - reads stdin; repeatable, {LIMIT} in all",
    )
    add("--system", "--system-prompt", metavar="TEXT", help="a system prompt")
    add("--raw", action="store_true", help="continue the text as it is, with no chat template")
    add("--no-thinking", action="store_true", help="have a model that thinks answer at once")
    add(
        "--chat-template-config",
        type=_json_object,
        metavar="JSON",
        help="variables for the chat template",
    )
    add("--prefill-response", metavar="TEXT", help="begin the reply with this")
    add("--chat", action="store_true", help="hold a conversation")
    add(
        "--edit",
        action="append",
        default=[],
        metavar="PATH",
        help="change this file, or PATH:40-75, or PATH::name, as --prompt says; repeatable",
    )
    add("--write", action="store_true", help="with --edit, apply the diff")
    add("--allow-deletions", action="store_true", help="with --edit, accept a loss of code or text")
    add("--force", action="store_true", help="with --edit, accept whatever the guards find")
    add(
        "--undo",
        nargs="?",
        const="",
        metavar="PATH",
        help="take back the last edit that was written, or the last of this file",
    )
    add("--check", metavar="COMMAND", help="with --write, keep the edit only if this succeeds")
    add(
        "--check-timeout",
        type=ranged(Range(float, 0.01, 10**6)),
        metavar="SECONDS",
        help=f"default: {CHECK_SECONDS}",
    )
    add(
        "--retries",
        type=ranged(Range(int, 0, 20)),
        metavar="N",
        help="with --edit, tell the model what failed, and ask again (default: 0; with --check, 1)",
    )
    add("--batch", metavar="FILE", help="answer each line of JSON in this file; - reads stdin")
    add("--output", metavar="FILE", help="with --batch, write here; the same command resumes")
    add("--report", action="store_true", help="check and time this machine; print one page")
    add = add_model_flags(parser).add_argument
    add("--adapter-path", metavar="DIR", help="a LoRA adapter, as mlx-lm writes it")
    add("--distributed", action="store_true", help="split it over the ranks that mlx.launch starts")

    add = parser.add_argument_group("long prompts").add_argument
    add("--context", type=ranged(Range(int, 2)), metavar="N", help="lower the model's context to N")
    add("--prompt-cache", metavar="DIR", help="keep what was read of long prompts in this folder")
    add(
        "--prompt-cache-size",
        type=ranged(Range(float, 0, 100_000)),
        metavar="GB",
        help=f"the most that folder holds (default: {PROMPT_CACHE_GB:g})",
    )

    add = parser.add_argument_group("sampling").add_argument
    add(
        "--max-tokens",
        "-m",
        type=ranged(Range(int, 1)),
        metavar="N",
        help=f"default: {MAX_TOKENS}; with --edit, enough for the file",
    )
    for name, default, metavar, text in [
        ("temp", 0.0, "T", "default: 0, greedy"),
        ("top_p", 1.0, "P", "keep the top P of the probability"),
        ("top_k", 0, "K", "keep the K likeliest tokens"),
        ("min_p", 0.0, "P", "drop tokens below P times the best"),
        ("repetition_penalty", 1.0, "R", "above 1, discourages tokens that the text already has"),
        ("seed", None, "N", "default: random, and printed"),
    ]:
        flag = "--" + name.replace("_", "-")
        add(flag, type=ranged(SAMPLING[name]), default=default, metavar=metavar, help=text)
    for name, text in [
        ("frequency_penalty", "taken off a token's logit for each time that the reply has it"),
        ("presence_penalty", "taken off once, if the reply has it at all"),
    ]:
        flag = "--" + name.replace("_", "-")
        add(flag, type=ranged(ranges.PENALTIES[name]), default=0.0, metavar="P", help=text)
    add(
        "--logit-bias",
        type=_bias,
        action="append",
        default=[],
        metavar="ID=B",
        help="add B, from -100 to 100, to that token's logit; repeatable",
    )
    add("--stop", action="append", default=[], metavar="TEXT", help="end before this; repeatable")
    add("--json-schema", metavar="PATH", help="hold the reply to this JSON schema")

    group = parser.add_argument_group("drafting, which changes the speed and not the reply")
    group.add_argument(
        "--drafter",
        default="auto",
        metavar="{auto,lookup,ngram,model,none}",
        help="how to guess (default: auto); FILE.py:CLASS runs a drafter of your own",
    )
    add_drafter_flags(group)
    group.add_argument("--draft-model", metavar="MODEL", help="a smaller model to ask when unsure")
    group.add_argument(
        "--remember", metavar="PATH", help="auto: keep what it learns from replies in this file"
    )

    add = parser.add_argument_group("output").add_argument
    add(
        "--color",
        action=argparse.BooleanOptionalAction,
        help="show accepted guesses in green (default: on a terminal, unless NO_COLOR is set)",
    )
    add("--explain", action="store_true", help="show each pass's draft and verdict on stderr")
    add("--trace", metavar="FILE.html", help="write a page that steps through the reply's passes")
    add("--compare", action="store_true", help="also decode plainly; report speed-up and sameness")
    add("--json", action="store_true", help="print one JSON object in place of the stream")
    add(
        "--logprobs",
        type=ranged(ranges.LOGPROBS),
        nargs="?",
        const=0,
        metavar="N",
        help="with --json or --batch, score each token, and the N likeliest in its place",
    )
    add("--quiet", action="store_true", help="print no statistics, progress or notes")
    _add_server_flags(parser)
    return parser


def _clashes(args: Settings) -> list[tuple[object, str]]:
    """Pairs of a condition and what to say if it holds."""

    def given(*names: str) -> str:
        found = [name for name in names if getattr(args, name) != args.defaults[name]]
        return ", ".join("--" + name.replace("_", "-") for name in found)

    asks = args.prompt is not None or args.file or args.mode
    unlike_edit = given("chat", "raw", "json_schema", "stop", "prefill_response")
    unlike_serve = given("prompt", "file", "system", "raw", "chat", "edit", "stop", "json_schema")
    unlike_serve = unlike_serve or given(
        "explain", "compare", "json", "logprobs", "prefill_response"
    )
    unlike_batch = given("file", "chat", "edit", "serve", "explain", "compare")
    unlike_report = given("prompt", "file", "system", "raw", "chat", "edit", "serve", "batch")
    unlike_report = unlike_report or given("stop", "json_schema", "explain", "compare", "temp")
    unlike_report = unlike_report or given("remember", "prompt_cache", "draft_from", "draft_model")
    unlike_report = unlike_report or given("n_draft", "ngram_max", "ngram_min", "no_prior")
    unlike_report = unlike_report or given("top_p", "top_k", "min_p", "repetition_penalty")
    unlike_report = unlike_report or given(*ranges.PENALTIES, "logit_bias", "logprobs")
    templating = given("no_thinking", "chat_template_config", "prefill_response")
    unlike_report = unlike_report or templating
    unlike_undo = given("prompt", "file", "chat", "edit", "batch", "serve", "report")
    editing = given("check", "retries")
    serving = given("host", "api_key", "port", "allowed_origins", "control_tokens")
    sharing = given("cache_memory", "parallel")
    rule = given("short_tail", "most_recent")
    lookups = given("draft_from", "ngram_max", "ngram_min")
    return [
        (args.edit and not args.prompt, "--edit needs a --prompt that says the change"),
        (not asks, "give --prompt, --file, --chat, --batch, --serve or --report"),
        (
            args.raw and (args.chat or args.system),
            "--chat and --system need the chat template: drop --raw",
        ),
        (args.raw and templating, f"--raw uses no chat template: drop it, or {templating}"),
        (
            args.prefill_response and args.json_schema,
            "a schema decides how the reply begins: drop --prefill-response",
        ),
        (editing and not args.edit, f"add --edit, or drop {editing}"),
        (given("check") and not (args.check or "").strip(), "--check needs a command"),
        (args.check and not args.write, "--check runs on the written files: add --write"),
        (given("check_timeout") and not args.check, "--check-timeout needs --check"),
        (args.output in ("", "-"), "--output needs the path of a file"),
        (args.output and not args.batch, "--output needs --batch"),
        (args.adapter_path == "", "--adapter-path needs the path of a folder"),
        (args.stdin_readers > 1, "stdin can be read only once, and --chat reads it: drop a -"),
        ("" in args.stop, "--stop is empty: give it some text"),
        (args.stop and args.json_schema, "--stop could cut the JSON short: drop it"),
        (args.prompt_cache == "", "--prompt-cache needs the path of a folder"),
        (
            given("logprobs") and not (args.json or args.batch),
            "--logprobs shows only in JSON: add --json",
        ),
        (
            given("prompt_cache_size") and not args.prompt_cache,
            "--prompt-cache-size needs --prompt-cache",
        ),
        (args.trace in ("", "-"), "--trace needs the path of a file"),
        (args.trace and args.asks_many, f"--trace shows one reply: drop it, or --{args.mode}"),
        (args.write and not args.edit, "--write needs --edit"),
        (args.allow_deletions and not args.edit, "--allow-deletions needs --edit"),
        (args.undo is not None and unlike_undo, f"--undo needs no other flag: drop {unlike_undo}"),
        (args.force and not args.edit, "--force needs --edit"),
        ({"", "-"} & set(args.edit), "--edit needs the path of a file"),
        (args.edit and unlike_edit, f"--edit shapes the reply itself: drop {unlike_edit}"),
        (args.serve and unlike_serve, f"--serve answers requests alone: drop {unlike_serve}"),
        (args.batch == "", "--batch needs the path of a file"),
        (args.batch and unlike_batch, f"--batch reads its own requests: drop {unlike_batch}"),
        (args.report and unlike_report, f"--report chooses its own work: drop {unlike_report}"),
        (args.report and args.drafter != "auto", "--report tries each drafter: drop --drafter"),
        (
            args.distributed and args.prompt_cache,
            "each rank holds only a part of a cache, which cannot be stored: drop --prompt-cache",
        ),
        (
            args.distributed and args.adapter_path,
            "--distributed takes no adapter: merge it in with mlx_lm.fuse, and drop --adapter-path",
        ),
        (sharing and not (args.serve or args.batch), f"add --serve or --batch, or drop {sharing}"),
        (serving and not args.serve, f"add --serve, or drop {serving}"),
        (
            args.draft_model and args.drafter not in ("auto", "model"),
            "--draft-model works with --drafter auto or model: drop one of them",
        ),
        (args.remember in ("", "-"), "--remember needs the path of a file"),
        (args.remember and args.drafter != "auto", "--remember needs --drafter auto: drop one"),
        (
            rule and args.drafter in ("auto", "ngram", "model", "none"),
            f"add --drafter lookup, or drop {rule}",
        ),
        (args.drafter == "model" and lookups, f"--drafter model looks nothing up: drop {lookups}"),
    ]


def _values(stated: argparse.Namespace) -> dict[str, Any]:
    return {k: tuple(v) if isinstance(v, list) else v for k, v in vars(stated).items()}


def parse(arguments: list[str] | None = None) -> Settings:
    """The flags, checked against one another. No file is read yet, and nothing is started."""
    parser = _parser()
    if advice := advice_for(sys.argv[1:] if arguments is None else arguments):
        parser.error(advice)
    values = _values(parser.parse_args(arguments))
    if values["color"] is None:
        values["color"] = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    if values["seed"] is None and not (values["serve"] or values["batch"]):
        values["seed"] = secrets.randbelow(10**6)
    settings = Settings(**values, defaults=_values(parser.parse_args([])))
    for wrong, message in _clashes(settings):
        if wrong:
            parser.error(message)
    return settings
