"""Choose a parser. Python, JSON and TOML have theirs in the standard library."""

import json
import re
import sys
from collections.abc import Sequence
from typing import Any

from prompt_lookup.editing import python, tree_sitter_outline
from prompt_lookup.editing.outline import Definition, Outline

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

ALWAYS_PARSED = ("python", "json", "toml")
_COMMENT = re.compile(r"\s*(#(?![a-z])|//|/\*|\* |-- |<!--)")  # a whole line, in most languages


def outline(language: str, lines: Sequence[str]) -> Outline:
    if language == "python":
        return python.outline(lines)
    if language in ALWAYS_PARSED:
        try:
            data = (json if language == "json" else tomllib).loads("\n".join(lines) + "\n")
            return Outline(_without_comments(lines), definitions=_keys(data))
        except (ValueError, RecursionError) as error:
            return Outline(
                _without_comments(lines), errors=[str(error)], unparsed=range(len(lines))
            )
    if tree_sitter_outline.is_installed(language):
        return tree_sitter_outline.outline(language, lines)
    errors = _recipes_with_no_tab(lines) if language == "make" else []
    return Outline(_without_comments(lines), is_parsed=False, errors=errors)


def _without_comments(lines: Sequence[str]) -> list[str]:
    return ["" if _COMMENT.match(line) else line for line in lines]


def _keys(value: Any) -> list[Definition]:
    pairs = value.items() if isinstance(value, dict) else ()
    return [Definition(key, inner=_keys(inner)) for key, inner in pairs]


def _recipes_with_no_tab(lines: Sequence[str]) -> list[str]:
    errors = []
    in_rule = False
    before = ""
    for number, line in enumerate(lines, 1):
        if line.strip() and not (before.endswith("\\") or line.lstrip().startswith("#")):
            if line[0] == " " and in_rule and not re.match(r"\s*(if|else|endif)", line):
                errors.append(f"line {number} begins with spaces, where a recipe needs a tab")
            elif not line[0].isspace():
                in_rule = bool(re.match(r"[^=]*:(?![:=])", line))
        before = line
    return errors
