"""Reading, locking and replacing files."""

import fcntl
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
def replacing(path: Path, durable: bool = False) -> Iterator[BinaryIO]:
    """Another process sees the old file or the whole new one. Only its owner can read it."""
    descriptor, partial = mkstemp(dir=path.parent, prefix=f".{path.name}.", suffix=".partial")
    try:
        with open(descriptor, "wb") as file:
            with suppress(OSError):  # some network file systems have no locks
                fcntl.flock(file, fcntl.LOCK_EX)  # for `remove_leftovers`
            yield file
            file.flush()
            if durable:  # so that it outlasts a power cut
                os.fsync(descriptor)
            os.replace(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)


def remove_leftovers(folder: Path, names: str) -> None:
    """Remove what a killed `write_atomically` left, for files whose names match this pattern.

    A live writer holds a lock on its file, and a kill releases that.
    """
    for path in folder.glob(".*.partial"):
        if re.fullmatch(rf"\.(?:{names})\.\w+\.partial", path.name):
            with suppress(OSError), open(path, "rb") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                status = os.fstat(file.fileno())
                if status.st_size or time.time() > status.st_mtime + 1:  # else it may be just made
                    path.unlink()
