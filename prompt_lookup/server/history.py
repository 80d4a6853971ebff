"""A chat request's messages and tools, as `Tokenizer.encode_chat` takes them."""

from typing import Any

from prompt_lookup import InputError
from prompt_lookup.server.bodies import ChatBody

Json = dict[str, Any]
_KEPT = {"name", "reasoning_content", "tool_call_id"}


def tools_of(request: ChatBody) -> list[Json]:
    """With only the fields that all three protocols have, so that they give the same prompt."""
    tools = [] if request.tool_choice == "none" else request.tools or []
    fields = {"name", "description", "parameters"}
    functions = [tool.function.model_dump(include=fields, exclude_none=True) for tool in tools]
    return [{"type": "function", "function": function} for function in functions]


def messages_of(request: ChatBody) -> tuple[list[Json], str]:
    """The history, and the beginning of the reply if the last message is one to go on from."""
    messages: list[Json] = []
    called: dict[str | None, str] = {}
    for message in request.messages:
        plain = message.model_dump(include=_KEPT, exclude_none=True)
        plain["role"] = "system" if message.role == "developer" else message.role
        plain["content"] = _text_of(message.content, message.role)
        plain["tool_calls"] = []
        for call in message.tool_calls or ():
            function = call.function.model_dump(include={"name", "arguments"})
            plain["tool_calls"].append({"id": call.id, "type": "function", "function": function})
            called[call.id] = call.function.name
        if message.role == "tool" and message.tool_call_id in called:  # some templates repeat it
            plain.setdefault("name", called[message.tool_call_id])
        # A thought, a text and calls are one turn. Apart, they teach a model to stop too early.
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


def _text_of(content: Any, role: str) -> str:
    """Parts are joined by a blank line, as Mistral's own library joins them."""
    if not isinstance(content, list):
        return content or ""
    texts = []
    for part in content:
        if (text := part.refusal if part.type == "refusal" else part.text) is not None:
            texts.append(text)
        elif role == "tool":  # the client cannot take a tool's result back, so we must not refuse
            texts.append(f"[A part of type {part.type} was left out.]")
        else:
            raise InputError(f"a part of type {part.type[:40]} is not text; send only text")
    return "\n\n".join(filter(None, texts))
