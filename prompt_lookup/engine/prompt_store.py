"""`--prompt-cache`: the keys and values of long texts, kept on disk for later processes.

A text is cut into blocks, and each block is a file. The file's name is a hash of the model and of
all the tokens up to the block's end. So finding the longest stored prefix is just opening one name
after another, texts that begin alike share their files, and nothing else can ever match.

A recurrent or sliding cache can resume only at a checkpoint. Each of those is one more file, which
also holds the tokens since the last whole block, and has its length in its name.
"""

import hashlib
import logging
import os
import re
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from prompt_lookup.core.caches import Checkpointed, Storable, checkpoints_of
from prompt_lookup.core.errors import writing
from prompt_lookup.core.runner import Runner
from prompt_lookup.core.target import Cache
from prompt_lookup.engine.fingerprint import fingerprint
from prompt_lookup.extensions.last_cache import LastCache
from prompt_lookup.system.cache_folder import checksum, fetch
from prompt_lookup.system.files import remove_leftovers, write_atomically
from prompt_lookup.system.machine import hardware, versions

BLOCK = 64  # tokens in a file
_SHORTEST = 4 * BLOCK  # a shorter text prefills too quickly to be worth storing
_OURS = re.compile(r"[0-9a-f]{48}(?:-(\d+))?\.prompt-cache")
_log = logging.getLogger(__name__)


def _numerics(model: Runner) -> bytes:
    """Return the facts that affect a cache's rounding: the back end, machine and versions."""
    machine = hardware() | {"threads": None}
    switches = [os.environ.get(name) for name in ("NUMBA_CPU_FEATURES", "MLX_ENABLE_TF32")]
    return repr((model.traits.identity, machine, versions("mlx-lm"), switches)).encode()


class PromptStore:
    def __init__(
        self, folder: Path, limit: int, model: Runner, settings: Mapping[str, object] | None = None
    ) -> None:
        """`settings` are those that may change the keys and values of a token."""
        with writing(folder, "give --prompt-cache another folder"):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._folder = folder
        self._limit = limit
        self._model = model
        self._fingerprint = fingerprint(model, settings or {}) + _numerics(model)
        self._writer = ThreadPoolExecutor(1)
        self._queued: set[Path] = set()
        remove_leftovers(folder, _OURS.pattern)

    def close(self) -> None:
        """Wait until every file is written."""
        self._writer.shutdown()

    def _blocks(self, tokens: Sequence[int]) -> list[Path]:
        """Return the path of each whole block's file."""
        hasher = hashlib.sha256(self._fingerprint)
        paths = []
        for end in range(BLOCK, len(tokens) + 1, BLOCK):
            hasher.update(np.array(tokens[end - BLOCK : end], "<i8").tobytes())
            paths.append(self._folder / f"{hasher.hexdigest()[:48]}.prompt-cache")
        return paths

    def _checkpoint(self, tokens: Sequence[int]) -> Path:
        digest = hashlib.sha256(self._fingerprint + np.array(tokens, "<i8").tobytes()).hexdigest()
        return self._folder / f"{digest[:48]}-{len(tokens)}.prompt-cache"

    def better_than(self, held: Cache, prompt: list[int]) -> Cache:
        """Return a cache with the longest stored prefix of the prompt, or `held` if that has as
        much.
        """
        tokens = prompt[:-1]
        blocks = self._blocks(tokens)
        length = BLOCK * next((i for i, p in enumerate(blocks) if not p.exists()), len(blocks))
        if has_checkpoints := isinstance(held, Checkpointed):
            length = self._last_checkpoint(tokens[: length + BLOCK - 1])
        if length <= held.offset:
            return held

        cache = self._model.make_cache()
        assert isinstance(cache, Storable)
        cache.reserve(len(prompt))
        for path in blocks[: length // BLOCK]:
            if not (found := _read(path)):
                return cache if cache.offset > held.offset and not has_checkpoints else held
            cache.restore(found[0], BLOCK)
        if isinstance(cache, Checkpointed):
            if not (found := _read(self._checkpoint(tokens[:length]))):
                return held
            cache.restore(found[0], length % BLOCK)
            cache.restore_checkpoint(found[1])
        return cache

    def _last_checkpoint(self, tokens: Sequence[int]) -> int:
        names: list[str] = []
        with suppress(OSError):
            names = os.listdir(self._folder)
        lengths = {int(found[1] or 0) for name in names if (found := _OURS.fullmatch(name))}
        for n in sorted(lengths, reverse=True):
            if 0 < n <= len(tokens) and self._checkpoint(tokens[:n]).exists():
                return n
        return 0

    def save(self, cache: Cache, tokens: Sequence[int]) -> None:
        """Copy the blocks that are not stored yet. Another thread then writes them."""
        if cache.offset < _SHORTEST or not isinstance(cache, Storable):
            return
        places = [n for n in checkpoints_of(cache) if n >= _SHORTEST]
        length = max(places, default=0) if isinstance(cache, Checkpointed) else cache.offset
        # Each file's path, the end of its tokens, and whether it is a checkpoint.
        files = [(p, i * BLOCK, False) for i, p in enumerate(self._blocks(tokens[:length]), 1)]
        files += [(self._checkpoint(tokens[:n]), n, True) for n in places]

        paths = []
        missing = {}
        room = self._limit
        for path, end, is_checkpoint in sorted(files, key=lambda file: file[1:]):
            try:
                room -= path.stat().st_size
            except OSError:
                if path not in self._queued:
                    start = end - (end % BLOCK if is_checkpoint else BLOCK)
                    state = []
                    if is_checkpoint and isinstance(cache, Checkpointed):
                        state = cache.export_checkpoint(end)
                    missing[path] = _packed(cache.export(start, end) if start < end else [], state)
                    room -= len(missing[path]) + 4
            if room < 0:
                missing.pop(path, None)
                break
            paths.append(path)
        self._queued |= missing.keys()
        self._writer.submit(self._write, paths, missing)

    def _write(self, paths: list[Path], missing: dict[Path, bytes]) -> None:
        try:
            self._mark_used(paths)
            self._make_room(sum(len(data) + 4 for data in missing.values()))
            for path, data in missing.items():
                write_atomically(path, checksum(path, data), data)
            self._mark_used(paths)
            self._make_room(0)  # another process may have written files in the meantime
        except OSError as error:
            _log.info(f"The prompt cache could not be written ({error.strerror}).")
        finally:
            self._queued -= missing.keys()

    def _mark_used(self, paths: list[Path]) -> None:
        """Update the files' times.

        Later blocks get earlier times, so that they are evicted first.
        """
        now = time.time_ns()
        for i, path in enumerate(paths):
            with suppress(FileNotFoundError):
                os.utime(path, ns=(now - 1000 * i,) * 2)

    def _make_room(self, needed: int) -> None:
        files = []
        for entry in os.scandir(self._folder):
            with suppress(FileNotFoundError):
                if _OURS.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                    files.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
        excess = sum(size for _, size, _ in files) + needed - self._limit
        for _, size, path in sorted(files):
            if excess > 0:
                Path(path).unlink(missing_ok=True)
                excess -= size


class StoredLastCache(LastCache):
    """A decoder's last cache, which also looks for a longer prefix in `--prompt-cache`."""

    def __init__(self, disk: PromptStore) -> None:
        super().__init__()
        self._disk = disk

    def take(self, prompt: list[int]) -> Cache | None:
        self.save()
        return super().take(prompt)

    def prepare(self, cache: Cache, prompt: list[int]) -> Cache:
        return super().prepare(self._disk.better_than(cache, prompt), prompt)

    def save(self) -> None:
        if self.last:
            self._disk.save(self.last.cache, self.last.tokens)


def _packed(*groups: list[mx.array]) -> bytes:
    """Serialize lists of arrays as a safetensors file."""
    named = {f"{i}.{j}": x for i, group in enumerate(groups) for j, x in enumerate(group)}
    mx.eval(named)
    mx.save_safetensors(file := BytesIO(), named)
    return file.getvalue()


def _read(path: Path) -> list[list[mx.array]] | None:
    """Return the two lists of arrays in a file.

    A damaged file is removed, so that it can be rewritten.
    """
    if not (data := fetch(path)):
        with suppress(OSError):
            path.unlink()
        return None
    file: Any = BytesIO(data)
    named: Any = mx.load(file, format="safetensors")
    sizes = [sum(name.startswith(f"{i}.") for name in named) for i in range(2)]
    return [[named[f"{i}.{j}"] for j in range(size)] for i, size in enumerate(sizes)]
