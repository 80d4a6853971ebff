"""Show the diff of an edit, and ask whether to apply it."""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from itertools import count, groupby, pairwise
from pathlib import Path

from prompt_lookup.cli.stderr import escape_controls, note, say, to_stderr
from prompt_lookup.editing.document import Document
from prompt_lookup.editing.lines import TOKEN, unified_diff
from prompt_lookup.editing.survival import Comparison

_COLORS = {"+": 32, "-": 31, "@": 36}
_REVERSED = "\x1b[7m{}\x1b[27m"
_HEADER = re.compile(r'--- "?a/|\+\+\+ "?b/')


def of(versions: Mapping[Document, bytes]) -> bytes:
    """Return the diff.

    Its paths are relative to the current folder, or to the nearest parent folder that contains all
    the files.
    """
    root = Path(os.path.commonpath([Path.cwd(), *(old.path.parent for old in versions)]))
    if root != Path.cwd():
        note(f"The diff applies from {root}")
    diffs = (
        unified_diff(old.path.relative_to(root), old.data, new) for old, new in versions.items()
    )
    return b"".join(line for diff in diffs for line in diff)


def show(diff: bytes, color: bool) -> None:
    if color or sys.stdout.isatty():
        text = diff.decode(errors="replace")
        lines = [escape_controls(line.removesuffix("\r")) for line in text.split("\n")[:-1]]
        for line in _colored(lines) if color else lines:
            print(line)
    else:
        sys.stdout.buffer.write(diff)
    sys.stdout.flush()


def _colored(lines: list[str]) -> Iterator[str]:
    for is_change, group in groupby(lines, lambda line: line[:1] in "+-\\"):
        for line in _with_words_marked(list(group)) if is_change else group:
            code = _COLORS.get(line[:1])
            yield f"\x1b[{code}m{line}\x1b[0m" if code else line


def _with_words_marked(lines: list[str]) -> Iterator[str]:
    """Highlight the changed tokens in each line that is changed only in part."""
    sides = [[x[1:] for x in lines if x[0] == sign and not _HEADER.match(x)] for sign in "-+"]
    changes = Comparison(*sides).changes
    changed = {
        "-": {each.start + i for each in changes for i in range(len(each.old))},
        "+": {each.new_start + i for each in changes for i in range(len(each.new))},
    }
    positions = {"-": count(), "+": count()}
    for line in lines:
        sign = line[0]
        if sign not in changed or _HEADER.match(line):
            yield line
            continue
        tokens = list(TOKEN.finditer(line, 1))
        marked = [token for token in tokens if next(positions[sign]) in changed[sign]]
        cuts = [0, *(cut for token in marked for cut in token.span()), len(line)]
        pieces = (line[start:end] for start, end in pairwise(cuts))
        styled = (_REVERSED.format(x) if i % 2 else x for i, x in enumerate(pieces))
        yield "".join(styled) if len(marked) < len(tokens) else line


def user_agrees() -> bool:
    to_stderr("Apply this? [y/N] ")
    if not (typed := sys.stdin.buffer.readline()):
        say("")
    return typed.strip().lower() in (b"y", b"yes")
