"""`--distributed`: start the ranks, and end all of them when one ends."""

from __future__ import annotations

import os
import signal
import sys
import threading
from contextlib import AbstractContextManager, suppress
from functools import cache
from time import sleep
from typing import TYPE_CHECKING, NoReturn

import prompt_lookup as pl
from prompt_lookup.cli.command import INTERRUPTED, on_exit
from prompt_lookup.cli.settings import ModelSettings
from prompt_lookup.cli.stderr import be_quiet, say
from prompt_lookup.core.errors import InputError
from prompt_lookup.system import signals

if TYPE_CHECKING:
    from prompt_lookup.core.runner import Runner
    from prompt_lookup.runners.ranks.link import Link

_GRACE = 3  # seconds that the main thread gets to save its work and exit
_first_to_end = threading.Lock()


def join(settings: ModelSettings) -> None:
    """Connect the ranks.

    Only rank 0 returns: the others read no input, and follow it until it ends.
    """
    if not settings.distributed:
        return
    from prompt_lookup.runners.ranks.mirror import follow
    from prompt_lookup.runners.ranks.shards import load_share

    _silence_mlx_errors()
    signal.signal(signal.SIGUSR1, lambda *_: sys.exit(1))
    with _signals_end_at_once():
        link = _link()
        if link.rank > 0:
            be_quiet()
            if "exit" not in (message := link.receive()):
                with suppress(InputError):  # rank 0 has the same error, and prints it
                    sys.exit(follow(load_share(link, settings.model, settings.dtype)[0], link))
                message = link.receive()
            sys.exit(message["exit"])
    on_exit.append(_end_all)


def load(settings: ModelSettings) -> tuple[Runner, pl.Tokenizer]:
    from prompt_lookup.core.runner import Runner
    from prompt_lookup.runners.ranks.mirror import Leader
    from prompt_lookup.runners.ranks.shards import load_share

    link = _link()
    with _signals_end_at_once(), link.held():
        link.send({"load": True})
        share, tokenizer, traits = load_share(link, settings.model, settings.dtype)
    return Runner(Leader(share, link), traits), tokenizer


@cache
def _link() -> Link:
    from prompt_lookup.runners.ranks.link import Link

    return Link(_lost)


def _end_all(status: int) -> None:
    """Stop the other ranks.

    This runs after any error is printed, because mlx.launch kills rank 0 as soon as another rank
    fails.
    """
    if status == INTERRUPTED:
        say("Interrupted, so all ranks stop.")
    _link().close(status)


def _lost(why: str) -> NoReturn:
    if _first_to_end.acquire(blocking=False):
        say(f"error: another rank has stopped or cannot be reached ({why}); start them all again")
    if (main := threading.main_thread()) is threading.current_thread():
        sys.exit(1)
    assert main.ident
    signal.pthread_kill(main.ident, signal.SIGUSR1)
    sleep(_GRACE)
    os._exit(1)  # the main thread is stuck inside MLX


def _signals_end_at_once() -> AbstractContextManager[None]:
    """Let signals end the process directly, since Python runs no handler while MLX waits for a
    rank.
    """
    return signals.handled_by(signal.SIG_DFL)


def _silence_mlx_errors() -> None:
    """Hide the dozen lines that MLX prints for one lost rank. `mlx.launch --verbose` keeps them."""
    if not os.environ.get("MLX_RING_VERBOSE") and sys.stderr is sys.__stderr__:
        sys.stderr = open(os.dup(2), "w", buffering=1, errors="backslashreplace")  # noqa: SIM115
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
