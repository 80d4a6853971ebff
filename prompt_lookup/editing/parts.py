"""What `--edit` names: a whole file, PATH:FIRST-LAST for some lines, or PATH::NAME."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property
from itertools import combinations

from prompt_lookup.core.errors import InputError
from prompt_lookup.editing.document import Document
from prompt_lookup.editing.margin import Margin
from prompt_lookup.editing.outline import qualified
from prompt_lookup.editing.tree_sitter_outline import WHEELS


@dataclass(frozen=True)
class Part:
    name: str  # as the user typed it
    document: Document
    span: range  # its lines, counted from 0
    is_whole: bool

    @property
    def lines(self) -> list[str]:
        return self.document.lines[self.span.start : self.span.stop]

    @cached_property
    def margin(self) -> Margin:
        document = self.document
        start = self.span.start
        in_strings = {i - start for i in document.outline.in_strings if i in self.span}
        return Margin(document.language, self.lines, in_strings, self.is_whole)


def path_and_selector(name: str) -> tuple[str, str]:
    found = None if os.path.lexists(name) else re.fullmatch(r"(?s)(.+?)(::[^/]*|:[\d-]*)", name)
    return (found[1], found[2]) if found else (name, "")


def find_parts(names: Sequence[str], read: Callable[[str], bytes]) -> list[Part]:
    """Return the parts that the names select. Parts of one file share a `Document`.

    `read` returns the bytes at a path.
    """
    documents: list[Document] = []
    parts = []
    for name in dict.fromkeys(names):
        path, selector = path_and_selector(name)
        document = Document(path, read(path))
        # Two spellings may name one file, as on a disk that ignores case.
        document = next((x for x in documents if x.path.samefile(path)), document)
        documents.append(document)
        if selector.startswith("::"):
            spans = _named(document, selector[2:].replace("::", "."))
        else:
            spans = [_numbered(document, selector[1:]) if selector else range(len(document.lines))]
        for span in spans:
            # Models drop blank lines at either end, so those lines are excluded from the part.
            filled = [i for i in span if document.lines[i].strip()] or [span.start, span.start - 1]
            label = name if len(spans) == 1 else f"{name} at line {span.start + 1}"
            parts.append(Part(label, document, range(filled[0], filled[-1] + 1), not selector))
    for a, b in combinations(parts, 2):
        apart = a.span.stop <= b.span.start or b.span.stop <= a.span.start
        if a.document is b.document and (a.span == b.span or not apart):
            raise InputError(f"{a.name} and {b.name} overlap; give --edit one part for both")
    return parts


def _numbered(document: Document, numbers: str) -> range:
    found = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", numbers)
    count = len(document.lines)
    first, last = (int(found[1]), int(found[2] or found[1])) if found else (0, 0)
    if not 1 <= first <= last <= count:
        raise InputError(
            f"{document.name} has no lines {numbers}; give FIRST-LAST, from 1 to {count}"
        )
    return range(first - 1, last)


def _named(document: Document, name: str) -> list[range]:
    """Return the line ranges of all definitions with this name.

    Adjacent overloads form one range.
    """
    by_lines = f"give its lines, as in {document.name}:10-20"
    outline = document.outline
    if document.language != "python" and document.language not in WHEELS:
        raise InputError(f"we have no parser that finds a name in {document.name}; {by_lines}")
    if not outline.is_parsed:
        raise InputError(
            f'a name in {document.name} needs the extra "edit"; run: pip install ".[edit]" in the '
            f"project's folder, or {by_lines}"
        )
    if outline.errors and not outline.definitions:
        language = document.language.title()
        raise InputError(
            f"{document.name} is not valid {language} ({outline.errors[0]}); {by_lines}"
        )
    known = list(qualified(outline.definitions))
    near = list(dict.fromkeys(full for full, _ in known if full.endswith(f".{name}")))
    if len(near) == 1 and document.language != "python" and name not in dict(known):
        name = near[0]  # in these languages, all code may be inside a class or a namespace
    spans: list[range] = []
    for lines in (each.lines for full, each in known if full == name):
        if spans and not "".join(outline.code[spans[-1].stop : lines.start]).strip():
            spans[-1] = range(spans[-1].start, max(spans[-1].stop, lines.stop))
        else:
            spans.append(lines)
    if not spans:
        near = near or get_close_matches(name, dict(known))
        remedy = f"try {document.name}::{near[0]}" if near else by_lines
        raise InputError(f"{document.name} defines no {name or 'empty name'}; {remedy}")
    return spans
