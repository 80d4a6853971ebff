"""A file under `--edit`.

The model sees plain lines, and the file's other properties are preserved.
"""

import os
import re
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

from prompt_lookup.editing.lines import Alignment
from prompt_lookup.editing.outline import Outline
from prompt_lookup.editing.parsing import outline

_LANGUAGES = {
    **dict.fromkeys(("py", "pyi", "pyw"), "python"),
    **dict.fromkeys(("md", "markdown"), "markdown"),
    **{"txt": "", "rs": "rust", "mk": "make"},
    **dict.fromkeys(("js", "mjs", "cjs", "jsx"), "javascript"),
    **dict.fromkeys(("ts", "mts", "cts"), "typescript"),
    **dict.fromkeys(("cc", "cxx", "hpp", "hh", "hxx"), "cpp"),
}
_PROSE = ("", "markdown", "mdx", "rmd", "qmd", "rst", "adoc", "org", "text")


class Document:
    def __init__(self, name: str, data: bytes) -> None:
        self.name = name
        self.data = data
        # write to a link's target, so that the link survives
        self.path = Path(os.path.realpath(name))
        self._mark = BOM_UTF8 if data.startswith(BOM_UTF8) else b""
        whole = data.removeprefix(BOM_UTF8).splitlines(keepends=True)
        self.lines = [line.rstrip(b"\r\n").decode() for line in whole]
        self._ends = [line[len(line.rstrip(b"\r\n")) :] for line in whole]
        suffix = "".join(filter(str.isalnum, (self.path.suffix or Path(name).suffix).lower()))
        self.language = _LANGUAGES.get(suffix, suffix)
        if not suffix and data.startswith(b"#!") and "python" in self.lines[0]:
            self.language = "python"
        if self.path.name.lower() in ("makefile", "gnumakefile"):
            self.language = "make"
        if suffix == "h":
            self.language = (
                "cpp" if re.search(rb"(?m)^\s*(class|namespace|template)\b", data) else "c"
            )
        self.is_prose = self.language in _PROSE  # prose may contain blocks of code

    @cached_property
    def outline(self) -> Outline:
        return outline(self.language, self.lines)

    def rewritten(
        self, changes: Sequence[tuple[range, list[str]]], as_seen: Callable[[str], str]
    ) -> bytes:
        """Return the file with each range of lines replaced.

        A copied line keeps its original bytes.

        `as_seen` returns a line as the model saw it, without the characters that its tokenizer
        lacks.
        """
        usual = Counter(filter(None, self._ends)).most_common(1)
        usual_end = usual[0][0] if usual else b"\n"
        result = list(zip(self.lines, self._ends, strict=True))
        for span, body in sorted(changes, key=lambda change: -change[0].start):
            old = result[span.start : span.stop]
            seen = [as_seen(line) for line, _ in old]
            moved = dict(zip(seen, old, strict=True))
            new = [moved.get(line, (line, usual_end)) for line in body]
            for kind, i, i_end, j, j_end in Alignment(seen, [*map(as_seen, body)]).get_opcodes():
                for was, now in zip(range(i, i_end), range(j, j_end), strict=False):
                    if kind == "equal":
                        new[now] = old[was]
                    elif body[now] not in moved:
                        new[now] = body[now], old[was][1]
            result[span.start : span.stop] = new
        ends = [end or usual_end for _, end in result]
        if ends and self._ends and not self._ends[-1]:  # the file had no final newline
            ends[-1] = b""
        lines = (line.encode() + end for (line, _), end in zip(result, ends, strict=True))
        return self._mark + b"".join(lines)
