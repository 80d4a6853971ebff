"""Outline a Python file with Python's own parser, which finds more errors than any other."""

import ast
import tokenize
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from io import StringIO

from prompt_lookup.editing.outline import Definition, Name, Outline, without

_Function = ast.FunctionDef | ast.AsyncFunctionDef


def outline(lines: Sequence[str]) -> Outline:
    found = Outline(list(lines))
    text = "\n".join(lines) + "\n"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        _read_tokens(text, found)
        try:
            # compiling finds more errors than ast does
            compile(text, "the file", "exec", dont_inherit=True)
            tree = ast.parse(text)
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            found.errors.append(str(error))
            found.unparsed = range(len(lines))
            return found
    found.definitions = list(_definitions(tree, lines))
    for node in ast.walk(tree):
        found.names += _names(node)
        if isinstance(node, ast.Expr) and isinstance(getattr(node.value, "value", None), str):
            end = (node.end_lineno or 0) - 1, node.end_col_offset or 0
            without(found.code, (node.lineno - 1, node.col_offset), end)
    return found


def _read_tokens(text: str, found: Outline) -> None:
    """Record the comments and multi-line strings.

    On a fragment of a file, stop at the first error.
    """
    opened = []
    lines = (line.lstrip(" \t") for line in StringIO(text))  # so that no indent is an error
    with suppress(tokenize.TokenError, SyntaxError):
        for token in tokenize.generate_tokens(lambda: next(lines, "")):
            kind = tokenize.tok_name[token.type]
            (first, _) = token.start
            (last, _) = token.end
            if kind == "COMMENT":
                found.code[first - 1] = found.code[first - 1].removesuffix(token.string)
            elif kind.endswith("STRING_START"):
                opened.append(first)
            elif kind == "STRING" or kind.endswith("STRING_END"):
                found.in_strings.update(range(first if kind == "STRING" else opened.pop(), last))


def _names(node: ast.AST) -> Iterator[Name]:
    line = getattr(node, "lineno", 0) - 1
    if isinstance(node, ast.Name):
        yield Name(node.id, line, isinstance(node.ctx, ast.Store))
    elif isinstance(node, ast.Attribute):
        yield Name(node.attr, line, isinstance(node.ctx, ast.Store), is_member=True)
    elif isinstance(node, ast.arg):
        yield Name(node.arg, line, is_declared=True)
    elif isinstance(node, ast.alias):
        yield Name(node.asname or node.name.partition(".")[0], line, is_declared=True)
    elif isinstance(name := getattr(node, "name", None), str):  # also `except E as name`
        yield Name(name, line, is_declared=True)


def _definitions(scope: ast.AST, lines: Sequence[str], local: bool = False) -> Iterator[Definition]:
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, _Function | ast.ClassDef):
            start = min(x.lineno for x in [node, *node.decorator_list]) - 1
            while node.decorator_list and not lines[start].lstrip().startswith("@"):
                start -= 1  # the decorator's expression began on a later line than its @
            is_function = isinstance(node, _Function)
            inner = list(_definitions(node, lines, is_function))
            has_code = is_function and not all(map(_does_nothing, node.body))
            yield Definition(node.name, range(start, node.end_lineno or 0), inner, has_code)
        elif isinstance(node, ast.Assign | ast.AnnAssign) and not local:
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if isinstance(target, ast.Name):
                yield Definition(target.id, range(node.lineno - 1, node.end_lineno or 0))
        elif not isinstance(node, ast.expr):  # such as an `if` or a `try`
            yield from _definitions(node, lines, local)


def _does_nothing(statement: ast.stmt) -> bool:
    is_constant = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    return is_constant or isinstance(statement, ast.Pass)
