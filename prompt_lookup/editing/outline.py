"""What a parser finds in a file: its definitions, names, comments, long strings and errors."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass
class Definition:
    """A function, a class, a constant or the like; or a key of some data."""

    name: str
    lines: range = range(0)  # counted from 0; unknown for a key
    inner: list["Definition"] = field(default_factory=list)
    has_code: bool = False  # True for a function whose body has more than comments


class Name(NamedTuple):
    """One occurrence of a name in the code."""

    text: str
    line: int
    is_declared: bool = False  # here it is defined, assigned, imported or made a parameter
    is_member: bool = False  # it follows a dot, or names a method


@dataclass
class Outline:
    code: list[str]  # each line without its comments and docstrings
    is_parsed: bool = True  # if False, the other fields are empty
    errors: list[str] = field(default_factory=list)
    unparsed: Collection[int] = ()  # the lines in which a further error would go unnoticed
    definitions: list[Definition] = field(default_factory=list)
    names: list[Name] = field(default_factory=list)
    in_strings: set[int] = field(default_factory=set)  # the lines that begin inside a string


def declared(names: list[Name]) -> set[str]:
    return {name.text for name in names if name.is_declared}


def qualified(found: list[Definition], scope: str = "") -> Iterator[tuple[str, Definition]]:
    """Yield every definition with its qualified name, such as Class.method."""
    for each in found:
        yield scope + each.name, each
        yield from qualified(each.inner, f"{scope}{each.name}.")


def without(lines: list[str], start: tuple[int, int], end: tuple[int, int]) -> None:
    """Blank out the text between two positions.

    Each is a line index and a byte offset in that line.
    """
    for i in range(start[0], min(end[0] + 1, len(lines))):
        data = lines[i].encode()
        first = start[1] if i == start[0] else 0
        last = end[1] if i == end[0] else len(data)
        lines[i] = (data[:first] + b" " * (last - first) + data[last:]).decode(errors="replace")
