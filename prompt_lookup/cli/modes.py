"""Load what every mode needs, and run the modes other than a single prompt."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

import prompt_lookup as pl
from prompt_lookup.cli import inputs, ranks
from prompt_lookup.cli.settings import Settings
from prompt_lookup.cli.stderr import be_quiet, note
from prompt_lookup.system import signals

if TYPE_CHECKING:
    from prompt_lookup.core.runner import Runner


def load(args: Settings) -> tuple[inputs.Inputs, Runner, pl.Tokenizer]:
    """Read the inputs and then load the model, so that a mistake in them is reported at once."""
    ranks.join(args)  # with --distributed, only the first machine goes on from here
    given = inputs.gather(args)
    if args.distributed:
        model, tokenizer = ranks.load(args)
    else:
        model, tokenizer = pl.load(args.model, args.dtype, args.pure_mlx, args.adapter_path)
    from prompt_lookup.core.runner import with_context

    return given, with_context(model, args.context), tokenizer


def run(args: Settings) -> int:
    if args.undo is not None:
        return _undo(args)
    given, model, tokenizer = load(args)
    from prompt_lookup.cli import batch, chat, edit, report, serve  # here, since they import MLX

    modes = {"batch": batch, "chat": chat, "edit": edit, "report": report, "serve": serve}
    return modes[args.mode].run(args, given, model, tokenizer)


def _undo(args: Settings) -> int:
    from prompt_lookup.editing import backups
    from prompt_lookup.editing.parts import path_and_selector

    if args.quiet:
        be_quiet()
    with signals.held():
        name, _ = path_and_selector(args.undo or "")
        paths = backups.undo(Path(os.path.realpath(name)) if name else None)
        note(f"The old text is back in {', '.join(map(str, paths))}.")
    return 0
