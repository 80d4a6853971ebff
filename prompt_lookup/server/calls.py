"""Read a tool call as it is written, so that its arguments can be streamed.

call_grammar.py lists the ways that models spell a call, and makes sure that an opened one is whole.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from prompt_lookup.grammars.schemas import followed

THOUGHTS = {"<think>": "</think>", "[THINK]": "[/THINK]"}
_IN_JSON = r'\{\s*"name"\s*:\s*"([^"]+)"\s*,\s*"arguments"\s*:\s*(?=\{)'
# From an opener up to where the arguments begin. The group is the function's name.
HEADS = {
    "tagged": re.compile(rf"<tool_call>\s*{_IN_JSON}"),
    "xml": re.compile(r"(?:<tool_call>\s*)?<function=([^>\n]+)>"),
    "list": re.compile(rf"(?:\[TOOL_CALLS\]\s*\[|,)\s*{_IN_JSON}"),
    "args": re.compile(r"\[TOOL_CALLS\]\s*([^\s\[]+)\s*(?:\[CALL_ID\]\s*\w*)?\[ARGS\]\s*(?=\{)"),
}
HEADS["id-args"] = HEADS["args"]
# What follows the arguments. In a list, a comma is left for the next call's head.
TAILS = {
    "tagged": re.compile(r"\s*\}\s*</tool_call>"),
    "xml": re.compile(r"\s*</tool_call>"),
    "list": re.compile(r"\s*\}\s*(?:\]|(?=,))"),
    "args": re.compile(""),
    "id-args": re.compile(""),
}
_END_OF_VALUE = "\n</parameter>"


def openers(style: str) -> tuple[str, ...]:
    if style == "xml":  # Qwen3-Coder often leaves out the outer tag
        return "<tool_call>", "<function="
    return ("<tool_call>",) if style == "tagged" else ("[TOOL_CALLS]",)


def certain_part(text: str, *markers: str) -> int:
    """How much of the text cannot turn out to be the beginning of one of the markers."""
    near = range(max(0, len(text) - max(map(len, markers), default=0)), len(text))
    return next((i for i in near if any(m.startswith(text[i:]) for m in markers)), len(text))


def parameters_of(schema: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Each parameter's own schema. For one that may be a string or null, that of the string."""
    found = {}
    for name, value in (schema.get("properties") or {}).items():
        value = dict(followed(value, schema))
        choices = [dict(followed(choice, schema)) for choice in value.get("anyOf", ())]
        real = [choice for choice in choices if choice.get("type") != "null"]
        found[name] = real[0] if len(real) == 1 and is_text(real[0]) else value
    return found


def is_text(schema: Mapping[str, Any]) -> bool:
    listed = schema.get("enum", [schema["const"]] if "const" in schema else [])
    if listed:
        return all(isinstance(value, str) for value in listed)
    kinds = schema.get("type", "string" if "anyOf" not in schema else "")
    return kinds == "string" or (isinstance(kinds, list) and "string" in kinds)


class JsonArguments:
    """Passes on a JSON object, up to its closing brace."""

    def __init__(self) -> None:
        self.done = False
        self._depth, self._in_string, self._escaped = 0, False, False

    def read(self, text: str) -> tuple[str, str]:
        """More of the arguments, and the text that is left."""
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


class XmlArguments:
    """Turns `<parameter=name>` blocks into a JSON object, up to `</function>`."""

    def __init__(self, schema: Mapping[str, Any]) -> None:
        self.done = False
        self._parameters, self._count = parameters_of(schema), 0
        self._is_text: bool | None = None  # of the value that is open

    def read(self, text: str) -> tuple[str, str]:
        """More of the arguments, and the text that is left."""
        out = ""
        while not self.done:
            if self._is_text is not None:
                value, end, rest = text.partition(_END_OF_VALUE)
                if not end:
                    value, rest = text[: (n := certain_part(text, _END_OF_VALUE))], text[n:]
                out += _dump(value)[1:-1] + '"' * bool(end) if self._is_text else value
                text = rest
                if not end:
                    break
                self._is_text = None
            elif found := re.match(r"\s*<parameter=([^>\n]+)>\n", text):
                self._is_text, text = (
                    is_text(self._parameters.get(found[1], {})),
                    text[found.end() :],
                )
                out += (", " if self._count else "{") + _dump(found[1]) + ": " + '"' * self._is_text
                self._count += 1
            elif found := re.match(r"\s*</function>", text):
                out, text, self.done = (
                    out + ("}" if self._count else "{}"),
                    text[found.end() :],
                    True,
                )
            else:
                break
        return out, text


def _dump(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
