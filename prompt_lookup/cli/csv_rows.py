"""The records of a CSV file, as spreadsheets save them.

The header is the first row that has the prompt's fields. That also shows the delimiter, and
passes over any title above it, so nothing has to be guessed.
"""

import csv
import io
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import IO, Any, NamedTuple

from prompt_lookup.cli.fields import Pattern, listed
from prompt_lookup.cli.texts import LIMIT, MAX_BYTES
from prompt_lookup.core.errors import InputError, reading

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # for one column, where a comma in a cell may have no quotes around it
_HEADER_WITHIN = 50  # rows


class _SheetRow(NamedTuple):
    line: int  # on which it begins
    cells: list[str]


class Sheet:
    def __init__(self, file: IO[bytes], name: str, pattern: Pattern) -> None:
        """The file must be seekable, and stand at its start."""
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
        self._dialect["delimiter"] = delimiter if len(cells) > 1 else _NO_DELIMITER
        self._dialect["skipinitialspace"] = any(cell.startswith(" ") for cell in cells[1:])

    def _header(self, pattern: Pattern) -> tuple[_SheetRow, str]:
        """The first row that has the fields, and the delimiter that gives it the most cells."""
        delimited = [(row, each) for each in _DELIMITERS for row in self._first_rows(each)]
        delimited.sort(key=lambda pair: (pair[0].line, -len(pair[0].cells)))
        for row, delimiter in delimited:
            if pattern.fields and not pattern.missing(_names(row.cells)):
                return row, delimiter
        widest = max((row for row, _ in delimited), key=_width, default=_SheetRow(0, []))
        columns = _names(widest.cells)
        absent = pattern.missing(columns)
        cause = f"has no column {{{absent}}}" if absent else "needs a --prompt with a field"
        raise InputError(f"{self._name} {cause}; in --prompt, use some of {listed(columns)}")

    def records(self) -> Iterator[tuple[int, dict[str, str] | InputError]]:
        """Each with the number of its line. Rows with nothing in them are no records."""
        for number, cells in self._rows(self._dialect, after=self._header_line):
            if any(map(str.strip, cells[len(self._columns) :])):
                cause = f"line {number} has more cells than the header"
                yield (
                    number,
                    InputError(f"{cause}; put quotes around a text with a delimiter in it"),
                )
            elif any(map(str.strip, cells)):
                pairs = enumerate(zip(self._columns, cells, strict=False), 1)
                yield number, {key or f"column {i}": x for i, (key, x) in pairs if key or x}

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
                raise InputError(f"{cause}; mend its quotes") from None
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


def _width(row: _SheetRow) -> tuple[int, int]:
    """Of the rows that are as wide, the first is the likeliest header."""
    return sum(map(bool, row.cells)), -row.line
