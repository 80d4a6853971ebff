"""`--output FILE.csv`: a table of the input's columns, the answers and any errors.

A table has no room for the hashes that resuming needs. So the results are also stored in a
journal beside it, FILE.csv.resume.jsonl, which is an ordinary `--output` file. The table is
rebuilt from the journal whenever a run starts, unless the user has edited it.
"""

import csv
import hashlib
import io
import json
import os
import re
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from prompt_lookup.chat.messages import as_json, parsed
from prompt_lookup.cli.batch_input import BatchInput, BatchLine
from prompt_lookup.cli.batch_output import Output, Result
from prompt_lookup.cli.command import at_end
from prompt_lookup.cli.inputs import Inputs
from prompt_lookup.cli.settings import BatchSettings
from prompt_lookup.cli.stderr import note_later
from prompt_lookup.core.errors import InputError, reading

_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r]")  # with the full-width forms
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?([eE][+-]?\d+)?")


def wants_table(name: str) -> bool:
    if not name.lower().endswith((".csv", ".tsv")):
        return False
    if os.path.exists(name):
        with reading(name, "give --output another path"), open(name, "rb") as file:
            if file.read(8) == b'{"line":':
                note_later(f"{name} already holds JSON lines, so more of those are added to it.")
                return False
    return True


class TableOutput(Output):
    def __init__(self, name: str, args: BatchSettings, given: Inputs, requests: BatchInput) -> None:
        journal = Path(f"{name}.resume.jsonl")
        has_rows = os.path.exists(name) and os.path.getsize(name) > 0
        if has_rows and not journal.exists():
            raise InputError(f"{name} exists, and {journal} does not; give --output a new path")
        if not os.path.exists(name):  # deleting the table starts the batch again
            journal.unlink(missing_ok=True)
        super().__init__(str(journal), args, given)
        descriptor = os.open(name, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
        self._table = at_end.enter_context(open(descriptor, "a+b"))  # noqa: SIM115
        is_tsv = name.lower().endswith(".tsv")
        self._delimiter = "\t" if is_tsv else (requests.delimiter or ",").replace("\t", ",")
        # Excel needs the byte-order mark
        self._encoding = "utf-8-sig" if requests.has_bom else "utf-8"

        requests.store()
        self._records = {entry.number: _record(entry) for entry in requests.entries() if entry}
        self._columns = list({key: None for record in self._records.values() for key in record})
        schema = given.query.json_schema
        self._fields = list(schema.get("properties", ())) if isinstance(schema, dict) else []
        self._due = deque(self._records)  # the lines that are not in the table yet, in order
        self._waiting: dict[int, list[str]] = {}  # finished rows that follow an unfinished one
        self._refuse_if_edited(name)

    def _refuse_if_edited(self, name: str) -> None:
        written = {result.get("row_hash") for _, result in self._results()}
        self._table.seek(0)
        text = self._table.read().decode("utf-8-sig", errors="replace")
        csv.field_size_limit(len(text) + csv.field_size_limit())
        rows = list(csv.reader(io.StringIO(text, newline=""), delimiter=self._delimiter))
        unknown = [row for row in rows[1:] if any(row) and _hash(row) not in written]
        if unknown and not (unknown == rows[-1:] and self._is_cut_short(rows[-1])):
            raise InputError(f"{name} has been edited since this batch; give --output a new path")

    def _is_cut_short(self, row: list[str]) -> bool:
        """Return True if this is the beginning of one of our rows, as a kill may leave it."""
        start = self._formatted(row).removesuffix('"\r\n')
        results = (result for _, result in self._results() if result.get("line") in self._records)
        return any(self._formatted(self._row(result)).startswith(start) for result in results)

    def resume(self, job: Callable[[int | None], bytes], lines: Iterable[tuple[int, bytes]]) -> int:
        n_lines = super().resume(job, lines)
        header: list[str] = []
        for name in [*self._columns, *(self._fields or ["answer"]), "error"]:
            while name in header:
                name += "_"
            header.append(name)
        self._table.truncate(0)
        self._append([*map(_cell, header)], self._encoding)
        for _, result in self._results():
            self._add(result["line"], self._row(result))
        at_end.callback(self._add_the_rest)
        return n_lines

    def _rewrite(self, rehashed: dict[int, str]) -> None:
        self._table.truncate(0)  # after a kill, it must not have rows that the journal lacks
        super()._rewrite(rehashed)

    def write(self, result: Result) -> None:
        row = self._row(result)
        super().write(result | {"row_hash": _hash(row)})
        self._add(result["line"], row)

    def _row(self, result: Result) -> list[str]:
        record = self._records[result["line"]]
        error = result.get("error")
        error = error["message"] if isinstance(error, dict) else error
        answers = [result.get("answer")]
        if self._fields:
            answer = parsed(result.get("answer"))
            fields = answer if isinstance(answer, dict) else {}
            answers = [fields.pop(name, None) for name in self._fields]
            if not error and answer != {}:
                error = f"this part of the answer has no column: {as_json(answer)}"
        return [*map(_cell, [*map(record.get, self._columns), *answers, error])]

    def _add(self, line: int, row: list[str]) -> None:
        self._waiting[line] = row
        while self._due and self._due[0] in self._waiting:
            self._append(self._waiting.pop(self._due.popleft()))

    def _add_the_rest(self) -> None:
        """After an interruption, write the finished rows that follow a gap."""
        for line in sorted(self._waiting):
            self._append(self._waiting[line])

    def _append(self, row: list[str], encoding: str = "utf-8") -> None:
        self._table.write(self._formatted(row).encode(encoding))
        self._table.flush()

    def _formatted(self, row: list[str]) -> str:
        # With quotes around every cell, a spreadsheet that guesses another delimiter does not
        # split a cell in front of a formula.
        text = io.StringIO()
        csv.writer(text, delimiter=self._delimiter, quoting=csv.QUOTE_ALL).writerow(row)
        return text.getvalue()


def _record(entry: BatchLine) -> dict[str, Any]:
    return entry.record or (entry.request if isinstance(entry.request, dict) else {})


def _cell(value: object) -> str:
    """Return a value as text. An apostrophe keeps a spreadsheet from evaluating it as a formula."""
    text = "" if value is None else value if isinstance(value, str) else as_json(value)
    text = text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _hash(row: list[str]) -> str:
    """Empty cells are left out, so a row keeps its hash when later input adds a column."""
    return hashlib.sha256(json.dumps([cell for cell in row if cell]).encode()).hexdigest()[:16]
