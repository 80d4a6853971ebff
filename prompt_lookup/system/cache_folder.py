"""The user's cache folder. All in it is disposable, so failing to write there is no error."""

import hashlib
import re
import zlib
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

from prompt_lookup.system.files import remove_leftovers, write_atomically


def cache_path(kind: str, *identity: object) -> Path:
    """Where to keep the thing of this kind that `identity` determines."""
    digest = hashlib.sha256()
    for part in identity:
        digest.update(part if isinstance(part, bytes) else repr(part).encode())
    return user_cache_path("mlx-prompt-lookup") / kind / digest.hexdigest()[:24]


def code_in(folder: Path) -> list[bytes]:
    """Return the modules under a folder, for an `identity`. Some installs have only .pyc files."""
    paths = sorted(folder.rglob("*.py")) or sorted(folder.rglob("*.pyc"))
    return [path.read_bytes() for path in paths]


def store(path: Path, content: bytes) -> None:
    """Write it after a checksum, which also covers its name."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        remove_leftovers(path.parent, re.escape(path.name))
        write_atomically(path, checksum(path, content), content)


def fetch(path: Path) -> bytes:
    """What `store` wrote there; or no bytes, if it is missing, damaged or made for another use."""
    with suppress(OSError), path.open("rb", buffering=0) as file:
        if file.read(4) == checksum(path, content := file.read()):
            return content
    return b""


def checksum(path: Path, content: bytes) -> bytes:
    return zlib.crc32(content, zlib.crc32(path.name.encode())).to_bytes(4, "little")
