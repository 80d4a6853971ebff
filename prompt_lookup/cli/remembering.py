"""`--remember`: when the memory is saved. The file itself is in storage/remembered.py."""

from __future__ import annotations

import signal
import sys
from time import monotonic
from typing import TYPE_CHECKING

import prompt_lookup as pl
from prompt_lookup.cli.command import at_end, say, while_idle
from prompt_lookup.errors import InputError

if TYPE_CHECKING:
    from prompt_lookup.drafters.memory import Memory

_PAUSE = 10  # seconds between two saves of a server or a chat, at the least


def open_memory(path: str | None, tokenizer: pl.Tokenizer) -> Memory:
    """It is saved when the command ends, also by a signal, and between replies."""
    memory, due = pl.load_memory(tokenizer, path), 0.0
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
    while_idle.append(save_if_due)
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda caught, _: sys.exit(128 + caught))
    return memory
