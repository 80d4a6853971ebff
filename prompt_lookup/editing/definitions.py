"""What a file defines, and on which lines: functions, classes, constants, or the keys of data."""

import ast
import json
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from prompt_lookup.editing.lines import indent_of

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

PARSED = ("python", "json", "toml")
_KEYWORD = r"(?:function\*?|def|class|fn|func|fun|struct|interface|enum|trait|sub)"
_OPENING = re.compile(rf"\s*(?:[a-z]+ )*{_KEYWORD} +(?:\([^)]*\) *)?([\w$]+)")


class ParseError(ValueError):
    """The text is not valid in its language."""


@dataclass
class Definition:
    name: str
    lines: range = range(0)  # counted from 0; not known for a key
    inner: list["Definition"] = field(default_factory=list)
    has_code: bool = False  # it is a function with more in it than a docstring


def definitions(language: str, lines: Sequence[str]) -> list[Definition]:
    text = "\n".join(lines) + "\n"
    try:
        if language == "python":
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                compile(text, "the file", "exec", dont_inherit=True)  # it checks more than ast does
                return list(_in_python(ast.parse(text), lines))
        if language in PARSED:
            return _keys((json if language == "json" else tomllib).loads(text))
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise ParseError(str(error)) from error
    return list(_by_keyword(lines))


def statement_lines(lines: Sequence[str]) -> list[int]:
    """The line, counted from 0, of each statement that does something. It must be valid Python."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        nodes = ast.walk(ast.parse("\n".join(lines) + "\n"))
    return [x.lineno - 1 for x in nodes if isinstance(x, ast.stmt) and not _does_nothing(x)]


def _in_python(scope: ast.AST, lines: Sequence[str], local: bool = False) -> Iterator[Definition]:
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            start = min(x.lineno for x in [node, *node.decorator_list]) - 1
            while node.decorator_list and not lines[start].lstrip().startswith("@"):
                start -= 1  # the decorator's expression began on a later line than its @
            is_function = not isinstance(node, ast.ClassDef)
            inner = list(_in_python(node, lines, is_function))
            has_code = is_function and not all(map(_does_nothing, node.body))
            yield Definition(node.name, range(start, node.end_lineno or 0), inner, has_code)
        elif isinstance(node, ast.Assign | ast.AnnAssign) and not local:
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if isinstance(target, ast.Name):
                yield Definition(target.id, range(node.lineno - 1, node.end_lineno or 0))
        elif not isinstance(node, ast.expr):  # such as an `if` or a `try`
            yield from _in_python(node, lines, local)


def _does_nothing(statement: ast.stmt) -> bool:
    is_constant = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    return is_constant or isinstance(statement, ast.Pass)


def _keys(value: Any) -> list[Definition]:
    pairs = value.items() if isinstance(value, dict) else ()
    return [Definition(key, inner=_keys(inner)) for key, inner in pairs]


def _by_keyword(lines: Sequence[str]) -> Iterator[Definition]:
    """For a language that we cannot parse: a keyword and a name, and the lines indented below."""
    start = 0
    while start < len(lines):
        end = start + 1
        if found := _OPENING.match(lines[start][:200]):
            depth = len(indent_of(lines[start]))
            while end < len(lines) and not lines[end][: depth + 1].strip():
                end += 1
            end += end < len(lines) and lines[end].strip() in ("}", "};", "end")
            yield Definition(found[1], range(start, end))
        start = end
