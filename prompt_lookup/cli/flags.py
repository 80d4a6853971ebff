"""From the fields of settings.py to a command line, and back. None of this imports MLX."""

import argparse
import os
import secrets
import sys
from dataclasses import fields, replace

from prompt_lookup import __version__
from prompt_lookup.cli.clashes import first_clash
from prompt_lookup.cli.command import Parser
from prompt_lookup.cli.foreign_flags import advice_for
from prompt_lookup.cli.settings import GROUPS, Settings, spelt


def add_flags(parser: argparse.ArgumentParser, group: type, *only: str) -> None:
    """The flags of one of the `GROUPS`. What a flag does follows from its default."""
    add = parser.add_argument_group(group.__doc__).add_argument
    for field in fields(group):
        options = {"default": field.default, **field.metadata}
        if field.default is False:
            options["action"] = "store_true"
        elif field.default == ():
            options = {"action": "append", **options, "default": []}
        if field.name in only or not only:
            add(spelt(field.name), *options.pop("aliases", ()), **options)


def parse(arguments: list[str] | None = None) -> Settings:
    """The flags, checked against one another. No file is read yet, and nothing is started."""
    parser = Parser(
        usage="%(prog)s (--prompt TEXT | --chat | --batch FILE | --serve | --report) [options]",
        description="Generate a model's own text in fewer passes, by guessing from text seen.",
    )
    parser.prog = parser.prog.replace("__main__.py", "python -m prompt_lookup")
    parser.add_argument("--version", action="version", version=f"mlx-prompt-lookup {__version__}")
    for group in GROUPS:
        add_flags(parser, group)
    if advice := advice_for(sys.argv[1:] if arguments is None else arguments):
        parser.error(advice)
    values = vars(parser.parse_args(arguments))
    values |= {name: tuple(value) for name, value in values.items() if isinstance(value, list)}
    args = Settings(**values)
    if clash := first_clash(args):
        parser.error(clash)
    if args.color is None:
        args = replace(args, color=sys.stdout.isatty() and not os.environ.get("NO_COLOR"))
    if args.seed is None and not (args.serve or args.batch):  # those draw one for each request
        args = replace(args, seed=secrets.randbelow(10**6))
    return args
