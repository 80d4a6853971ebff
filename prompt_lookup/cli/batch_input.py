"""Read the input of `--batch`: requests or records as JSON, or records as CSV."""

import json
import re
import shutil
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from contextlib import suppress
from io import UnsupportedOperation
from select import select
from tempfile import TemporaryFile
from typing import Any, NamedTuple

from prompt_lookup.batch.lines import is_request
from prompt_lookup.cli import texts
from prompt_lookup.cli.command import at_end
from prompt_lookup.cli.csv_rows import Sheet
from prompt_lookup.cli.fields import Pattern, listed
from prompt_lookup.cli.stderr import note, note_later
from prompt_lookup.core.errors import InputError, reading

_CHUNK = 2**16
_LARGEST_ARRAY = 200_000_000  # bytes; unlike lines, an array is parsed all at once
_DEEPEST = 500  # levels of nesting, which leaves room on the stack for encoding them again
_REMEDY = "name a file with one request or record on each line"


class BatchLine(NamedTuple):
    number: int  # the line number
    data: bytes  # the line's content, for hashing
    request: object  # or the error that explains why the line is invalid
    record: dict[str, Any] | None = None  # the record that filled the prompt's fields


class BatchInput:
    def __init__(self, path: str, prompt: str) -> None:
        """If the prompt has fields, the records are checked now, before the model loads."""
        self._name = "stdin" if path == "-" else path
        self._pattern = Pattern(prompt)
        self._head = b""  # the bytes already read from a pipe
        self._sheet: Sheet | None = None
        self.file = _opened(path)
        with reading(path, _REMEDY):
            self._start = self.file.tell() if self.file.seekable() else 0
            first = self._first_line()
        is_named_csv = path.lower().endswith((".csv", ".tsv"))
        is_json = first[:1] in b"{" or path.lower().endswith((".json", ".jsonl", ".ndjson"))
        if re.match(rb"\[\s*(\{|$)" if is_named_csv else rb"\[", first):
            self._unpack_array()
        elif (self._pattern.fields or is_named_csv) and not is_json:
            self.store()
            self.file.seek(self._start)
            self._sheet = Sheet(self.file, self._name, self._pattern)
        if not self._pattern.fields:
            return
        if self.is_stored:
            self._check(filter(None, self.entries()))
        elif (entry := self._entry(1, first)).record is not None:  # a pipe may never end
            self._check([entry])

    @property
    def is_stored(self) -> bool:
        """Whether the input can be read more than once."""
        return self.file.seekable()

    @property
    def delimiter(self) -> str | None:
        """The delimiter of a CSV input with several columns."""
        return self._sheet.delimiter if self._sheet else None

    @property
    def has_bom(self) -> bool:
        return self._head.startswith(BOM_UTF8)

    def store(self) -> None:
        """Read a pipe to its end, into a temporary file."""
        if not self.is_stored:
            pipe = self.file
            self.file = at_end.enter_context(TemporaryFile())  # noqa: SIM115
            self.file.write(self._head)
            shutil.copyfileobj(pipe, self.file)

    def _unpack_array(self) -> None:
        """If the input is one JSON array, replace it by a file with an element on each line."""
        self.store()
        self.file.seek(self._start)
        if len(data := self.file.read(_LARGEST_ARRAY + 1)) > _LARGEST_ARRAY:
            limit = f"{_LARGEST_ARRAY // 10**6} MB"
            raise InputError(f"{self._name} is a JSON array of over {limit}; write JSON lines")
        text = texts.as_text(data, self._name).strip()
        with reading(self._name, "correct its JSON"):
            array, end = json.JSONDecoder().raw_decode(text)
            if end == len(text):  # otherwise only the first of several lines was an array
                self.file = at_end.enter_context(TemporaryFile())  # noqa: SIM115
                self.file.writelines(json.dumps(each).encode() + b"\n" for each in array)
                self._start = 0

    def entries(self) -> Iterator[BatchLine | None]:
        """Yield the lines from the start. Yield None while a pipe has no complete line yet."""
        if self._sheet:
            for number, row, error in self._sheet.records():
                if error:
                    yield BatchLine(number, b"", error, row)
                else:
                    yield self._of_record(number, json.dumps(row).encode(), row)
            return
        number = 0
        for data in self._lines():
            if data is None:
                yield None
                continue
            number += 1
            if data.removeprefix(BOM_UTF8).strip():
                yield self._entry(number, data)

    def _first_line(self) -> bytes:
        """Return the first line that is not blank."""
        while len(self._head) <= texts.MAX_BYTES and (chunk := self.file.read1(_CHUNK)):
            self._head += chunk
            if b"\n" in self._head.removeprefix(BOM_UTF8).lstrip():
                break
        return self._head.removeprefix(BOM_UTF8).lstrip().partition(b"\n")[0]

    def _lines(self) -> Iterator[bytes | None]:
        """Yield the raw lines. A line that is too long is cut just past the limit."""
        if self.is_stored:
            self.file.seek(self._start)
        chunk = b"" if self.is_stored else self._head
        begun = b""
        while True:
            *whole, rest = chunk.split(b"\n")
            for end in whole:
                yield begun + end
                begun = b""
            if len(begun) <= texts.MAX_BYTES:
                begun += rest
            with suppress(UnsupportedOperation):
                while not select([self.file], [], [], 0)[0]:
                    yield None
            if not (chunk := self.file.read1(_CHUNK)):
                yield begun
                return

    def _entry(self, number: int, data: bytes) -> BatchLine:
        try:
            line = _parsed(data, f"line {number}")
        except InputError as error:
            return BatchLine(number, data, error)
        if not isinstance(line, dict) or is_request(line):
            return BatchLine(number, data, line)
        if self._pattern.fields:
            return self._of_record(number, data, line)
        if line.keys() & {"prompt", "messages", "url", "custom_id"}:  # a request with a mistake
            return BatchLine(number, data, line)
        remedy = f"give either a prompt or messages, or use some of {listed(line)} in --prompt"
        return BatchLine(
            number, data, InputError(f"line {number} is not a request; {remedy}"), line
        )

    def _of_record(self, number: int, data: bytes, record: dict[str, Any]) -> BatchLine:
        self._pattern.learn(record)
        if absent := self._pattern.missing(record):
            cause = f"line {number} of {self._name} has no field {{{absent}}}"
            error = InputError(f"{cause}; add it, or in --prompt use some of {listed(record)}")
            return BatchLine(number, data, error, record)
        return BatchLine(number, data, {"prompt": self._pattern.filled(record)}, record)

    def _check(self, entries: Iterable[BatchLine]) -> None:
        """Refuse the input if no line is valid. If only some are invalid, warn and continue."""
        first_error = None
        n_errors = n_sound = 0
        unfilled: set[str] = set()
        for entry in entries:
            if isinstance(entry.request, InputError):
                first_error = first_error or entry.request
                n_errors += 1
                continue
            n_sound += 1
            if entry.record is None and isinstance(entry.request, dict):
                unfilled |= entry.request.keys() & self._pattern.fields
        if first_error and not n_sound:
            raise first_error
        if first_error:
            note(f"{n_errors:,} of the lines will get an error. The first: {first_error}.")
        for phrase in self._pattern.phrases:
            note_later(f"{{{phrase}}} names no field, so it stays in the prompt as it is.")
        if unfilled:
            note_later(
                f"A line with only a request's keys is a request, so {listed(unfilled)} is not "
                "filled in there. To make it a record, give it another key."
            )


def _opened(path: str) -> Any:
    with reading(path, _REMEDY):
        return texts.stdin() if path == "-" else at_end.enter_context(open(path, "rb"))


def _parsed(data: bytes, name: str) -> object:
    if len(data) > texts.MAX_BYTES:
        raise InputError(f"{name} is past the limit of {texts.LIMIT}; shorten it")
    with reading(name, "write each request or record as one line of JSON"):
        line = json.loads(texts.as_text(data, name))
        # parts of the line are printed, and NaN is not valid JSON
        json.dumps(line, allow_nan=False)
    if _depth(line) > _DEEPEST:
        raise InputError(f"{name} is nested over {_DEEPEST} levels deep; flatten it")
    return line


def _depth(value: object) -> int:
    depth = 0
    level: list[Any] = [value]
    while level := [x for x in level if isinstance(x, dict | list)]:
        level = [inner for x in level for inner in (x.values() if isinstance(x, dict) else x)]
        depth += 1
    return depth
