"""Show the diff of an edit, and ask whether to apply it."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path

from prompt_lookup.cli.stderr import escape_controls, note, say, to_stderr
from prompt_lookup.editing.document import Document
from prompt_lookup.editing.lines import unified_diff

_COLORS = {"+": 32, "-": 31, "@": 36}


def of(versions: Mapping[Document, bytes]) -> bytes:
    """Its paths begin at the current folder, or at the nearest one above that has all files."""
    root = Path(os.path.commonpath([Path.cwd(), *(old.path.parent for old in versions)]))
    if root != Path.cwd():
        note(f"The diff applies from {root}")
    diffs = (
        unified_diff(old.path.relative_to(root), old.data, new) for old, new in versions.items()
    )
    return b"".join(line for diff in diffs for line in diff)


def show(diff: bytes, color: bool) -> None:
    if color or sys.stdout.isatty():
        for line in diff.decode(errors="replace").split("\n")[:-1]:
            shown = escape_controls(line.removesuffix("\r"))
            code = color and _COLORS.get(line[:1])
            print(f"\x1b[{code}m{shown}\x1b[0m" if code else shown)
    else:
        sys.stdout.buffer.write(diff)
    sys.stdout.flush()


def user_agrees() -> bool:
    to_stderr("Apply this? [y/N] ")
    if not (typed := sys.stdin.buffer.readline()):
        say("")
    return typed.strip().lower() in (b"y", b"yes")
