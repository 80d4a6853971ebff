"""What main.py hands over to when the job is more than one prompt on one machine."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

import prompt_lookup as pl
from prompt_lookup.cli import inputs, ranks
from prompt_lookup.cli.settings import Settings
from prompt_lookup.cli.stderr import be_quiet, note
from prompt_lookup.system import signals


def run(
    args: Settings, answer: Callable[[Settings, inputs.Inputs, pl.Target, pl.Tokenizer], int]
) -> int:
    """`answer` is main.py's, for one prompt that several ranks work on."""
    if args.undo is not None:
        return _undo(args)
    ranks.join(args)  # with --distributed, only the first machine goes on from here
    given = inputs.gather(args)
    if args.distributed:
        model, tokenizer = ranks.load(args)
    else:
        model, tokenizer = pl.load(args.model, args.dtype, args.pure_mlx, args.adapter_path)
    if not args.mode:
        return answer(args, given, model, tokenizer)

    from prompt_lookup.cli import batch, chat, edit, report, serve  # here, since they import MLX
    from prompt_lookup.core.runner import with_context

    modes = {"batch": batch, "chat": chat, "edit": edit, "report": report, "serve": serve}
    return modes[args.mode].run(args, given, with_context(model, args.context), tokenizer)


def _undo(args: Settings) -> int:
    from prompt_lookup.editing import backups

    if args.quiet:
        be_quiet()
    with signals.held():
        paths = backups.undo(Path(os.path.realpath(args.undo)) if args.undo else None)
        note(f"The old text is back in {', '.join(map(str, paths))}.")
    return 0
