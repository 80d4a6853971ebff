"""`--prompt-cache`: the keys and values of long texts, kept on disk for later processes.

A text is cut into blocks, and each block is a file. The file's name is a hash of the model and of
all the tokens up to the block's end. So finding the longest stored prefix is just opening one name
after another, texts that begin alike share their files, and nothing else can ever match.
"""

import hashlib
import logging
import os
import re
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from prompt_lookup import __version__
from prompt_lookup.decoder import Generation, Progress, PromptLookupDecoder
from prompt_lookup.draft import Drafter, Step
from prompt_lookup.errors import InputError
from prompt_lookup.machine import hardware, versions
from prompt_lookup.model import KVCache
from prompt_lookup.storage.cache_folder import cache_path, checksum, fetch, store, write_atomically

BLOCK = 64  # tokens in a file
_SHORTEST = 4 * BLOCK  # a shorter text is read too quickly to be worth storing
_OURS = re.compile(r"[0-9a-f]{48}\.prompt-cache|\.[0-9a-f]{48}\.prompt-cache\.\w+\.partial")
_DTYPES = mx.float32, mx.float16, mx.bfloat16  # a file's first byte is its type's place here
_log = logging.getLogger(__name__)


def fingerprint(model: Any) -> bytes:
    """A hash of all that decides the bits of a cache: weights, settings, back end and machine."""
    machine = hardware() | {"threads": None}
    numerics = [os.environ.get(name) for name in ("NUMBA_CPU_FEATURES", "MLX_ENABLE_TF32")]
    weights = [_digest(path) for path in sorted(model.weight_files)]
    facts = __version__, weights, model.identity, machine, versions(), numerics
    return hashlib.sha256(repr(facts).encode()).digest()


def _digest(path: Path) -> bytes:
    """Hashing gigabytes takes seconds, so the result is kept until the file changes."""
    status = path.stat()
    facts = path.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    if not (digest := fetch(kept := cache_path("digests", *facts))):
        hasher = hashlib.sha256()
        with open(path, "rb") as file:
            while chunk := file.read(2**22):
                hasher.update(chunk)
        store(kept, digest := hasher.digest())
    return digest


class PromptStore:
    def __init__(self, folder: Path, limit: int, model: Any) -> None:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"cannot make the folder {folder} ({error.strerror}); give --prompt-cache another"
            ) from error
        self._folder, self._limit, self._model = folder, limit, fingerprint(model)
        args = model.args
        self._shape = len(args.windows), 2, BLOCK, args.num_key_value_heads, args.head_dim
        self._writer = ThreadPoolExecutor(1)  # Python waits for it before it exits
        self._queued: set[Path] = set()

    def _paths(self, tokens: Sequence[int]) -> Iterator[Path]:
        """One for each whole block."""
        hasher = hashlib.sha256(self._model)
        for end in range(BLOCK, len(tokens) + 1, BLOCK):
            hasher.update(np.array(tokens[end - BLOCK : end], "<i8").tobytes())
            yield self._folder / f"{hasher.hexdigest()[:48]}.prompt-cache"

    def restore(self, reply: Generation) -> None:
        """Extend the reply's cache by as much of its prompt as is stored."""
        cache, paths = reply.cache, list(self._paths(reply.tokens[:-1]))
        cache.reserve(reply.prompt_length)
        for block in range(cache.offset // BLOCK, len(paths)):
            if not (data := fetch(paths[block])):
                with suppress(OSError):  # if it is damaged, make way for a good one
                    paths[block].unlink()
                return
            dtype, known = _DTYPES[data[0]], cache.offset - block * BLOCK
            rows: Any = np.frombuffer(bytearray(data), f"f{dtype.size}", offset=4)
            rows = rows.reshape(self._shape)[:, :, known:]
            if isinstance(cache, KVCache):
                rows = mx.array(rows.view(f"u{dtype.size}")).view(dtype)
            reply.cache_is_sound = False
            for layer in range(self._shape[0]):
                cache.update(layer, rows[layer, 0], rows[layer, 1])
            reply.keep(range(BLOCK - known))

    def save(self, reply: Generation) -> None:
        """Copy out the blocks that are not stored yet. Another thread then writes them."""
        if not reply.cache_is_sound or reply.cache.offset < _SHORTEST:
            return
        size = len(self._block(reply.cache, 0)) + 4
        paths = list(self._paths(reply.tokens[: reply.cache.offset]))[: self._limit // size]
        missing = {
            path: self._block(reply.cache, block)
            for block, path in enumerate(paths)
            if path not in self._queued and not path.exists()
        }
        self._queued |= missing.keys()
        self._writer.submit(self._write, paths, missing)

    def _block(self, cache: Any, block: int) -> bytes:
        span = slice(block * BLOCK, (block + 1) * BLOCK)
        if not isinstance(cache, KVCache):
            return bytes(4) + cache.rows(span).tobytes()
        rows = mx.stack([x[0, :, span].swapaxes(0, 1) for layer in cache.stored for x in layer])
        as_bytes = np.array(rows.view(mx.uint8)).tobytes()  # NumPy has no bfloat16
        return bytes([_DTYPES.index(rows.dtype), 0, 0, 0]) + as_bytes

    def _write(self, paths: list[Path], missing: dict[Path, bytes]) -> None:
        try:
            self._mark_used(paths)
            self._make_room(sum(len(data) + 4 for data in missing.values()))
            for path, data in missing.items():
                write_atomically(path, checksum(path, data), data)
            self._mark_used(paths)
            self._make_room(0)  # another process may have written meanwhile
        except OSError as error:
            _log.info(f"The prompt cache could not be written ({error.strerror}).")
        finally:
            self._queued -= missing.keys()

    def _mark_used(self, paths: list[Path]) -> None:
        """A block is of no use without those before it, so it is dated a little earlier."""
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


class StoringDecoder(PromptLookupDecoder):
    """A decoder that looks in a store before each reply, and adds to it afterwards."""

    def __init__(self, plain: PromptLookupDecoder, prompts: PromptStore) -> None:
        super().__init__(plain.model, plain.drafter, plain.sampler, plain.grammar)
        self._prompts = prompts

    def steps(
        self, prompt: Sequence[int], max_tokens: int = 256, progress: Progress = lambda *_: None
    ) -> Iterator[Step]:
        began = time.perf_counter()
        # This stands in for an earlier reply that has read the stored prefix.
        self._last = Generation(self.model, prompt, 1, Drafter(), self.sampler, None, self._last)
        self._prompts.restore(self._last)
        restoring = time.perf_counter() - began
        try:
            for i, step in enumerate(super().steps(prompt, max_tokens, progress)):
                yield step if i else step.timed(step.seconds + restoring)
        finally:
            self._prompts.save(self._last)
