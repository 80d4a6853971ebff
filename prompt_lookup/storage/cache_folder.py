"""The user's cache folder. All in it is disposable, so failing to write there is no error."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

from platformdirs import user_cache_path


def cache_path(kind: str, *identity: object) -> Path:
    """Where to keep the thing of this kind that `identity` determines."""
    digest = hashlib.sha256()
    for part in identity:
        digest.update(part if isinstance(part, bytes) else repr(part).encode())
    return user_cache_path("mlx-prompt-lookup") / kind / digest.hexdigest()[:24]


def store(path: Path, content: bytes) -> None:
    """Write it whole or not at all, since another run may be reading."""
    partial = path.with_name(f"{path.name}.{uuid4().hex}")
    with suppress(OSError):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(content)
            os.replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)
