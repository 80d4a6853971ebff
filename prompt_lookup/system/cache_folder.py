"""The user's cache folder. All in it is disposable, so failing to write there is no error."""

import fcntl
import hashlib
import os
import re
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import mkstemp
from typing import BinaryIO

from platformdirs import user_cache_path


def cache_path(kind: str, *identity: object) -> Path:
    """Where to keep the thing of this kind that `identity` determines."""
    digest = hashlib.sha256()
    for part in identity:
        digest.update(part if isinstance(part, bytes) else repr(part).encode())
    return user_cache_path("mlx-prompt-lookup") / kind / digest.hexdigest()[:24]


def store(path: Path, content: bytes) -> None:
    """Write it after a checksum, which also covers its name."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        remove_leftovers(path.parent, re.escape(path.name))
        write_atomically(path, checksum(path, content), content)


def fetch(path: Path) -> bytes:
    """What `store` wrote there; or no bytes, if it is missing, damaged or made for another use."""
    with suppress(OSError):
        data = path.read_bytes()
        if data[:4] == checksum(path, content := data[4:]):
            return content
    return b""


def checksum(path: Path, content: bytes) -> bytes:
    return zlib.crc32(content, zlib.crc32(path.name.encode())).to_bytes(4, "little")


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
