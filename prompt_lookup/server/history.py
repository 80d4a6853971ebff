"""Convert a chat request's messages and tools to the form that `Tokenizer.encode_chat` takes."""

import re
from collections.abc import Iterator
from typing import Any

from prompt_lookup import InputError
from prompt_lookup.chat.messages import as_json
from prompt_lookup.server.bodies import ChatBody, Json, Turn

_KEPT = {"role", "name", "reasoning_content", "tool_call_id"}
_TEXT_KEYS = {
    "text",
    "refusal",
    "content",
    "title",
    "source",
    "context",
    "tool_name",
    "name",
    "uri",
}
_TEXT_KEYS |= {"stdout", "stderr", "output"}
_MEDIA = re.compile("image|audio|video|file|document")
# Claude Code's first line differs in each request, which would defeat the prompt cache.
_BILLING = re.compile(r"^x-anthropic-billing-header:.*(?:\r?\n)*", re.MULTILINE)


def tools_of(request: ChatBody) -> list[Json]:
    """Return the tools with only the fields that all three protocols share, so that the prompt is
    the same.
    """
    tools = [] if request.tool_choice == "none" else request.tools or []
    fields = {"name", "description", "parameters"}
    functions = [tool.function.model_dump(include=fields, exclude_none=True) for tool in tools]
    return [{"type": "function", "function": function} for function in functions]


def messages_of(request: ChatBody) -> tuple[list[Json], str]:
    """Return the history, and the start of the reply if the last message is to be continued."""
    _refuse_a_lone_picture(request)
    messages: list[Json] = []
    called: dict[str, str] = {}
    unanswered: list[str] = []
    system = [Turn(role="system", content=request.system)] if request.system else []
    turns = [*system, *request.messages]
    for message in turns:
        plain = message.model_dump(include=_KEPT, exclude_none=True)
        plain["content"] = _text_of(message.content)
        if message.role in ("system", "developer"):
            plain["content"] = _BILLING.sub("", plain["content"])
            if message.content and not plain["content"] and len(turns) > 1:
                continue
        if isinstance(message.reasoning, str):
            plain.setdefault("reasoning_content", message.reasoning)
        plain["tool_calls"] = []
        if message.role != "tool" and not (messages and messages[-1]["role"] == message.role):
            unanswered = []
        for call in message.tool_calls or ():
            function = call.function.model_dump(include={"name", "arguments"})
            call_id = call.id or f"call{len(called):05}"
            plain["tool_calls"].append({"id": call_id, "type": "function", "function": function})
            called[call_id] = call.function.name
            unanswered.append(call_id)
        if message.role == "tool":  # a result with no id answers the first unanswered call
            call_id = plain["tool_call_id"] = message.tool_call_id or next(iter(unanswered), "")
            unanswered = [other for other in unanswered if other != call_id]
            if call_id in called:  # some templates repeat the tool's name
                plain.setdefault("name", called[call_id])
        # Merge a thought, a text and calls into one turn. As separate turns, they teach a model to
        # stop too early.
        if messages and messages[-1]["role"] == message.role == "assistant":
            for key in ("content", "reasoning_content"):
                plain[key] = "\n\n".join(filter(None, (messages[-1].get(key), plain.get(key))))
            plain["tool_calls"] = messages.pop()["tool_calls"] + plain["tool_calls"]
        messages.append(plain)

    last = messages[-1]
    goes_on = last["role"] == "assistant" and not last["tool_calls"]
    if not goes_on or request.continue_final_message is False:
        return messages, ""
    return messages[:-1] or [{"role": "user", "content": ""}], last["content"]


def _refuse_a_lone_picture(request: ChatBody) -> None:
    """Refuse a single question about a picture. In a longer conversation, an error would end it."""
    if request.tools or any(message.role in ("assistant", "tool") for message in request.messages):
        return
    for message in request.messages:
        for part in message.content if isinstance(message.content, list) else ():
            if _MEDIA.search(part.type) and not list(_texts(part.model_dump())):
                raise InputError(f"a part of type {part.type[:40]} is not text; send only text")


def n_left_out(request: ChatBody) -> int:
    contents = (message.content for message in request.messages)
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return sum(not list(_texts(part.model_dump())) for part in parts)


def _text_of(content: Any) -> str:
    """Return a message's text. Parts are joined by a blank line, as in Mistral's own library."""
    if not isinstance(content, list):
        return content or ""
    texts = []
    for part in content:
        left_out = f"[A part of type {part.type[:40]} was left out.]"
        texts += list(_texts(part.model_dump())) or [left_out]
    return "\n\n".join(filter(None, texts))


def _texts(block: Any) -> Iterator[str]:
    """Yield the texts in a block of any kind, such as a search result, a document or a resource."""
    if isinstance(block, str):
        yield block
    elif isinstance(block, list):
        for inner in block:
            yield from _texts(inner)
    elif isinstance(block, dict):
        for key, value in block.items():
            is_plain_data = key == "data" and block.get("type") == "text"
            if key in _TEXT_KEYS or is_plain_data:
                yield from _texts(value)
            elif key in ("json", "structuredContent"):
                yield as_json(value)
            elif isinstance(value, dict | list) and key not in ("citations", "annotations"):
                inner = value if isinstance(value, list) else [value]
                yield from _texts([each for each in inner if isinstance(each, dict)])
