"""What `--edit` names: a whole file, PATH:FIRST-LAST for some lines, or PATH::NAME."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import combinations

from prompt_lookup.editing.definitions import Definition, ParseError, definitions
from prompt_lookup.editing.document import Document
from prompt_lookup.errors import InputError


@dataclass(frozen=True)
class Part:
    name: str  # as the user typed it
    document: Document
    span: range  # its lines, counted from 0
    is_whole: bool

    @property
    def lines(self) -> list[str]:
        return self.document.lines[self.span.start : self.span.stop]


def find_parts(names: Sequence[str], read: Callable[[str], bytes]) -> list[Part]:
    """Parts of one file share its `Document`. `read` gives the bytes at a path."""
    documents: dict[str, Document] = {}
    parts = []
    for name in dict.fromkeys(names):
        found = (
            None if os.path.lexists(name) else re.fullmatch(r"(?s)(.+?)(::[^:/]*|:[\d-]*)", name)
        )
        path, selector = found.groups() if found else (name, "")
        if (real := os.path.realpath(path)) not in documents:
            documents[real] = Document(path, read(path))
        document = documents[real]
        if selector.startswith("::"):
            span = _named(document, selector[2:])
        else:
            span = _numbered(document, selector[1:]) if selector else range(len(document.lines))
        # Models drop the blank lines at either end, so those are kept out of their hands.
        filled = [i for i in span if document.lines[i].strip()] or [span.start, span.start - 1]
        parts.append(Part(name, document, range(filled[0], filled[-1] + 1), not selector))
    for a, b in combinations(parts, 2):
        apart = a.span.stop <= b.span.start or b.span.stop <= a.span.start
        if a.document is b.document and (a.span == b.span or not apart):
            raise InputError(f"{a.name} and {b.name} overlap; give --edit one part for both")
    return parts


def _numbered(document: Document, numbers: str) -> range:
    found, count = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", numbers), len(document.lines)
    first, last = (int(found[1]), int(found[2] or found[1])) if found else (0, 0)
    if not 1 <= first <= last <= count:
        raise InputError(
            f"{document.name} has no lines {numbers}; give FIRST-LAST, from 1 to {count}"
        )
    return range(first - 1, last)


def _named(document: Document, name: str) -> range:
    by_lines = f"give its lines, as in {document.name}:10-20"
    if document.language != "python":
        raise InputError(f"a part can be found by its name only in Python; {by_lines}")
    try:
        known = _qualified(definitions("python", document.lines))
    except ParseError as error:
        raise InputError(f"{document.name} is not valid Python ({error}); {by_lines}") from None
    spans = [span for full, span in known if full == name]
    if not spans:
        names = [full for full, _ in known]
        near = [full for full in names if full.endswith(f".{name}")] or get_close_matches(
            name, names
        )
        remedy = f"try {document.name}::{near[0]}" if near else by_lines
        raise InputError(f"{document.name} defines no {name or 'empty name'}; {remedy}")
    if len(spans) > 1:
        choices = " or ".join(f"{document.name}:{s.start + 1}-{s.stop}" for s in spans[:4])
        raise InputError(f"{name} is defined {len(spans)} times; give the lines, as in {choices}")
    return spans[0]


def _qualified(found: list[Definition], scope: str = "") -> list[tuple[str, range]]:
    result = []
    for each in found:
        result += [(scope + each.name, each.lines), *_qualified(each.inner, f"{scope}{each.name}.")]
    return result
