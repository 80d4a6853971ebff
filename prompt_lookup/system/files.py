"""Reading, locking and replacing files."""

import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import mkstemp
from typing import Any, BinaryIO

from prompt_lookup.core.errors import reading


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file, or an empty one if there is no such file."""
    with reading(path):
        return dict(json.loads(path.read_bytes())) if path.exists() else {}


def matching(folder: Path, *patterns: str) -> list[Path]:
    return [path for pattern in patterns for path in sorted(folder.glob(pattern)) if path.is_file()]


def write_atomically(path: Path, *parts: bytes, durable: bool = False) -> None:
    with replacing(path, durable) as file:
        file.writelines(parts)


@contextmanager
def partial_file(path: Path) -> Iterator[Path]:
    """A new private file beside `path`. It is removed at the end, unless it has been renamed."""
    descriptor, name = mkstemp(dir=path.parent, prefix=f".{path.name[:70]}.", suffix=".partial")
    os.close(descriptor)
    try:
        yield Path(name)
    finally:
        Path(name).unlink(missing_ok=True)


@contextmanager
def replacing(path: Path, durable: bool = False) -> Iterator[BinaryIO]:
    """Another process sees the old file or the whole new one. Only its owner can read it."""
    with partial_file(path) as partial:
        with open(partial, "wb") as file:
            yield file
            if durable:  # so that it outlasts a power cut
                file.flush()
                os.fsync(file.fileno())
        os.replace(partial, path)


def remove_leftovers(folder: Path, names: str, seconds: float = 60) -> None:
    """Remove what a killed `replacing` left, for files whose names match this pattern.

    A file younger than `seconds` may have a live writer. A caller that holds a lock passes 0.
    """
    for path in folder.glob(".*.partial"):
        with suppress(OSError):
            is_ours = re.fullmatch(rf"\.(?:{names})\.\w+\.partial", path.name)
            if is_ours and path.stat().st_mtime <= time.time() - seconds:
                path.unlink()


@contextmanager
def locked(path: Path, wait: bool = False) -> Iterator[None]:
    """Lock a file or a folder, or raise BlockingIOError. A kill releases the lock."""
    from filelock import lock_descriptor  # here, since most runs need no lock, and it is slow

    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        is_locked = lock_descriptor(descriptor, blocking=wait)
        if not (is_locked and os.path.samestat(os.fstat(descriptor), path.stat())):
            raise BlockingIOError  # another process has it, or has just put a new file there
        yield
    finally:
        os.close(descriptor)


def stamp(path: Path) -> tuple[object, ...]:
    """It differs once the file has been changed or replaced."""
    status = path.stat()
    return path.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
