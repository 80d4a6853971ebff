"""Compile a kernel once, and keep it in the user's cache folder.

Every kernel has a stated signature, so it is compiled while the model loads and never in a pass.
"""

import logging
import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core import event

from prompt_lookup.storage.cache_folder import cache_path

# Numba notices a change only in a kernel's own file, and not in what the kernel calls.
_SOURCES = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
_FOLDER = cache_path("kernels", numba.__version__, *_SOURCES)
_TASK = "void(CPointer(int64), int64, int64)"  # a job's numbers, the item, and the thread
_OPTIONS = {"error_model": "numpy"}  # no check for division by zero, which would stop vectorising

inner = numba.njit(**_OPTIONS)  # for what kernels call


@cache
def _announce() -> None:
    logging.getLogger(__name__).info("Compiling the CPU kernels, which is done only once.")


class _Announcer(event.Listener):
    def on_start(self, _: event.Event) -> None:
        _announce()

    def on_end(self, _: event.Event) -> None:
        pass


def _build(decorator: Callable[..., Any], signature: Any, function: Any, **options: Any) -> Any:
    settings: Any = numba.config
    usual = settings.CACHE_DIR
    folder = Path(usual, _FOLDER.name) if usual else _FOLDER
    settings.CACHE_DIR = str(folder)
    try:
        with event.install_listener("numba:compile", _Announcer()):
            for _ in range(2):
                with suppress(Exception):  # a damaged file, a full disk, or nowhere to write
                    return decorator(signature, cache=True, **_OPTIONS, **options)(function)
                shutil.rmtree(folder, ignore_errors=True)
            return decorator(signature, **_OPTIONS, **options)(function)
    finally:
        settings.CACHE_DIR = usual


def kernel(*signatures: str) -> Callable[[Any], Any]:
    """For a function that Python calls. It runs without the interpreter's lock."""
    return lambda function: _build(numba.njit, list(signatures), function, nogil=True)


def task(function: Any) -> Any:
    """For one item of a job, which any thread may call by its `address`."""
    return _build(numba.cfunc, _TASK, function)
