"""Read the user's text from files, from stdin and from the command line."""

from __future__ import annotations

import fcntl
import io
import json
import os
import stat
import sys
import termios
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, BinaryIO, NamedTuple

import prompt_lookup as pl
from prompt_lookup.core.errors import InputError, reading

MAX_BYTES = 4_000_000  # about a million tokens
LIMIT = f"{MAX_BYTES // 10**6} MB"


def read_bytes(path: str, room: int = MAX_BYTES) -> bytes:
    """Return the bytes of a file, or of stdin if the path is `-`."""
    with reading(path, "name a text file that you can read"):
        if path == "-":
            return _within(stdin().read(room + 1), "stdin", room)
        with open(path, "rb") as file:
            return _within(file.read(room + 1), path, room)


def _within(data: bytes, name: str, room: int) -> bytes:
    if len(data) > room:
        raise InputError(f"{name} takes the input past the limit of {LIMIT}; use a part of it")
    return data


def as_text(data: bytes, name: str) -> str:
    """Decode the bytes, remove any byte-order mark, and convert line endings to line feeds."""
    name = "stdin" if name == "-" else name
    with reading(name, "give plain text, saved as UTF-8"):
        text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    if "\0" in text:
        raise InputError(f"{name} is binary; give plain text, saved as UTF-8")
    return text


class File(NamedTuple):
    """A file that is attached to the prompt."""

    path: str
    text: str

    @property
    def name(self) -> str:
        return "stdin" if self.path == "-" else os.fsencode(self.path).decode(errors="replace")


def read_files(names: Sequence[str]) -> list[File]:
    """Read each file, or the part of it that PATH:FIRST-LAST or PATH::NAME selects."""
    files = []
    room = MAX_BYTES
    for name in names:
        if ":" in name and not os.path.lexists(name):
            from prompt_lookup.editing.parts import find_parts  # a whole file needs no parser

            parts = find_parts([name], read_utf8)
            text = join(["\n".join(part.lines) + "\n" for part in parts])
            _within(text.encode(), name, room)
        else:
            text = as_text(read_bytes(name, room), name)
        room -= len(text.encode())
        files.append(File(name, text))
    return files


def read_utf8(path: str) -> bytes:
    """Return a file's exact bytes, after checking that they are text."""
    as_text(data := read_bytes(path), path)
    return data


def named(files: Sequence[File], among: int) -> list[str]:
    """Return the files' texts, each with its name if the prompt has several files (`among`) in
    total.
    """
    if among < 2:
        return [file.text for file in files]
    return [f"File: {file.name}\n{file.text}" for file in files if file.text.strip()]


def read_schema(given: str) -> Any:
    """Read a schema from a file, or from the argument itself if that is JSON."""
    from prompt_lookup.chat.grammars.grammar import compile_grammar
    from prompt_lookup.chat.grammars.wrappers import unwrapped

    is_inline = given.lstrip().startswith("{") and not os.path.exists(given)
    with reading("--json-schema" if is_inline else given, "give a JSON schema"):
        schema = unwrapped(json.loads(given if is_inline else read_bytes(given)))
    compile_grammar(f"start: {pl.Grammar.json_rule(schema)}")
    return schema


def stdin() -> BinaryIO:
    if sys.stdin is None:
        raise InputError("stdin is closed; give the text with --prompt or --file")
    return sys.stdin.buffer


def stdin_has_input() -> bool:
    """Return True if input is waiting on stdin.

    Nothing is read, because shell loops rely on that.
    """
    with suppress(InputError, OSError):
        found = os.fstat(stdin().fileno())
        if stat.S_ISFIFO(found.st_mode):
            return any(fcntl.ioctl(stdin(), termios.FIONREAD, bytes(4)))  # the number of bytes
        return stat.S_ISREG(found.st_mode) and found.st_size > 0
    return False


def read_lines() -> Iterator[str]:
    """Yield the lines of stdin as they arrive."""
    while line := stdin().readline(MAX_BYTES + 1):
        yield as_text(_within(line, "stdin", MAX_BYTES), "stdin").rstrip("\n")


def checked(text: str) -> str:
    """Refuse an argument that is not valid UTF-8.

    Python represents its bytes as surrogates, which no tokenizer accepts.
    """
    with reading("the text", "give it as UTF-8"):
        text.encode()
    return text


def join(parts: Sequence[str]) -> str:
    """Join the parts into one message, with a blank line between them."""
    parts = [part for part in parts if part]
    return "\n\n".join([part.rstrip("\n") for part in parts[:-1]] + parts[-1:])
