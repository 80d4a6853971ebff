"""Compile a kernel once, and keep it in the user's cache folder.

Every kernel has a stated signature, so it is compiled while the model loads and never in a pass.
"""

import logging
import shutil
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from llvmlite import binding
from numba.core import event

from prompt_lookup.system.cache_folder import cache_path, fetch, store


def _features() -> set[str]:
    """What Numba compiles for: this CPU, or less by NUMBA_CPU_FEATURES or NUMBA_ENABLE_AVX."""
    settings: Any = numba.config
    listed = settings.CPU_FEATURES
    if listed is None:
        listed = binding.get_host_cpu_features().flatten()
    found = {name[1:] for name in listed.split(",") if name.startswith("+")}
    return {name for name in found if settings.ENABLE_AVX or not name.startswith("avx")}


FEATURES = _features()
# Numba notices a change only in a kernel's own file, and not in what the kernel calls.
_SOURCES = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
_CONFIG: Any = numba.config
_CPU = _CONFIG.CPU_NAME, _CONFIG.ENABLE_AVX, binding.get_host_cpu_name(), sorted(FEATURES)
_FOLDER = cache_path("kernels", numba.__version__, binding.llvm_version_info, _CPU, *_SOURCES)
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


def _checksum(path: Path) -> bytes:
    return b"%d" % zlib.crc32(path.read_bytes())


def _seal_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.seal")


@cache
def _check(folder: Path) -> bool:
    """Numba runs a cached kernel unchecked, so a damaged one would crash every later run.

    So each of its files has a seal with its checksum. Returns whether the folder is fit to use.
    """
    with suppress(OSError):
        if all(fetch(_seal_of(path)) == _checksum(path) for path in folder.rglob("*.nb[ic]")):
            return True
    shutil.rmtree(folder, ignore_errors=True)
    return not any(folder.rglob("*.nb[ic]"))


def _seal(folder: Path, function: Any) -> None:
    for path in folder.rglob(f"*.{function.__name__}-*.nb[ic]"):
        if fetch(_seal_of(path)) != (checksum := _checksum(path)):
            store(_seal_of(path), checksum)


def _build(decorator: Callable[..., Any], signature: Any, function: Any, **options: Any) -> Any:
    settings: Any = numba.config
    usual = settings.CACHE_DIR
    folder = Path(usual, _FOLDER.name) if usual else _FOLDER
    settings.CACHE_DIR = str(folder)
    try:
        with event.install_listener("numba:compile", _Announcer()):
            for _ in range(2 if _check(folder) else 0):
                with suppress(Exception):  # a damaged file, a full disk, or nowhere to write
                    built = decorator(signature, cache=True, **_OPTIONS, **options)(function)
                    _seal(folder, function)
                    return built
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
