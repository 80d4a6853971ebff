"""`--remember`: decide when to save the memory. drafters/stored/memory.py handles the file."""

from __future__ import annotations

from time import monotonic
from typing import TYPE_CHECKING

import prompt_lookup as pl
from prompt_lookup.cli.command import at_end, on_idle
from prompt_lookup.cli.stderr import say
from prompt_lookup.core.errors import InputError

if TYPE_CHECKING:
    from prompt_lookup.drafters.memory import Memory

_PAUSE = 10  # the minimum number of seconds between saves


def open_memory(path: str | None, tokenizer: pl.Tokenizer) -> Memory:
    """Load the memory. It is saved every few seconds, and when the command ends for any reason."""
    memory = pl.load_memory(tokenizer, path)
    due = 0.0
    if path is None:
        return memory

    def save_if_due() -> None:
        nonlocal due
        if monotonic() >= due:
            try:
                memory.save()
                due = monotonic() + _PAUSE
            except InputError as error:  # replies continue, and the save is retried at the end
                say(f"error: {error}")
                due = float("inf")

    at_end.callback(memory.save)
    on_idle.append(save_if_due)
    return memory
