"""A `Memory` that lasts between runs, in a file that belongs to the user.

Format version 1 is a NumPy .npz archive, without pickles, whose own checksums reveal damage:

    format      the text "mlx-prompt-lookup memory"
    version     1
    vocabulary  SHA-256 of the tokenizer's tokens in the order of their ids, with NULs between
    replies     int32: earlier replies, the oldest first, each followed by -1
    contexts    int32 (N, 3): up to three tokens, the oldest context first; -1 pads, -2 is any token
    rows        int32 (N,): how many rows have ended in each context
    followers   int32 (N, 8): the likeliest tokens after it; -1 pads
    chances     float32 (N, 8): their probabilities
"""

import hashlib
import os
import re
from collections.abc import Iterator
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryFile
from zipfile import ZipFile, is_zipfile

import numpy as np

from prompt_lookup.chat.tokenizer import Tokenizer, check_tokenizer
from prompt_lookup.core.errors import reading, writing
from prompt_lookup.drafters.followers import ANY, LISTED, MOST_CONTEXTS, Context, Entry
from prompt_lookup.drafters.memory import MOST_TOKENS, Memory
from prompt_lookup.system.files import locked, remove_leftovers, write_atomically

_FORMAT = "mlx-prompt-lookup memory"
_VERSION = 1
_PAD = -1
_MOST_BYTES = 8_000_000  # a full memory takes 4.4 MB
_LONG_AGO = -1000  # the time stamp of a stored row, on this run's clock
_REMEDY = "it is left as it is, so move it away or name another file"
_OTHER_FOLDER = "name a file in a folder that you can write to"
_Arrays = dict[str, np.ndarray]


def load_memory(tokenizer: Tokenizer, path: str | os.PathLike[str] | None = None) -> "Remembered":
    """Return a memory for `AutoDrafter`s to share. With a path, it starts from that file."""
    check_tokenizer(tokenizer)
    return Remembered(tokenizer, None if path is None else Path(path).expanduser())


class Remembered(Memory):
    def __init__(self, tokenizer: Tokenizer, path: Path | None) -> None:
        super().__init__()
        self._path = path
        if path is None:
            return
        # Write to a link's target, so the link survives.
        self._target = Path(os.path.realpath(path))
        tokens = sorted(tokenizer.vocabulary, key=tokenizer.vocabulary.__getitem__)
        self._vocabulary = hashlib.sha256("\0".join(tokens).encode()).hexdigest()
        stored = self._read()
        with writing(self._path, _OTHER_FOLDER):  # fail now, before there is anything to lose
            self._target.parent.mkdir(0o700, parents=True, exist_ok=True)
            TemporaryFile(dir=self._target.parent).close()
        self.add(stored["replies"].tolist())
        self.followers.entries.update(_entries(stored))
        self._saved = self._progress()

    def save(self) -> None:
        """Merge the new entries into the file, keeping what other processes have saved there."""
        self.file()
        if self._path is None or self._progress() == self._saved:
            return
        saved_tokens, saved_clock = self._saved
        entries = self.followers.entries.items()
        new = _arrays({context: e for context, e in entries if e.written > saved_clock})
        new["replies"] = np.array(self.replies.tokens[max(saved_tokens - self.dropped, 0) :], "i4")
        label = {"format": _FORMAT, "version": _VERSION, "vocabulary": self._vocabulary}
        # The lock is on the folder, because saving replaces the file.
        with writing(self._path, _OTHER_FOLDER), locked(self._target.parent, wait=True):
            remove_leftovers(self._target.parent, re.escape(self._target.name), 0)
            merged = _merged(self._read(), new)
            np.savez(packed := BytesIO(), allow_pickle=False, **label, **merged)  # type: ignore[arg-type]
            write_atomically(self._target, packed.getvalue(), durable=True)
        self._saved = self._progress()

    def _progress(self) -> tuple[int, int]:
        return self.dropped + len(self.replies.tokens), self.followers.clock

    def _read(self) -> _Arrays:
        """Return the file's current arrays. A missing or empty file gives empty arrays."""
        with reading(self._path, _REMEDY):
            if self._target.exists() and not self._target.is_file():
                raise ValueError("it is not a regular file")
            if not (self._target.exists() and self._target.stat().st_size):
                return _arrays({}) | {"replies": np.zeros(0, "i4")}
            stored = _unpacked(self._target)
            if str(stored.get("format")) != _FORMAT:
                raise ValueError("it is not a file of --remember")
            if stored["version"] != _VERSION:
                raise ValueError(f"its format, {stored['version']}, needs a newer release")
            if str(stored["vocabulary"]) != self._vocabulary:
                raise ValueError("it was made with another tokenizer")
            _check(stored)
            return stored


def _unpacked(path: Path) -> _Arrays:
    with path.open("rb") as file:
        data = BytesIO(file.read(_MOST_BYTES))
    if not is_zipfile(data) or sum(x.file_size for x in ZipFile(data).infolist()) > _MOST_BYTES:
        raise ValueError("it is damaged, or not a file of --remember")
    data.seek(0)
    return dict(np.load(data, allow_pickle=False))


def _check(stored: _Arrays) -> None:
    n = len(stored["rows"])
    replies = stored["replies"]
    probs = stored["chances"]
    shapes = {"replies": (replies.size,), "contexts": (n, 3), "rows": (n,)}
    shapes["followers"] = n, LISTED
    is_sound = (
        all(stored[k].shape == shape and stored[k].dtype == "i4" for k, shape in shapes.items())
        and all((stored[name] >= ANY).all() for name in shapes)
        and (stored["rows"] > 0).all()
        and (replies[-1:] == _PAD).all()
        and probs.shape == (n, LISTED)
        and ((probs >= 0) & (probs <= 1.001)).all()
    )
    if not is_sound:
        raise ValueError("it is damaged")


def _arrays(entries: dict[Context, Entry]) -> _Arrays:
    def padded(rows: list, width: int, pad: int, dtype: str) -> np.ndarray:
        whole = [[*row, *[pad] * (width - len(row))] for row in rows]
        return np.array(whole, dtype).reshape(len(rows), width)

    listed = [entry.probs for entry in entries.values()]
    return {
        "contexts": padded(list(entries), 3, _PAD, "i4"),
        "rows": np.array([entry.rows for entry in entries.values()], "i4"),
        "followers": padded(listed, LISTED, _PAD, "i4"),
        "chances": padded([probs.values() for probs in listed], LISTED, 0, "f4"),
    }


def _entries(stored: _Arrays) -> Iterator[tuple[Context, Entry]]:
    columns = (stored[name].tolist() for name in ("contexts", "rows", "followers", "chances"))
    for context, rows, followers, probs in zip(*columns, strict=True):
        listed = dict(zip(followers, probs, strict=True))
        listed.pop(_PAD, None)
        yield tuple(token for token in context if token != _PAD), Entry(rows, _LONG_AGO, listed)


def _merged(old: _Arrays, new: _Arrays) -> _Arrays:
    """Merge two memories within the size limits. If both have a context, the new entry wins."""
    both = {name: np.concatenate([old[name], new[name]]) for name in new}
    _, from_the_end = np.unique(both["contexts"][::-1], axis=0, return_index=True)
    kept = np.sort(len(both["contexts"]) - 1 - from_the_end)[-MOST_CONTEXTS:]
    replies = both.pop("replies")[-MOST_TOKENS:]
    return {name: values[kept] for name, values in both.items()} | {"replies": replies}
