"""Which lines of two versions of a text are the same, and the unified diff of the others."""

import os
import re
from collections.abc import Hashable, Iterator, Sequence
from difflib import SequenceMatcher
from io import BytesIO
from itertools import takewhile
from typing import Any

_MOST_COMPARED = 3000  # beyond this many lines, difflib saves time by ignoring very common ones


class Alignment(SequenceMatcher[Any]):
    """difflib's matcher, but lines that begin or end both texts alike always stay paired."""

    def __init__(self, old: Sequence[Hashable], new: Sequence[Hashable]) -> None:
        head = _alike(old, new)
        tail = _alike(old[head:][::-1], new[head:][::-1])
        old_end = len(old) - tail
        new_end = len(new) - tail
        super().__init__(
            None, old[head:old_end], new[head:new_end], old_end - head > _MOST_COMPARED
        )
        self._head = [("equal", 0, head, 0, head)] if head else []
        self._tail = [("equal", old_end, len(old), new_end, len(new))] if tail else []
        self._shift = head

    def get_opcodes(self) -> list[Any]:
        middle = [(kind, *(self._shift + i for i in ends)) for kind, *ends in super().get_opcodes()]
        return [*self._head, *middle, *self._tail]


def _alike(old: Sequence[Hashable], new: Sequence[Hashable]) -> int:
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(old, new, strict=False)))


def indent_of(line: str) -> str:
    return line[: len(line) - len(line.lstrip(" \t"))]


def unified_diff(name: os.PathLike[str], before: bytes, after: bytes) -> Iterator[bytes]:
    """Its lines, as `git apply` and `patch -p1` take them."""
    if before == after:
        return
    old = BytesIO(before).readlines()
    new = BytesIO(after).readlines()
    yield b"--- " + _quoted(b"a/" + os.fsencode(name)) + b"\n"
    yield b"+++ " + _quoted(b"b/" + os.fsencode(name)) + b"\n"
    for hunk in Alignment(old, new).get_grouped_opcodes():
        first = hunk[0]
        last = hunk[-1]
        yield b"@@ -%s +%s @@\n" % (_span(first[1], last[2]), _span(first[3], last[4]))
        for kind, i, i_end, j, j_end in hunk:
            marked = [(b" " if kind == "equal" else b"-") + line for line in old[i:i_end]]
            marked += [] if kind == "equal" else [b"+" + line for line in new[j:j_end]]
            for line in marked:
                yield line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"


def _span(start: int, end: int) -> bytes:
    return b"%d" % end if end - start == 1 else b"%d,%d" % (start + (end > start), end - start)


def _quoted(name: bytes) -> bytes:
    """In git's way: octal escapes in quotes, or a tab after a name with a space."""
    escaped = re.sub(rb'[\x00-\x1f"\\\x7f]', lambda m: b"\\%03o" % m[0][0], name)
    return b'"%s"' % escaped if escaped != name else name + b"\t" * (b" " in name)


def tokens_of(code: str) -> list[str]:
    """Its words, numbers and signs."""
    return re.findall(r"\w+|[^\w\s]", code)
