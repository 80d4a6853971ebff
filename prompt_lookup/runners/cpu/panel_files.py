"""Store a model's panels in the cache folder, so that later runs can map them into memory.

Laying them out again would take at least a third of the time to the first token.
"""

import mmap
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import mlx.core as mx
import numpy as np

from prompt_lookup import loading
from prompt_lookup.runners.cpu.compiled import KERNELS
from prompt_lookup.system.cache_folder import (
    cache_path,
    checksum,
    code_in,
    make_folder_for,
    open_trusted,
)
from prompt_lookup.system.files import remove_leftovers, replacing

_SMALLEST = 50 * 10**6  # bytes; a smaller model is quick to lay out
_MOST_IN_ALL = 4 * 10**9  # bytes; one model may use half, so that two never evict each other
_SPARE_DISK = 10 * 10**9
_WORDS_IN_A_SUM = 2**13


def path_for(stamps: object, identity: str) -> Path:
    """Return the file's path, which depends on the model's files (`stamps`), the CPU and the
    loading code.
    """
    code = code_in(Path(loading.__file__).parent)
    version = mx.__version__  # type: ignore[attr-defined]
    return cache_path("weights", stamps, identity, KERNELS.name, version, *code)


def mapped(path: Path, size: int) -> np.ndarray | None:
    """Return the mapped panels, or None if the file is missing or damaged."""
    with suppress(OSError, ValueError), open_trusted(path) as file:
        whole = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        if sys.platform == "linux":
            with suppress(OSError):  # not every Linux kernel supports huge pages
                whole.madvise(mmap.MADV_HUGEPAGE)
        memory = np.frombuffer(whole, np.uint8, size)
        if whole[size:] == _checksum(path, memory):
            with suppress(OSError):  # the folder may be read-only
                os.utime(path)
            return memory
    return None


def save(path: Path, memory: np.ndarray) -> None:
    """Store the panels unless they are too small or too large, and evict the least recently used
    files.
    """
    if not _SMALLEST <= memory.nbytes <= _MOST_IN_ALL // 2:
        return
    with suppress(OSError):
        make_folder_for(path)
        remove_leftovers(path.parent, r"\w+")
        total = memory.nbytes
        for other in sorted(path.parent.iterdir(), key=os.path.getmtime, reverse=True):
            if (total := total + other.stat().st_size) > _MOST_IN_ALL:
                other.unlink()
        if shutil.disk_usage(path.parent).free > memory.nbytes + _SPARE_DISK:
            with replacing(path) as file:
                file.write(memory.data)
                file.write(_checksum(path, memory))


def _checksum(path: Path, memory: np.ndarray) -> bytes:
    """Return a checksum that is based on sums of words.

    A CRC of all the bytes would take most of the time that the file saves.
    """
    words = memory.view(np.uint64)
    sums = np.add.reduceat(words, np.arange(0, len(words), _WORDS_IN_A_SUM))
    return checksum(path, sums.tobytes())
