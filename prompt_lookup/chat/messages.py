"""Normalize a conversation, in any form that `encode_chat` takes, to one list of messages."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from prompt_lookup.core.errors import InputError, reading

Conversation = str | Sequence[str | Mapping[str, Any]]
_ROLES = ("system", "developer", "user", "assistant", "tool")


@dataclass
class Message:
    role: str
    parts: list[str | int]  # text, and in an assistant's message also the ids of control tokens
    extras: dict[str, Any] = field(default_factory=dict)  # such as tool_calls, in OpenAI's shape

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))

    @property
    def calls(self) -> list[dict[str, Any]]:
        return self.extras.get("tool_calls", [])


def read_messages(
    turns: Conversation, system: str | None, controls: Collection[int]
) -> list[Message]:
    """Return the normalized messages. Bare strings alternate between the user and the assistant."""
    messages = [Message("system", [system])] if system else []
    if isinstance(turns, Mapping) or not turns and not isinstance(turns, str):
        raise InputError("there is no list of messages; give a string, or a list with a turn in it")
    for i, turn in enumerate([turns] if isinstance(turns, str) else turns):
        if isinstance(turn, str):
            turn = {"role": "assistant" if i % 2 else "user", "content": turn}
        if not isinstance(turn, Mapping) or turn.get("role") not in _ROLES:
            raise InputError(f"message {i} needs a role, one of {', '.join(_ROLES)}, and a content")
        extras = {k: v for k, v in turn.items() if k not in ("role", "content") and v}
        if calls := extras.get("tool_calls"):
            with reading(f"the tool calls of message {i}", "give each a function with a name"):
                extras["tool_calls"] = [_read_call(call) for call in calls]
        content = "" if calls and turn.get("content") is None else turn.get("content")
        allowed = controls if turn["role"] == "assistant" else ()
        role = "system" if turn["role"] == "developer" else turn["role"]  # OpenAI's newer name
        messages.append(Message(role, _read_parts(content, allowed, i), extras))
    return messages


def _read_parts(content: Any, controls: Collection[int], i: int) -> list[str | int]:
    given = content if isinstance(content, list | tuple) else [content]
    if given and all(isinstance(x, Mapping) and isinstance(x.get("text"), str) for x in given):
        return ["\n\n".join(part["text"] for part in given)]  # OpenAI's text parts
    if not all(isinstance(x, str) or (isinstance(x, int) and x in controls) for x in given):
        raise InputError(f"the content of message {i} is not text; give a string")
    return with_texts_joined(given)


def with_texts_joined(given: Sequence[Any]) -> list[str | int]:
    parts: list[str | int] = []
    for is_text, run in groupby(given, lambda part: isinstance(part, str)):
        parts += ["".join(run)] if is_text else run
    return parts


def _read_call(call: Mapping[str, Any]) -> dict[str, Any]:
    """Parse a call's arguments.

    OpenAI's protocol sends them as text, and templates need an object.
    """
    arguments = call["function"].get("arguments") or {}
    function = {"name": call["function"]["name"], "arguments": parsed(arguments)}
    return {**call, "function": function}


def parsed(value: Any) -> Any:
    """Return the parsed value if this is a JSON string, and otherwise the value itself."""
    try:
        result = json.loads(value)
        as_json(result).encode()  # refuses an escaped lone surrogate
        return result
    except (TypeError, ValueError, RecursionError):
        return value


def as_json(value: object) -> str:
    """Return JSON as models write it, without escaping non-ASCII characters."""
    return json.dumps(value, ensure_ascii=False)
