"""Rearrange messages, which clients send in any order, for templates that accept only one order.

Each function here keeps every word, and treats a message the same whatever comes after it. So the
prompt for a longer conversation begins with that of the shorter one, and its cache can be used
again.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from prompt_lookup.chat.formats import TAGGED, ChatFormat, render_calls
from prompt_lookup.chat.messages import Message, as_json, with_texts_joined

# Placeholders for a turn that a strict template requires and the client did not send.
_FILLERS = {"user": "Go on.", "assistant": "Understood."}
_TOOLS = """You can call these functions:
{}

To call one, reply in this form, and then stop:
<tool_call>
{{"name": "the function's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>
The result comes back between <tool_response> and </tool_response>."""


def joined(first: Message, second: Message) -> Message:
    """Join two messages into one, with a blank line between them."""
    gap = ["\n\n"] if first.text and second.text else []
    parts = with_texts_joined([*first.parts, *gap, *second.parts])
    thoughts = (m.extras.get("reasoning_content") for m in (first, second))
    both = {"tool_calls": first.calls + second.calls}
    extras = first.extras | both | {"reasoning_content": "\n\n".join(filter(None, thoughts))}
    return Message(first.role, parts, {key: value for key, value in extras.items() if value})


def with_neighbours_joined(messages: list[Message], *roles: str) -> list[Message]:
    result: list[Message] = []
    for message in messages:
        if result and result[-1].role == message.role and message.role in roles:
            result[-1] = joined(result[-1], message)
        else:
            result.append(message)
    return result


def with_late_system_as_user(messages: list[Message], even_first: bool = False) -> list[Message]:
    """Turn each system message in the middle of a conversation into a user message."""
    start = next((i for i, m in enumerate(messages) if m.role != "system"), 0)
    return [
        Message("user", m.parts) if m.role == "system" and (even_first or i >= start) else m
        for i, m in enumerate(messages)
    ]


def with_stray_results_as_text(messages: list[Message]) -> list[Message]:
    """Turn each tool result that answers no call into text, because templates refuse or drop it."""
    said: list[Message] = []
    for message in messages:
        follows_a_call = said and (said[-1].calls or said[-1].role == "tool")
        is_stray = message.role == "tool" and not follows_a_call
        said.append(_result_as_text(message) if is_stray else message)
    return said


def with_calls_taken_apart(messages: list[Message], format: ChatFormat) -> list[Message]:
    """Split turns that have calls into a shape that the format's template renders completely."""
    result: list[Message] = []
    waiting: list[dict[str, Any]] = []  # calls that get their own turn, before their result
    last_user = max((i for i, m in enumerate(messages) if m.role == "user"), default=0)
    for i, message in enumerate(messages):
        if message.role == "tool" and waiting and result[-1].role == "tool":
            result.append(Message("assistant", [""], {"tool_calls": [waiting.pop(0)]}))
        if not message.calls:
            result.append(message)
            continue
        calls = list(map(_with_an_object, message.calls))
        if format.one_call_a_turn:
            waiting = calls[1:]
            calls = calls[:1]
        turn = Message(message.role, message.parts, message.extras | {"tool_calls": calls})
        # In these formats, text beside a call ends the turn. Only Gemma's template accepts that,
        # and only for a finished turn.
        if format.has_channels and message.text and (format.one_call_a_turn or i > last_user):
            thoughts = filter(None, (turn.extras.get("reasoning_content"), message.text))
            turn.parts = [""]
            turn.extras["reasoning_content"] = "\n\n".join(thoughts)
        result.append(turn)
    return result


def _with_an_object(call: dict[str, Any]) -> dict[str, Any]:
    """Wrap the arguments of a truncated call, which are not JSON, in the object that templates
    need.
    """
    function = call["function"]
    if isinstance(function["arguments"], Mapping):
        return call
    return call | {"function": function | {"arguments": {"unfinished": function["arguments"]}}}


def in_strict_turns(messages: list[Message]) -> list[Message]:
    """Return one system message, then alternating user and assistant turns with their calls."""
    said = with_stray_results_as_text(with_late_system_as_user(messages))
    said = [m for m in said if any(m.parts) or m.calls or m.role == "tool"]
    result = []
    due = "user"
    for message in with_neighbours_joined(said, "system", "user", "assistant"):
        if message.role in _FILLERS and message.role != due:
            result.append(Message(due, [_FILLERS[due]]))
            due = message.role
        if message.role in _FILLERS and not message.calls:
            due = "assistant" if due == "user" else "user"
        result.append(message)
    return result + [Message("user", [_FILLERS["user"]])] * (due == "user")


def with_tools_as_text(
    messages: list[Message], tools: Sequence[Mapping[str, Any]]
) -> list[Message]:
    """Write the tools, calls and results as text, for a template that does not support tools."""
    result: list[Message] = []
    for i, message in enumerate(messages):
        if message.role == "tool" and i and messages[i - 1].role == "tool":
            result[-1] = joined(result[-1], _result_as_text(message))
        elif message.role == "tool":
            result.append(_result_as_text(message))
        else:
            calls = render_calls(TAGGED, [call["function"] for call in message.calls])
            rest = {key: value for key, value in message.extras.items() if key != "tool_calls"}
            as_text = Message(message.role, [calls])
            result.append(joined(Message(message.role, message.parts, rest), as_text))
    if tools:
        listed = "\n".join(as_json(tool["function"]) for tool in tools)
        described = Message("system", [_TOOLS.format(listed)])
        has_system = result[0].role == "system"
        result[:has_system] = [joined(result[0], described) if has_system else described]
    return result


def _result_as_text(message: Message) -> Message:
    return Message("user", [f"<tool_response>\n{message.text}\n</tool_response>"])
