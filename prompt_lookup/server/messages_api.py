"""Anthropic's /v1/messages: convert its request to a chat request, and our events to its format."""

import hashlib
import json
from collections.abc import AsyncIterator, Iterator
from typing import Any
from uuid import uuid4

from prompt_lookup.chat.replies.events import Arguments, Call, End, Text, Thought
from prompt_lookup.server.answer import Answer, Block, Choice, server_sent, whole_choices
from prompt_lookup.server.bodies import ChatBody, Json, Refusal, shared_fields, translated
from prompt_lookup.server.exchange import Exchange

_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def _as_chat(body: Json) -> Json:
    chat = shared_fields(body)
    if chat.get("logprobs") or chat.get("top_logprobs"):
        message = "logprobs: a message has no place for them; use /v1/chat/completions"
        raise Refusal(message, "logprobs", "unsupported_parameter")
    if chat.get("max_tokens") == 0:  # this asks only that the prompt be cached
        chat |= {"max_tokens": 1, "only_reads": True}
    if effort := (body.get("output_config") or {}).get("effort"):
        chat["reasoning_effort"] = effort
    chat["system"] = _blocks(body.get("system"))
    chat["messages"] = []
    for message in body["messages"]:
        chat["messages"] += _turns(message["role"], _blocks(message["content"]))
    chat["tools"] = [  # a tool with no schema is one that Anthropic's servers would run
        {"type": "function", "function": {**tool, "parameters": tool["input_schema"]}}
        for tool in body.get("tools") or ()
        if "input_schema" in tool
    ]
    if choice := body.get("tool_choice"):
        named = {"type": "function", "function": {"name": choice.get("name")}}
        chat["tool_choice"] = named if choice["type"] == "tool" else _CHOICES[choice["type"]]
        chat["parallel_tool_calls"] = not choice.get("disable_parallel_tool_use")
    if form := (body.get("output_config") or {}).get("format") or body.get("output_format"):
        chat["response_format"] = form
    return chat


def _blocks(content: Any) -> list[Json]:
    if content and isinstance(content, str):
        return [{"type": "text", "text": content}]
    return [content] if isinstance(content, dict) else content or []


def _turns(role: str, blocks: list[Json]) -> Iterator[Json]:
    """Yield the chat messages for one Anthropic message.

    Each tool result becomes its own message.
    """
    turn: Json = {"role": role, "content": [], "tool_calls": []}
    has_results = False
    for block in blocks:
        if block["type"] == "tool_result":
            has_results = True
            content = _blocks(block.get("content"))
            content = _blocks("The tool failed.") * bool(block.get("is_error")) + content
            yield {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": content}
        elif block["type"] == "tool_use":
            function = {"name": block["name"], "arguments": block.get("input")}
            turn["tool_calls"].append({"id": block.get("id"), "function": function})
        elif block["type"] == "thinking":
            earlier = turn.get("reasoning_content", "")
            turn["reasoning_content"] = earlier + (block.get("thinking") or "")
        # otherwise the block comes from a hosted tool
        elif block["type"] == "text" or role != "assistant":
            turn["content"].append(block)
    if turn["content"] or not has_results:
        yield turn


class Messages(Exchange):
    request: ChatBody

    def __init__(self, body: bytes, model: str) -> None:
        self.request = translated(body, _as_chat)
        self._head = {"id": f"msg_{uuid4().hex}", "type": "message", "role": "assistant"}
        self._head["model"] = model

    @staticmethod
    def error(refusal: Refusal) -> Json:
        message = refusal.message
        if refusal.overflow:  # clients shorten their history when they see exactly these words
            message = "prompt is too long: {} tokens > {} maximum".format(*refusal.overflow)
        kind = _ERRORS.get(refusal.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}

    def beat(self) -> str:
        return _event("ping")

    async def whole(self, answer: Answer) -> Json:
        (message,) = await whole_choices(answer)
        content = [_content(block) for block in message.blocks]
        return (
            self._head | {"content": content, "usage": _usage(answer)} | _why(message.end, answer)
        )

    async def stream(self, answer: Answer) -> AsyncIterator[str]:
        empty: Json = {
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(answer),
        }
        yield _event("message_start", message=self._head | empty)
        message = Choice()
        try:
            async for _, event in answer.events():
                opens = message.opens_block(event)
                last = len(message.blocks) - 1
                if message.blocks and (opens or isinstance(event, End)):
                    if isinstance(message.blocks[last].start, Thought):
                        signature = _content(message.blocks[last])["signature"]
                        yield _delta(last, "signature_delta", signature=signature)
                    yield _event("content_block_stop", index=last)
                message.add(event)
                index = len(message.blocks) - 1
                if opens:
                    block = _content(Block(message.blocks[index].start))
                    yield _event("content_block_start", index=index, content_block=block)
                if isinstance(event, Thought):
                    yield _delta(index, "thinking_delta", thinking=event.text)
                elif isinstance(event, Text):
                    yield _delta(index, "text_delta", text=event.text)
                elif isinstance(event, Arguments):
                    yield _delta(index, "input_json_delta", partial_json=event.text)
            yield _event("message_delta", delta=_why(message.end, answer), usage=_usage(answer))
            yield _event("message_stop")
        except Refusal as refusal:
            yield server_sent(self.error(refusal), named=True)


def _event(kind: str, **fields: object) -> str:
    return server_sent({"type": kind, **fields}, named=True)


def _delta(index: int, kind: str, **fields: object) -> str:
    return _event("content_block_delta", index=index, delta={"type": kind, **fields})


def _content(block: Block) -> Json:
    if isinstance(call := block.start, Call):
        arguments = json.loads(block.text or "{}")
        return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}
    if isinstance(block.start, Text):
        return {"type": "text", "text": block.text}
    # Clients send a thought back only if it is signed. We never check the signature.
    signature = block.text and hashlib.sha256(block.text.encode()).hexdigest()
    return {"type": "thinking", "thinking": block.text, "signature": signature}


def _why(end: End, answer: Answer) -> Json:
    reason = "stop_sequence" if end.stop_string else "end_turn"
    if end.reason == "tool_calls":
        reason = "tool_use"
    elif end.reason == "length":
        is_full = answer.prompt_tokens + answer.written_tokens >= answer.plan.context
        reason = "model_context_window_exceeded" if is_full else "max_tokens"
    found = end.stop_string if reason == "stop_sequence" else None
    return {"stop_reason": reason, "stop_sequence": found}


def _usage(answer: Answer) -> Json:
    return {
        "input_tokens": answer.prompt_tokens - answer.cached_tokens,
        "cache_read_input_tokens": answer.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": answer.written_tokens,
    }
