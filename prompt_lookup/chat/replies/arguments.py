"""Read a call's arguments incrementally, and emit them as JSON.

Each reader's `read` returns more of that JSON, and the text that it has not used yet.
"""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any

from prompt_lookup.chat.formats import GEMMA_QUOTE, OWN_ELEMENT, ChatFormat, Tags
from prompt_lookup.chat.messages import as_json
from prompt_lookup.chat.replies.parameters import ParameterKinds, kind_of

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


def certain_part(text: str, *markers: str) -> int:
    """Return the length of the text without any ending that could be the start of a marker."""
    near = range(max(0, len(text) - max(map(len, markers), default=0)), len(text))
    return next((i for i in near if any(m.startswith(text[i:]) for m in markers)), len(text))


class JsonArguments:
    """Passes a JSON object through, up to its closing brace."""

    def __init__(self) -> None:
        self.done = False
        self._depth = 0
        self._in_string = False
        self._escaped = False

    def read(self, text: str) -> tuple[str, str]:
        if not self._depth and text.startswith("}"):  # the call ends with no arguments
            self.done = True
            return "{}", text
        for i, character in enumerate(text):
            if self._escaped:
                self._escaped = False
            elif character in '"\\':
                self._escaped = character == "\\"
                self._in_string ^= character == '"'
            elif character in "{}" and not self._in_string:
                self._depth += 1 if character == "{" else -1
                if not self._depth:
                    self.done = True
                    return text[: i + 1], text[i + 1 :]
        return text, ""


class TaggedArguments:
    """Reads keys and values between tags. Only the schema can tell whether a value is a string."""

    def __init__(self, tags: Tags, schema: Any) -> None:
        self.done = False
        self._tags = tags
        self._kinds = ParameterKinds(schema)
        before, after, value = map(re.escape, tags[:3])
        gap = r"\s*" if value else ""
        pad = r"(?:\n|(?=.))" if tags.pads else ""
        self._key = re.compile(rf"\s*{before}(.+?){after}{gap}{value}{pad}")
        self._count = 0
        self._open: set[str] | None = None  # the types that the value being read may have
        self._in_string = False  # part of that value has been emitted
        self._has_own_element = False

    def read(self, text: str) -> tuple[str, str]:
        out = ""
        while not self.done:
            if self._open is not None:
                more, text = self._value(text, self._open)
                out += more
                if self._open is not None:
                    break
            elif found := self._key.match(text):
                out += (", " if self._count else "{") + as_json(found[1]) + ": "
                text = text[found.end() :]
                self._open = self._kinds.of(found[1])
                self._has_own_element = False
                self._count += 1
            elif text.lstrip().startswith(self._tags.end):
                out += "}" if self._count else "{}"
                text = text.lstrip().removeprefix(self._tags.end)
                self.done = True
            else:
                break
        return out, text

    def _value(self, text: str, kinds: set[str]) -> tuple[str, str]:
        closer = self._tags.after_value
        markers = [closer]
        value, end, rest = text.partition(closer)
        if self._tags.pads:
            markers += [f"\n{closer}", *OWN_ELEMENT]
            self._has_own_element |= any(opening in value for opening in OWN_ELEMENT)
            if self._has_own_element or value.endswith("\n"):
                value, end, rest = text.partition(f"\n{closer}")
        if end:
            out = as_json(value)[1:] if self._in_string else _typed(value, kinds)
            self._open = None
            self._in_string = False
            return out, rest
        n = certain_part(text, *markers)
        if not (self._in_string or (kinds - {"null"} == {"string"} and n > len("null"))):
            return "", text
        out = as_json(text[:n])[int(self._in_string) : -1]
        self._in_string = True
        return out, text[n:]


def _typed(text: str, kinds: set[str]) -> str:
    """Convert a value to JSON. It is a string unless it parses as another type that is allowed."""
    normalized = _PYTHON_WORDS.get(text.strip(), text.strip())
    with suppress(ValueError, RecursionError):
        value = json.loads(normalized)
        json.dumps(value, allow_nan=False)
        kind = kind_of(value)
        is_allowed = kind in kinds or (kind == "integer" and "number" in kinds)
        if "string" not in kinds or (is_allowed and kind != "string"):
            return normalized
    return as_json(text)


class LiteralArguments:
    """Reads Gemma's and Python's notations, which can be converted to JSON token by token."""

    _QUOTE = re.escape(GEMMA_QUOTE)
    _STRINGS = {  # noqa: RUF012
        "gemma": rf"{_QUOTE}(?P<raw>.*?){_QUOTE}",
        "python": r"""(?P<quoted>'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")""",
    }
    _OTHERS = r"(?P<word>[\w.+-]+)(?=\s*[,\]})])|(?P<sign>[][{}(),:])"
    # An unquoted key may contain almost anything, so it extends to where a value begins.
    _VALUE = rf"{_QUOTE}|[{{\[]|[\w.+-]+\s*[,}}]"
    _KEYS = {  # noqa: RUF012
        "gemma": rf"{_STRINGS['gemma']}|(?P<key>[^\s<].*?)\s*:(?=\s*(?:{_VALUE}))",
        "python": r"(?P<key>[^\s=][^=]*?)\s*=",
    }

    def __init__(self, style: str) -> None:
        self.done = False
        self._value = re.compile(rf"\s*(?:{self._STRINGS[style]}|{self._OTHERS})", re.DOTALL)
        self._key = re.compile(rf"\s*(?:(?P<sign>[)}}])|{self._KEYS[style]})", re.DOTALL)
        self._before_bare_keys = "{" if style == "gemma" else "("
        self._brackets: list[str] = []  # the brackets that are still open
        self._next = self._value

    def read(self, text: str) -> tuple[str, str]:
        out = ""
        start = 0
        while not self.done and (found := self._next.match(text, start)):
            kind = found.lastgroup
            start = found.end()
            word = found[kind or 0]
            self._next = self._value
            if kind == "sign":
                out += self._sign(word)
            elif kind == "word":
                out += _PYTHON_WORDS.get(word, word)
            else:
                out += as_json(_unquoted(word) if kind == "quoted" else word)
                out += ": " if kind == "key" else ""
        return out, text[start:]

    def _sign(self, sign: str) -> str:
        if sign in "([{":
            self._brackets.append(sign)
        elif sign in ")]}":
            del self._brackets[-1:]
        self.done = not self._brackets
        if sign in "({," and self._brackets[-1:] == [self._before_bare_keys]:
            self._next = self._key
        return {"(": "{", ")": "}", ",": ", ", ":": ": "}.get(sign, sign)


def _unquoted(literal: str) -> str:
    """Parse a string literal. Unlike Python, this accepts a line break inside the quotes."""
    with suppress(ValueError):
        return json.loads(literal, strict=False)
    with suppress(SyntaxError, ValueError), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # an unknown escape stays as it is
        return ast.literal_eval(literal.replace("\n", "\\n").replace("\r", "\\r"))
    return literal[1:-1]


Reader = JsonArguments | TaggedArguments | LiteralArguments


def reader_for(format: ChatFormat, schema: Any) -> Reader:
    if format.tags:
        return TaggedArguments(format.tags, schema)
    if format.style in ("gemma", "python"):
        return LiteralArguments(format.style)
    return JsonArguments()
