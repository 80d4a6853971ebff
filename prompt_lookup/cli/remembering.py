"""`--remember`: when the memory is saved. The file itself is in drafters/stored/memory.py."""

from __future__ import annotations

from time import monotonic
from typing import TYPE_CHECKING

import prompt_lookup as pl
from prompt_lookup.cli.command import at_end, on_idle
from prompt_lookup.cli.stderr import say
from prompt_lookup.core.errors import InputError

if TYPE_CHECKING:
    from prompt_lookup.drafters.memory import Memory

_PAUSE = 10  # seconds between two saves, at the least


def open_memory(path: str | None, tokenizer: pl.Tokenizer) -> Memory:
    """It is saved when the command ends, also by a signal, and every few seconds while it runs."""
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
            except InputError as error:  # replies go on, and it is tried again at the end
                say(f"error: {error}")
                due = float("inf")

    at_end.callback(memory.save)
    on_idle.append(save_if_due)
    return memory
