"""Reading, locking and replacing files."""

import fcntl
import json
import os
import re
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import mkstemp
from typing import IO, Any, BinaryIO

from prompt_lookup.core.errors import reading

Stamps = dict[Path, tuple[object, ...]]
_LONGEST_NAME = 70  # the most characters of a file's name that its partial copy repeats


def read_json(path: Path) -> dict[str, Any]:
    """Return the object in a JSON file, or an empty dictionary if there is no such file."""
    with reading(path):
        return dict(json.loads(path.read_bytes())) if path.exists() else {}


def matching(folder: Path, *patterns: str) -> list[Path]:
    return [path for pattern in patterns for path in sorted(folder.glob(pattern)) if path.is_file()]


def write_atomically(path: Path, *parts: bytes, durable: bool = False) -> None:
    with replacing(path, durable) as file:
        file.writelines(parts)


@contextmanager
def partial_file(path: Path) -> Iterator[Path]:
    """Yield a new private file beside `path`.

    It is removed at the end, unless it has been renamed.
    """
    prefix = f".{path.name[:_LONGEST_NAME]}."
    descriptor, name = mkstemp(dir=path.parent, prefix=prefix, suffix=".partial")
    os.close(descriptor)
    try:
        yield Path(name)
    finally:
        Path(name).unlink(missing_ok=True)


@contextmanager
def replacing(path: Path, durable: bool = False) -> Iterator[BinaryIO]:
    """Replace a file atomically with what is written to the yielded file, which is private to its
    owner.
    """
    with partial_file(path) as partial:
        with open(partial, "wb") as file:
            yield file
            if durable:
                sync(file)
        os.replace(partial, path)


def sync(file: IO[bytes]) -> None:
    """Flush a file to the disk, so that its contents survive a power failure."""
    file.flush()
    if sys.platform == "darwin":  # on macOS, fsync leaves the data in the drive's own cache
        with suppress(OSError):  # some file systems, such as network shares, have only fsync
            fcntl.fcntl(file, fcntl.F_FULLFSYNC)
            return
    os.fsync(file.fileno())


def remove_leftovers_of(path: Path) -> None:
    """Remove the partial copies of one file. The caller must hold that file's lock."""
    remove_leftovers(path.parent, re.escape(path.name[:_LONGEST_NAME]), 0)


def remove_leftovers(folder: Path, names: str, seconds: float = 60) -> None:
    """Remove what a killed `replacing` left, for files whose names match this pattern.

    A file younger than `seconds` is kept, because its writer may still be running.
    """
    for path in folder.glob(".*.partial"):
        with suppress(OSError):
            is_ours = re.fullmatch(rf"\.(?:{names})\.\w+\.partial", path.name)
            if is_ours and path.stat().st_mtime <= time.time() - seconds:
                path.unlink()


@contextmanager
def locked(path: Path, wait: bool = False) -> Iterator[None]:
    """Lock a file or a folder, or raise BlockingIOError.

    The lock is released if the process is killed.
    """
    from filelock import lock_descriptor  # imported late, because it is slow and rarely needed

    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        is_locked = lock_descriptor(descriptor, blocking=wait)
        if not (is_locked and os.path.samestat(os.fstat(descriptor), path.stat())):
            raise BlockingIOError  # another process holds the lock, or has just replaced the file
        yield
    finally:
        os.close(descriptor)


def stamp(path: Path) -> tuple[object, ...]:
    """Return a value that changes whenever the file is changed or replaced."""
    status = path.stat()
    return path.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def stamps_of(paths: Iterable[Path]) -> Stamps:
    return {path: stamp(path) for path in sorted(paths) if path.exists()}
