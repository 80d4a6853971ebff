"""The user's cache folder. Everything in it is disposable, so a failed write is not an error.

Machine code is loaded from it. So the folder is private, and a file that another user owns or
could have written is treated as missing.
"""

import hashlib
import os
import re
import zlib
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from platformdirs import user_cache_path

from prompt_lookup.system.files import remove_leftovers, write_atomically


def cache_path(kind: str, *identity: object) -> Path:
    """Return the path for a cached item of this kind, with a name hashed from `identity`."""
    digest = hashlib.sha256()
    for part in identity:
        digest.update(part if isinstance(part, bytes) else repr(part).encode())
    return _root() / kind / digest.hexdigest()[:24]


def _root() -> Path:
    return user_cache_path("mlx-prompt-lookup")


def _keep_private() -> None:
    """Tighten the mode of the cache folder. Raise OSError if it is missing, or another user's."""
    status = _root().stat()
    if status.st_uid != os.geteuid():
        raise PermissionError
    if status.st_mode & 0o077:
        with suppress(OSError):  # it may be on a read-only disk
            _root().chmod(0o700)


def make_folder_for(path: Path) -> None:
    _root().mkdir(0o700, parents=True, exist_ok=True)
    _keep_private()
    for folder in reversed(path.parents):
        if _root() in folder.parents:
            folder.mkdir(0o700, exist_ok=True)


def open_trusted(path: Path) -> BinaryIO:
    """Open a cached file for reading. Raise OSError unless only this user can have written it."""
    _keep_private()
    file = path.open("rb", buffering=0)
    status = os.fstat(file.fileno())
    if status.st_uid != os.geteuid() or status.st_mode & 0o022:
        file.close()
        raise PermissionError
    return file


def code_in(folder: Path) -> list[bytes]:
    """Return the modules under a folder, for an `identity`. Some installs have only .pyc files."""
    paths = sorted(folder.rglob("*.py")) or sorted(folder.rglob("*.pyc"))
    return [path.read_bytes() for path in paths]


def store(path: Path, content: bytes) -> None:
    """Write the content after a checksum that also covers the file's name."""
    with suppress(OSError):
        make_folder_for(path)
        remove_leftovers(path.parent, re.escape(path.name))
        write_atomically(path, checksum(path, content), content)


def fetch(path: Path) -> bytes:
    """Return what `store` wrote, or empty bytes if the file is missing, damaged or renamed."""
    with suppress(OSError), open_trusted(path) as file:
        if file.read(4) == checksum(path, content := file.read()):
            return content
    return b""


def checksum(path: Path, content: bytes) -> bytes:
    return zlib.crc32(content, zlib.crc32(path.name.encode())).to_bytes(4, "little")
