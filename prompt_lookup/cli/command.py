"""Run a command. Bad input gives one line on stderr, a non-zero exit and no traceback."""

import argparse
import atexit
import gc
import io
import logging
import os
import re
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import NoReturn

from prompt_lookup.cli.stderr import discard, say, showing_notes
from prompt_lookup.core.blame import is_system_failure
from prompt_lookup.core.errors import InputError
from prompt_lookup.core.ranges import Range
from prompt_lookup.system import signals

INTERRUPTED = 130  # as a shell reports SIGINT
PIPE_CLOSED = 141  # as a shell reports SIGPIPE
on_exit: list[Callable[[int], None]] = []  # called with the status, after all other output
at_end = ExitStack()  # clean-up that runs however the command ends
on_idle: list[Callable[[], None]] = []  # a server, a batch or a chat calls these between passes


def run_idle_hooks() -> None:
    for hook in on_idle:
        hook()


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        say(f"error: {message}; see --help")
        sys.exit(2)


def ranged(allowed: Range) -> Callable[[str], float]:
    """Return an argparse type that accepts numbers in the `allowed` range."""

    def number(text: str) -> float:
        if (value := allowed.kind(text)) not in allowed:
            raise argparse.ArgumentTypeError(f"{text} is out of range: use {allowed}")
        return value

    number.__name__ = allowed.kind.__name__  # argparse says "invalid int value"
    return number


def command(function: Callable[[], int | None]) -> Callable[[], None]:
    """Decorate a script's entry point.

    The process exits with the function's status if it is not 0.
    """
    return wraps(function)(lambda: _run(function))


def _run(function: Callable[[], int | None]) -> None:
    # Imports and indexes create many long-lived objects, and garbage collection among them wastes
    # time.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    if sys.stderr is None:
        sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.getLogger("huggingface_hub").addFilter(lambda record: record.levelno >= logging.ERROR)
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")  # the hub's failures reach us as exceptions
    # An M5 or a CUDA GPU would otherwise round float32 products to 10 bits, which looks like a
    # decoding bug.
    os.environ.setdefault("MLX_ENABLE_TF32", "0")
    try:
        with showing_notes(), signals.handled_by():
            status = _status_of(function)
    except BrokenPipeError:
        status = PIPE_CLOSED
    finally:
        on_idle.clear()
    status = signals.ending_status() or status
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:  # Python flushes again on exit, and would then fail loudly
            discard(stream)
    while on_exit:
        on_exit.pop()(status)
    if status:
        sys.exit(status)


def _status_of(function: Callable[[], int | None]) -> int:
    try:
        if sys.stdout is None:
            raise InputError("stdout is closed; send it to a file or to /dev/null")
        try:
            return function() or 0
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
    except Exception as error:
        if isinstance(error, BrokenPipeError) or not is_system_failure(error):
            raise
        say(f"error: {_described(error)}")
    return 1


def _is_required(module: str | None) -> bool:
    required = "mlx numpy sentencepiece huggingface_hub tokenizers jinja2 platformdirs numba tomli"
    return (module or "").partition(".")[0] in [*required.split(), "llvmlite", "filelock"]


def _described(error: Exception) -> str:
    if isinstance(error, OSError):
        what = error.filename or "the output"
        return f"cannot use {what} ({error.strerror or error}); fix that, and try again"
    if isinstance(error, MemoryError) or re.search("(?i)memory|alloc", str(error)):
        return f"out of memory ({str(error) or 'no detail'}); use a smaller model or prompt"
    return f"the model failed to run ({error}); try again, or with another --model or --dtype"
