"""How a command speaks and fails: one line on stderr, a non-zero exit and no traceback."""

import argparse
import atexit
import gc
import io
import logging
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from queue import Full, Queue
from threading import Thread
from traceback import walk_tb
from typing import NoReturn, TextIO

from prompt_lookup.cli import signals
from prompt_lookup.errors import InputError
from prompt_lookup.ranges import Range

USER_CODE = "user_drafter"  # the module name under which a drafter's file runs
INTERRUPTED, PIPE_CLOSED = 130, 141  # as a shell reports those signals
last_words: list[Callable[[int], None]] = []  # told the status, after all else has been printed
_log = logging.getLogger("prompt_lookup")
_waiting_notes: list[str] = []
_MOST_LINES_WAITING = 1000
_backlogs: list[Queue[str]] = []
at_end = ExitStack()  # what must be done however the command ends
chores: list[Callable[[], None]] = []  # a server, a batch or a chat does these between passes


def harmless(text: str) -> str:
    """Spell out control characters, so that a terminal shows them and does not obey them."""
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
    except OSError:  # a full log is no reason to lose the reply
        _discard(sys.stderr)


@contextmanager
def never_waiting_for_stderr() -> Iterator[None]:
    """For a server. A thread writes its log, and lines that nobody reads in time are dropped."""
    backlog: Queue[str] = Queue(_MOST_LINES_WAITING)
    descriptor = sys.stderr.fileno()

    def write_all() -> None:
        while text := backlog.get():
            with suppress(OSError):  # not through sys.stderr, whose lock the exit would wait for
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
    """One line on stderr."""
    to_stderr(harmless(" ".join(message.splitlines())) + "\n")


def note(message: str) -> None:
    """One line on stderr, unless `--quiet`."""
    _log.info(message)


def note_later(message: str) -> None:
    """A note that waits until the reply has begun, so that a refusal stays a single line."""
    _waiting_notes.append(message)


def release_notes() -> None:
    while _waiting_notes:
        note(_waiting_notes.pop(0))


def do_chores() -> None:
    for chore in chores:
        chore()


def be_quiet() -> None:
    _log.setLevel(logging.ERROR)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        say(f"error: {message}; see --help")
        sys.exit(2)


def ranged(allowed: Range) -> Callable[[str], float]:
    """An argparse type."""

    def number(text: str) -> float:
        if (value := allowed.kind(text)) not in allowed:
            raise argparse.ArgumentTypeError(f"{text} is out of range: use {allowed}")
        return value

    number.__name__ = allowed.kind.__name__  # argparse says "invalid int value"
    return number


def run_command(command: Callable[[], int | None]) -> None:
    """Run it, and exit with its status unless that is 0."""
    # Imports and indexes make many lasting objects, and collecting among them only takes time.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    if sys.stderr is None:
        sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    _log.addHandler(handler := _Notes())
    _log.setLevel(logging.INFO)
    logging.getLogger("huggingface_hub").addFilter(lambda record: record.levelno >= logging.ERROR)
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")  # its failures come to us as exceptions
    # An M5 or a CUDA GPU would round float32 products to 10 bits, which looks like a bug of ours.
    os.environ.setdefault("MLX_ENABLE_TF32", "0")
    try:
        with signals.handled_by():
            status = _status_of(command)
    except BrokenPipeError:
        status = PIPE_CLOSED
    finally:
        _waiting_notes.clear()
        chores.clear()
        _log.removeHandler(handler)
        _log.setLevel(logging.NOTSET)
    status = signals.ending_status() or status
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:  # Python flushes again on exit, and would then fail loudly
            _discard(stream)
    while last_words:
        last_words.pop()(status)
    if status:
        sys.exit(status)


def _status_of(command: Callable[[], int | None]) -> int:
    try:
        if sys.stdout is None:
            raise InputError("stdout is closed; send it to a file or to /dev/null")
        try:
            return command() or 0
        finally:
            with signals.deferred():
                at_end.close()
            sys.stdout.flush()
    except KeyboardInterrupt:
        return INTERRUPTED
    except InputError as error:
        say(f"error: {error}")
    except ModuleNotFoundError as error:
        if not _is_required(error.name):
            raise
        say(f"error: {error.name} is not installed; run: pip install -r requirements.txt")
    except (MemoryError, OSError, RuntimeError) as error:
        modules = [frame.f_globals.get("__name__") for frame, _ in walk_tb(error.__traceback__)]
        ours = type(error) is RuntimeError or not isinstance(error, RuntimeError | BrokenPipeError)
        if USER_CODE in modules or not ours:
            raise
        say(f"error: {_described(error)}")
    return 1


def _is_required(module: str | None) -> bool:
    required = "mlx numpy sentencepiece huggingface_hub tokenizers jinja2 platformdirs numba tomli"
    return (module or "").partition(".")[0] in [*required.split(), "llvmlite", "filelock"]


def _described(error: Exception) -> str:
    if isinstance(error, OSError):
        what = error.filename or "the output"
        return f"cannot use {what} ({error.strerror or error}); mend that, and run this again"
    if isinstance(error, MemoryError) or re.search("(?i)memory|alloc", str(error)):
        return f"out of memory ({str(error) or 'no detail'}); use a smaller model or prompt"
    return f"the model failed to run ({error}); try again, or with another --model or --dtype"


def _discard(stream: TextIO) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
