"""Start the mode that the flags have chosen. Only that mode's code is imported."""

from __future__ import annotations

from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING

import prompt_lookup as pl
from prompt_lookup.cli import inputs, ranks
from prompt_lookup.cli.settings import ModelSettings, PromptSettings, Settings
from prompt_lookup.cli.stderr import be_quiet

if TYPE_CHECKING:
    from prompt_lookup.core.runner import Runner


def _start(args: Settings) -> None:
    if args.quiet:
        be_quiet()
    if isinstance(args, ModelSettings):
        ranks.join(args)  # with --distributed, only the first machine continues from here


def run(args: Settings) -> int:
    """Call `run` in the mode's own file, such as cli/chat.py."""
    _start(args)
    return import_module(f"prompt_lookup.cli.{args.mode}").run(args)


def load(args: PromptSettings) -> tuple[inputs.Inputs, Runner, pl.Tokenizer]:
    """Read the inputs of a single prompt, and load the model."""
    _start(args)
    given = inputs.gather(args)
    query = given.query.updated({"prompt": given.after_files(given.prompt)})
    return replace(given, query=query), *inputs.load_model(args)
