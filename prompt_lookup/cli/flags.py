"""Parse the command line into the settings of one mode. This file does not import MLX."""

import os
import secrets
import sys
from argparse import SUPPRESS, ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Collection
from dataclasses import fields
from difflib import get_close_matches
from itertools import takewhile

from prompt_lookup import __version__
from prompt_lookup.cli.clashes import first_clash
from prompt_lookup.cli.command import Parser
from prompt_lookup.cli.foreign_flags import advice_for
from prompt_lookup.cli.settings import (
    MODES,
    PromptFlags,
    PromptSettings,
    ReplySettings,
    Settings,
    declared_in,
    flag_name,
)

_INTRODUCTION = """\
Generate a model's own text in fewer forward passes, with speculative decoding.

examples:
  %(prog)s "Why is the sky blue?"
  %(prog)s -f notes.txt "Fix the spelling." --compare
  %(prog)s --edit shop.py::total "Rename s to subtotal."

other modes, each with its own help, as in --serve --help:
  --chat  --edit PATH  --undo  --batch FILE  --serve  --report"""
_COMMON = ("prompt", "file", "system", "model", "max_tokens", "temp", "compare", "explain")
_FIELDS = {
    spelling: field
    for mode in MODES
    for field in fields(mode)
    for spelling in (flag_name(field.name), *field.metadata.get("aliases", ()))
}
_FIELDS["--no-color"] = _FIELDS["--color"]


def add_flags(parser: ArgumentParser, title: str | None, kind: type, *names: str) -> None:
    """Add these fields of a class in settings.py to the parser, under one heading."""
    section = parser.add_argument_group(title)
    by_name = {field.name: field for field in fields(kind)}
    for field in (by_name[name] for name in names):
        options = {"default": field.default, **field.metadata}
        if field.default == ():
            options = {"action": "append", **options, "default": []}
        if parser.argument_default == SUPPRESS:  # the result must hold only the given flags
            del options["default"]
        section.add_argument(flag_name(field.name), *options.pop("aliases", ()), **options)


def parse(arguments: list[str] | None = None) -> Settings:
    """Choose the mode, and check that the flags fit it. No file is read and nothing is started."""
    arguments = _with_texts_attached(sys.argv[1:] if arguments is None else arguments)
    # Everything after "--" is the prompt, even if it looks like a flag.
    words = [x.partition("=")[0] for x in takewhile(lambda x: x != "--", arguments)]
    kind = next((mode for mode in MODES if flag_name(mode.mode) in words), PromptSettings)
    parser = _parser_for(kind)
    if "-h" in words or "--help" in words:
        parser.print_help()
        parser.exit()

    namespace, rest = parser.parse_known_args(arguments)
    given = vars(namespace)
    given |= {name: tuple(value) for name, value in given.items() if isinstance(value, list)}
    if ignored := [x for x in words if x in _FIELDS and not hasattr(kind, _FIELDS[x].name)]:
        parser.error(_why_ignored(ignored[0], kind))
    if rest := [argument for argument in rest if argument != "--"]:
        if mistake := _mistake_among(rest, given, words):
            parser.error(mistake)
        if not issubclass(kind, PromptFlags):
            parser.error(_why_ignored("--prompt", kind))
        given["prompt"] = rest[0]
    if clash := first_clash(kind.mode, given):
        parser.error(clash)
    if issubclass(kind, ReplySettings):  # a batch or a server draws a seed for each request
        given.setdefault("seed", secrets.randbelow(10**6))
        given.setdefault("color", sys.stdout.isatty() and not os.environ.get("NO_COLOR"))
    return kind(**given)


def _parser_for(kind: type[Settings]) -> Parser:
    """Return a parser for one mode's flags. Its result holds only the flags that were given."""
    is_main = kind is PromptSettings
    own = flag_name(kind.mode)
    usage = "PROMPT" if is_main else f"{own} {_FIELDS[own].metadata.get('metavar', '')}".strip()
    parser = Parser(
        usage=f"%(prog)s {usage} [flags]",
        description=_INTRODUCTION if is_main else None,
        formatter_class=RawDescriptionHelpFormatter,
        argument_default=SUPPRESS,
        add_help=False,
        allow_abbrev=False,
    )
    parser.prog = parser.prog.replace("__main__.py", "python -m prompt_lookup")
    common = _COMMON if is_main else ()
    add_flags(parser, "common flags", kind, *common)
    for group in kind.__mro__:
        add_flags(parser, group.__doc__, kind, *(x for x in declared_in(group) if x not in common))
    version = f"mlx-prompt-lookup {__version__}"
    parser.add_argument_group("about").add_argument("--version", action="version", version=version)
    return parser


def _with_texts_attached(arguments: list[str]) -> list[str]:
    """Rewrite `--prompt --x` as `--prompt=--x`, because argparse would take the text for a flag."""
    text_flags = [x for x, field in _FIELDS.items() if field.metadata.get("metavar") == "TEXT"]
    attached: list[str] = []
    for argument in arguments:
        if attached and attached[-1] in text_flags and argument not in ("--", *_FIELDS):
            attached[-1] += f"={argument}"
        else:
            attached.append(argument)
    return attached


def _mistake_among(rest: list[str], given: Collection[str], words: list[str]) -> str | None:
    """Return why the arguments that are not our flags cannot be a bare prompt, if they cannot."""
    for argument in rest:
        flag = argument.partition("=")[0]
        if flag.startswith("-") and flag != "-" and " " not in argument and flag in words:
            near = get_close_matches(flag, _FIELDS, 1, cutoff=0.7)
            suggestion = f": the closest one is {near[0]}" if near else ""
            return advice_for(flag) or f"there is no flag {flag}{suggestion}"
    if len(rest) > 1 or "prompt" in given:
        return f"{rest[-1]!r:.40} would be a second prompt: put quotes around the whole prompt"
    if rest[0] in (mode.mode for mode in MODES):
        return f"write --{rest[0]}, or --prompt {rest[0]} to send that word to the model"
    if os.path.isfile(rest[0]):
        return f"{rest[0]} is a file: write --file before it, or --prompt to send only its name"
    return None


def _why_ignored(flag: str, kind: type[Settings]) -> str:
    if kind is not PromptSettings:
        return f"{flag_name(kind.mode)} does not use {flag}: drop {flag}"
    modes = (flag_name(mode.mode) for mode in MODES if hasattr(mode, _FIELDS[flag].name))
    return f"add {' or '.join(modes)}, or drop {flag}"
