"""Align two versions of a text in nearly linear time, and write their unified diff."""

import os
import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from difflib import Match, SequenceMatcher
from io import BytesIO
from typing import Any

_MOST_SPLITS = 12  # bounds the time; a stretch that is still unaligned then counts as replaced
_UNSPACED = r"\u0e00-\u0e7f\u2e80-\u9fff\uac00-\ud7af"  # in these scripts a character is a token
TOKEN = re.compile(rf"[^\W{_UNSPACED}]+|\S")  # a word, a number or a punctuation mark


class Alignment(SequenceMatcher[Any]):
    """A replacement for difflib's matcher, which takes cubic time on repetitive texts.

    As in a patience diff, it pairs the items that occur equally often in both texts, keeps the
    longest series of pairs that are in order, and then aligns the stretches between those.
    """

    def __init__(self, old: Sequence[Hashable], new: Sequence[Hashable]) -> None:
        super().__init__()
        self._runs: list[list[int]] = []  # runs of equal items: old start, new start and length
        self._old = old
        self._new = new
        self._align(0, len(old), 0, len(new), _MOST_SPLITS)

    def get_matching_blocks(self) -> list[Match]:
        return [*(Match(*run) for run in self._runs), Match(len(self._old), len(self._new), 0)]

    def _align(self, i: int, i_end: int, j: int, j_end: int, splits: int) -> None:
        old = self._old
        new = self._new
        most = min(i_end - i, j_end - j)
        head = tail = 0
        while head < most and old[i + head] == new[j + head]:
            head += 1
        while head + tail < most and old[i_end - tail - 1] == new[j_end - tail - 1]:
            tail += 1
        self._add(i, j, head)
        i += head
        j += head
        i_end -= tail
        j_end -= tail
        if splits and head + tail < most and not set(old[i:i_end]).isdisjoint(new[j:j_end]):
            for at, to, size in _anchors(old, range(i, i_end), new, range(j, j_end)):
                self._align(i, at, j, to, splits - 1)
                self._add(at, to, size)
                i = at + size
                j = to + size
            self._align(i, i_end, j, j_end, splits - 1)
        self._add(i_end, j_end, tail)

    def _add(self, i: int, j: int, size: int) -> None:
        last = self._runs[-1] if self._runs else None
        if last and last[0] + last[2] == i and last[1] + last[2] == j:
            last[2] += size
        elif size:
            self._runs.append([i, j, size])


def _anchors(
    old: Sequence[Hashable], was: range, new: Sequence[Hashable], now: range
) -> list[list[int]]:
    """Pair each item's nth occurrences, and return the longest ordered series of them, as runs."""
    places = defaultdict(list)
    for j in reversed(now):
        places[new[j]].append(j)
    counts = Counter(old[was.start : was.stop])
    balanced = {item: each for item, each in places.items() if len(each) == counts[item]}
    free = balanced or places
    # This is the usual search for a longest increasing subsequence.
    ends: list[int] = []  # for each length, the lowest place in `new` at which a series ends
    series: list[Any] = [None]  # and that series, as a linked list
    for i in was:
        if unused := free.get(old[i]):
            j = unused.pop()
            length = bisect_left(ends, j)
            ends[length : length + 1] = [j]
            series[length + 1 : length + 2] = [(i, j, series[length])]
    runs: list[list[int]] = []
    link = series[-1]
    while link:
        i, j, link = link
        if runs and runs[-1][0] == i + 1 and runs[-1][1] == j + 1:
            runs[-1] = [i, j, runs[-1][2] + 1]
        else:
            runs.append([i, j, 1])
    return runs[::-1]


def indent_of(line: str) -> str:
    return line[: len(line) - len(line.lstrip(" \t"))]


def unified_diff(name: os.PathLike[str], before: bytes, after: bytes) -> Iterator[bytes]:
    """Yield the lines of a diff that `git apply` and `patch -p1` accept."""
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
    """Quote a name as git does: with octal escapes in quotes, or with a tab after a name that has a
    space.
    """
    escaped = re.sub(rb'[\x00-\x1f"\\\x7f]', lambda m: b"\\%03o" % m[0][0], name)
    return b'"%s"' % escaped if escaped != name else name + b"\t" * (b" " in name)
