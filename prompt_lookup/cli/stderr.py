"""Everything that a command prints on stderr: errors, notes and progress."""

import logging
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from queue import Full, Queue
from threading import Thread
from traceback import format_exception
from typing import TextIO

_log = logging.getLogger("prompt_lookup")
_waiting_notes: list[tuple[str, Callable[[], bool]]] = []
_MOST_LINES_WAITING = 1000
_backlogs: list[Queue[str]] = []


def escape_controls(text: str) -> str:
    """Escape control characters, so that a terminal displays them instead of acting on them."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda m: f"\\x{ord(m[0]):02x}", text)


def to_stderr(text: str) -> None:
    if _backlogs:
        with suppress(Full):
            _backlogs[-1].put_nowait(text)
        return
    try:
        sys.stderr.write(text)
        sys.stderr.flush()
    except BrokenPipeError:
        raise
    except OSError:  # a full log must not cost the user the reply
        discard(sys.stderr)


@contextmanager
def never_waiting_for_stderr() -> Iterator[None]:
    """Write stderr from a thread, and drop lines that nobody reads in time, so that a server never
    blocks.
    """
    backlog: Queue[str] = Queue(_MOST_LINES_WAITING)
    descriptor = sys.stderr.fileno()

    def write_all() -> None:
        while text := backlog.get():
            with suppress(OSError):  # avoid sys.stderr, whose lock would delay the exit
                os.write(descriptor, text.encode(sys.stderr.encoding, "backslashreplace"))

    writer = Thread(target=write_all, name="log", daemon=True)
    writer.start()
    _backlogs.append(backlog)
    try:
        yield
    finally:
        to_stderr("")  # this ends the thread
        _backlogs.pop()
        writer.join(timeout=1)


def say(message: str) -> None:
    """Print one line on stderr."""
    to_stderr(escape_controls(" ".join(message.splitlines())) + "\n")


def note(message: str) -> None:
    """Print one line on stderr, unless `--quiet` is set."""
    _log.info(message)


def note_later(message: str, still_holds: Callable[[], bool] = lambda: True) -> None:
    """Print a note once the reply has begun, so that an error before then remains the only line."""
    _waiting_notes.append((message, still_holds))


def release_notes() -> None:
    while _waiting_notes:
        message, still_holds = _waiting_notes.pop(0)
        if still_holds():
            note(message)


def be_quiet() -> None:
    _log.setLevel(logging.ERROR)


def is_quiet() -> bool:
    return not _log.isEnabledFor(logging.INFO)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())
        if record.exc_info:
            to_stderr(escape_controls("".join(format_exception(*record.exc_info))))


@contextmanager
def showing_notes() -> Iterator[None]:
    """Print the library's log messages as notes, within this context."""
    _log.addHandler(handler := _Notes())
    _log.setLevel(logging.INFO)
    try:
        yield
    finally:
        _waiting_notes.clear()
        _log.removeHandler(handler)
        _log.setLevel(logging.NOTSET)


def discard(stream: TextIO) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
