"""Parse the command line into the settings of one mode. This file does not import MLX."""

import os
import secrets
import sys
from argparse import SUPPRESS, ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Callable, Collection
from dataclasses import Field, fields
from difflib import get_close_matches
from typing import Any

from prompt_lookup import __version__
from prompt_lookup.cli.clashes import first_clash
from prompt_lookup.cli.command import Parser
from prompt_lookup.cli.foreign_flags import advice_for
from prompt_lookup.cli.settings import MODES, PromptSettings, ReplySettings, Settings, flag_name

_INTRODUCTION = """\
Generate a model's own text in fewer forward passes, with speculative decoding.

examples:
  %(prog)s "Why is the sky blue?"
  %(prog)s -f notes.txt "Fix the spelling." --compare
  %(prog)s --edit shop.py::total "Rename s to subtotal."

other modes, each with its own help, as in --serve --help:
  --chat  --edit PATH  --undo  --batch FILE  --serve  --report"""
_COMMON = ("prompt", "file", "system", "model", "max_tokens", "temp", "compare", "explain")
_ALL_FIELDS = {field.name: field for mode in MODES for field in fields(mode)}


def _add_flag(add_argument: Callable[..., object], field: Field[Any], **overrides: Any) -> None:
    """Add a field of settings.py to a parser. The field's default decides the kind of flag."""
    options = {"default": field.default, **field.metadata}
    if field.default is False:
        options["action"] = "store_true"
    elif field.default == ():
        options = {"action": "append", **options, "default": []}
    add_argument(flag_name(field.name), *options.pop("aliases", ()), **options | overrides)


def add_flags(parser: ArgumentParser, group: type, *names: str) -> None:
    """Add some of a group's flags to another command's parser."""
    add_argument = parser.add_argument_group(group.__doc__).add_argument
    for field in fields(group):
        if field.name in names:
            _add_flag(add_argument, field)


def parse(arguments: list[str] | None = None) -> Settings:
    """Choose the mode, and check that the flags fit it. No file is read and nothing is started."""
    arguments = _with_texts_attached(sys.argv[1:] if arguments is None else arguments)
    if "-h" in arguments or "--help" in arguments:
        named = {argument.partition("=")[0] for argument in arguments}
        _print_help(next((x for x in MODES if flag_name(x.mode) in named), PromptSettings))
    parser = Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"mlx-prompt-lookup {__version__}")
    for field in _ALL_FIELDS.values():
        # so that only the given flags are set
        _add_flag(parser.add_argument, field, default=SUPPRESS)
    namespace, rest = parser.parse_known_args(arguments)
    given = vars(namespace)
    given |= {name: tuple(value) for name, value in given.items() if isinstance(value, list)}
    if rest := [argument for argument in rest if argument != "--"]:
        if mistake := _mistake_among(rest, given, has_separator="--" in arguments):
            parser.error(mistake)
        given["prompt"] = rest[0]

    kind = next((mode for mode in MODES if mode.mode in given), PromptSettings)
    if ignored := [name for name in given if name not in _names(kind)]:
        parser.error(_why_ignored(ignored[0], kind))
    if clash := first_clash(kind.mode, given):
        parser.error(clash)
    if issubclass(kind, ReplySettings):  # a batch or a server draws a seed for each request
        given.setdefault("seed", secrets.randbelow(10**6))
        given.setdefault("color", sys.stdout.isatty() and not os.environ.get("NO_COLOR"))
    return kind(**given)


def _names(mode: type[Settings]) -> list[str]:
    return [field.name for field in fields(mode)]


def _spellings(fields: Collection[Field[Any]]) -> list[str]:
    return [
        x for field in fields for x in (flag_name(field.name), *field.metadata.get("aliases", ()))
    ]


def _with_texts_attached(arguments: list[str]) -> list[str]:
    """Rewrite `--prompt --x` as `--prompt=--x`, because argparse would take the text for a flag."""
    text_flags = _spellings(
        [x for x in _ALL_FIELDS.values() if x.metadata.get("metavar") == "TEXT"]
    )
    not_texts = ("--", *_spellings(_ALL_FIELDS.values()))
    attached: list[str] = []
    for argument in arguments:
        if attached and attached[-1] in text_flags and argument not in not_texts:
            attached[-1] += f"={argument}"
        else:
            attached.append(argument)
    return attached


def _mistake_among(rest: list[str], given: Collection[str], has_separator: bool) -> str | None:
    """Return why the arguments that are not our flags cannot be a bare prompt, if they cannot."""
    for argument in rest:
        flag = argument.partition("=")[0]
        if flag.startswith("-") and flag != "-" and " " not in argument and not has_separator:
            near = get_close_matches(flag, _spellings(_ALL_FIELDS.values()), 1, cutoff=0.7)
            suggestion = f": the closest one is {near[0]}" if near else ""
            return advice_for(flag) or f"there is no flag {flag}{suggestion}"
    if len(rest) > 1 or "prompt" in given:
        return f"{rest[-1]!r:.40} would be a second prompt: put quotes around the whole prompt"
    if rest[0] in (mode.mode for mode in MODES):
        return f"write --{rest[0]}, or --prompt {rest[0]} to send that word to the model"
    if os.path.isfile(rest[0]):
        return f"{rest[0]} is a file: write --file before it, or --prompt to send only its name"
    return None


def _why_ignored(name: str, kind: type[Settings]) -> str:
    if kind is not PromptSettings:
        return f"{flag_name(kind.mode)} does not use {flag_name(name)}: drop {flag_name(name)}"
    modes = (flag_name(mode.mode) for mode in MODES if name in _names(mode))
    return f"add {' or '.join(modes)}, or drop {flag_name(name)}"


def _print_help(kind: type[Settings]) -> None:
    is_main = kind is PromptSettings
    own = None if is_main else _ALL_FIELDS[kind.mode].metadata.get("metavar")
    usage = "PROMPT" if is_main else " ".join(filter(None, [flag_name(kind.mode), own]))
    parser = Parser(
        usage=f"%(prog)s {usage} [flags]",
        description=_INTRODUCTION if is_main else None,
        epilog="--version prints the version.",
        formatter_class=RawDescriptionHelpFormatter,
        add_help=False,
    )
    parser.prog = parser.prog.replace("__main__.py", "python -m prompt_lookup")
    sections: dict[str, list[Field[Any]]] = {}
    first = _COMMON if is_main else (kind.mode,)
    for field in sorted(fields(kind), key=lambda x: (*first, x.name).index(x.name)):
        group = next(x for x in kind.__mro__ if field.name in vars(x).get("__annotations__", ()))
        title = "common flags" if is_main and field.name in _COMMON else group.__doc__
        sections.setdefault(str(title), []).append(field)
    for title, members in sections.items():
        add_argument = parser.add_argument_group(title).add_argument
        for field in members:
            _add_flag(add_argument, field)
    parser.print_help()
    parser.exit()
