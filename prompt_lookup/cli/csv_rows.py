"""The records of a CSV file, as spreadsheets save them.

The header is the first row that has the prompt's fields, which also shows the delimiter. Only a
title may stand above it, so that a row of data is never mistaken for the header.
"""

import csv
import io
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice, repeat
from typing import IO, Any, NamedTuple

from prompt_lookup.cli.fields import Pattern, listed
from prompt_lookup.cli.stderr import note_later
from prompt_lookup.cli.texts import LIMIT, MAX_BYTES
from prompt_lookup.core.errors import InputError, reading

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # for a single column, whose cells may hold unquoted commas
_HEADER_WITHIN = 50  # rows


class _SheetRow(NamedTuple):
    line: int  # the line on which the row begins
    cells: list[str]


class _QuotingError(InputError):
    """The quotes of a row do not pair up."""


class Sheet:
    def __init__(self, file: IO[bytes], name: str, pattern: Pattern) -> None:
        """The file must be seekable, and positioned at its start."""
        csv.field_size_limit(MAX_BYTES)
        self._file = file
        self._start = file.tell()
        self._name = name
        header, delimiter = self._header(pattern)
        self._header_line, cells = header
        self._columns = _names(cells)
        if twice := [key for key, n in Counter(self._columns).items() if key and n > 1]:
            raise InputError(f"{name} has two columns named {twice[0]:.80}; rename one")
        self._dialect: dict[str, Any] = {"strict": True}
        self.delimiter = delimiter if len(cells) > 1 else None
        self._dialect["delimiter"] = self.delimiter or _NO_DELIMITER
        self._dialect["skipinitialspace"] = any(cell.startswith(" ") for cell in cells[1:])
        is_tsv = delimiter == "\t" if len(cells) > 1 else name.lower().endswith(".tsv")
        if is_tsv and self._has_stray_quotes():
            self._dialect["quoting"] = csv.QUOTE_NONE
            note_later(
                f"The quotes in {name} do not enclose whole cells, so they are read as text."
            )

    def _header(self, pattern: Pattern) -> tuple[_SheetRow, str]:
        """Return the first row that can be the header, and the delimiter that gives most cells."""
        sheets = {delimiter: self._first_rows(delimiter) for delimiter in _DELIMITERS}

        def has_fields(row: _SheetRow) -> bool:
            return bool(pattern.fields) and not pattern.missing(_names(row.cells))

        candidates = [(row, each) for each in sheets for row in sheets[each] if has_fields(row)]
        candidates.sort(key=lambda pair: (pair[0].line, -len(pair[0].cells)))
        for row, delimiter in candidates:
            above = [other for other in sheets[delimiter] if other.line < row.line]
            below = [other for other, _ in candidates if 0 < other.line - row.line <= 2]
            is_title = _width(row) == 1 and any(_width(other) > 1 for other in below)
            if not is_title and _is_preamble(above, _width(row)):
                if any(map(_width, above)):
                    note_later(f"Line {row.line} of {self._name} is taken as its header.")
                return row, delimiter
        rows = (row for sheet in sheets.values() for row in sheet)
        widest = max(rows, key=lambda row: (_width(row), -row.line), default=_SheetRow(0, []))
        columns = _names(widest.cells)
        absent = pattern.missing(columns)
        cause = f"has no column {{{absent}}}" if absent else "needs a --prompt with a field"
        remedy = f"in --prompt, use some of {listed(columns)}, and {{{{text}}}} for plain braces"
        if candidates:
            remedy += f"; if line {candidates[0][0].line} is the header, delete the lines above it"
        raise InputError(f"{self._name} {cause}; {remedy}")

    def _has_stray_quotes(self) -> bool:
        """Return True if this TSV file's quotes are plain text and not quoting.

        Most TSV files have no quoting, and a cell in those may begin with a quote. Read as quoting,
        that is either an error, or it joins lines that are each a whole row.
        """
        n_tabs = len(self._columns) - 1
        try:
            for _, cells in self._rows(self._dialect, after=self._header_line):
                lines = "\t".join(cells).split("\n")
                if len(lines) > 1 and 0 < n_tabs == lines[0].count("\t") == lines[-1].count("\t"):
                    return True
        except _QuotingError:
            return True
        return False

    def records(self) -> Iterator[tuple[int, dict[str, str], InputError | None]]:
        """Yield each row that is not empty: its line number, its record, and any error."""
        for number, cells in self._rows(self._dialect, after=self._header_line):
            error = None
            if any(map(str.strip, cells[len(self._columns) :])):
                cause = f"line {number} has more cells than the header"
                error = InputError(f"{cause}; put quotes around a text with a delimiter in it")
            if any(map(str.strip, cells)):
                names = chain(self._columns, repeat("")) if error else self._columns
                pairs = enumerate(zip(names, cells, strict=False), 1)
                record = {key or f"column {i}": x for i, (key, x) in pairs if key or x}
                yield number, record, error

    def _first_rows(self, delimiter: str) -> list[_SheetRow]:
        return list(islice(self._rows({"delimiter": delimiter}), _HEADER_WITHIN))

    def _rows(self, dialect: dict[str, Any], after: int = 0) -> Iterator[_SheetRow]:
        self._file.seek(self._start)
        text = io.TextIOWrapper(self._file, "utf-8-sig")
        reader = csv.reader(self._lines(text), **dialect)
        number = 1
        try:
            for cells in reader:
                if number > after:
                    yield _SheetRow(number, cells)
                number = reader.line_num + 1
        except csv.Error as error:
            if "strict" in dialect:  # otherwise this was only the wrong delimiter
                cause = f"cannot read line {number} of {self._name} ({error})"
                raise _QuotingError(f"{cause}; fix its quotes") from None
        finally:
            with suppress(ValueError):  # the file has been closed
                text.detach()

    def _lines(self, text: IO[str]) -> Iterator[str]:
        with reading(self._name, "save it as CSV, in UTF-8"):
            while line := text.readline(MAX_BYTES + 1):
                if "\0" in line:
                    raise ValueError("it is binary")
                if len(line) > MAX_BYTES:
                    raise InputError(f"a line of {self._name} is past the limit of {LIMIT}; cut it")
                yield line


def _names(cells: list[str]) -> list[str]:
    return [cell.strip() for cell in cells]


def _width(row: _SheetRow) -> int:
    """Return the number of cells up to the last one that is not empty."""
    return max((i for i, cell in enumerate(row.cells, 1) if cell.strip()), default=0)


def _is_preamble(rows: list[_SheetRow], width: int) -> bool:
    """Return True if these rows can be a title above a header of this width, and not a table."""
    is_set_apart = not rows or not _width(rows[-1])
    is_one_line = sum(map(_width, rows)) == 1
    return is_set_apart or is_one_line or all(_width(row) < width for row in rows)
