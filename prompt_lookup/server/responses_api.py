"""OpenAI's /v1/responses: convert its request to a chat request, and our events to its format."""

import json
import time
from collections.abc import AsyncIterator, Iterator
from itertools import count
from typing import Any
from uuid import uuid4

from prompt_lookup.chat.messages import as_json
from prompt_lookup.chat.replies.events import Arguments, Call, End, Text, Thought
from prompt_lookup.server.answer import Answer, Block, Choice, server_sent, whole_choices
from prompt_lookup.server.bodies import Json, Refusal, shared_fields, translated
from prompt_lookup.server.exchange import Exchange

_STATEFUL = ("previous_response_id", "conversation", "background", "prompt")
_ONE_TEXT = {  # a custom tool takes raw text, which the model writes as this one argument
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
    "additionalProperties": False,
}


def _flat_name(item: Json) -> str:
    """Return a tool's name with its namespace as a prefix, since models have no namespaces."""
    return f"{item['namespace']}__{item['name']}" if item.get("namespace") else item["name"]


def _tools(listed: list[Json], namespace: str | None = None) -> Iterator[Json]:
    """Yield the tools that the client runs. Hosted tools, such as a web search, are left out."""
    for tool in listed:
        if tool["type"] == "namespace":
            yield from _tools(tool["tools"], tool["name"])
        elif tool["type"] in ("function", "custom"):
            yield tool | {"namespace": namespace}


def _described(tool: Json) -> Json:
    function = {"name": _flat_name(tool), "description": tool.get("description")}
    if grammar := (tool.get("format") or {}).get("definition"):
        function["description"] = f"{function['description'] or ''}\nThe input's form:\n{grammar}"
    schema = _ONE_TEXT if tool["type"] == "custom" else tool.get("parameters")
    return {"type": "function", "function": function | {"parameters": schema}}


def _content(parts: Any) -> Any:
    if isinstance(parts, dict):  # a result that is itself JSON
        return as_json(parts)
    return [{"type": "text"} | part for part in parts] if isinstance(parts, list) else parts or ""


def _turn(item: Json) -> Json | None:
    kind = item.get("type") or ("message" if "role" in item else "item_reference")
    if kind == "message":
        return {"role": item["role"], "content": _content(item["content"])}
    if kind in ("function_call", "custom_tool_call"):
        arguments = item.get("arguments") if kind == "function_call" else {"input": item["input"]}
        call = {
            "id": item.get("call_id"),
            "function": {"name": _flat_name(item), "arguments": arguments},
        }
        return {"role": "assistant", "tool_calls": [call]}
    if kind in ("function_call_output", "custom_tool_call_output"):
        return {
            "role": "tool",
            "tool_call_id": item.get("call_id"),
            "content": _content(item.get("output")),
        }
    if kind == "reasoning":
        thought = "".join(
            x.get("text", "") for x in item.get("content") or item.get("summary") or ()
        )
        return {"role": "assistant", "reasoning_content": thought} if thought else None
    if kind == "item_reference":
        raise Refusal("input: an item_reference needs a stored item; send the item itself", "input")
    return None  # the item records a hosted tool's work


class Responses(Exchange):
    def __init__(self, body: bytes, model: str) -> None:
        self._head: Json = {"id": f"resp_{uuid4().hex}", "object": "response", "model": model}
        self._head |= {"created_at": int(time.time()), "error": None, "incomplete_details": None}
        self._tools: dict[str, Json] = {}
        self._numbers = count()
        self.request = translated(body, self._as_chat)

    def _as_chat(self, body: Json) -> Json:
        for key in filter(body.get, _STATEFUL):
            message = f"{key} is not supported, since nothing is stored; send the whole input"
            raise Refusal(message, key, "unsupported_parameter")
        chat = shared_fields(body)
        said = body["input"]
        items = [{"role": "user", "content": said}] if isinstance(said, str) else said
        chat["messages"] = [turn for item in items if (turn := _turn(item))]
        if instructions := body.get("instructions"):
            chat["messages"].insert(0, {"role": "system", "content": instructions})
        chat["max_tokens"] = body.get("max_output_tokens") or chat.get("max_tokens")
        chat["logprobs"] = "message.output_text.logprobs" in (body.get("include") or ())
        chat["logprobs"] |= bool(body.get("top_logprobs") or body.get("logprobs"))
        listed = list(body.get("tools") or ())
        for item in items:  # Codex may send all its tools as items, and a tool search adds more
            if item.get("type") in ("additional_tools", "tool_search_output"):
                listed += item.get("tools") or ()
        self._tools = {_flat_name(tool): tool for tool in _tools(listed)}
        offered = list(self._tools)
        choice = body.get("tool_choice") or "auto"
        self._head |= {"tools": body.get("tools") or [], "tool_choice": choice}
        self._head["parallel_tool_calls"] = body.get("parallel_tool_calls") is not False
        if isinstance(choice, dict) and choice["type"] == "allowed_tools":
            offered = [name for name in offered if name in map(_flat_name, _tools(choice["tools"]))]
            choice = choice["mode"]
        elif isinstance(choice, dict):
            choice = {"type": "function", "function": {"name": _flat_name(choice)}}
        chat |= {
            "tools": [_described(self._tools[name]) for name in offered],
            "tool_choice": choice,
        }
        if form := (body.get("text") or {}).get("format"):
            chat["response_format"] = form
        return chat

    def beat(self) -> str:
        """Return an event as the keep-alive, because Codex ignores comments when it times out."""
        return self._event("in_progress", response=self._begun())

    async def whole(self, answer: Answer) -> Json:
        (message,) = await whole_choices(answer)
        return self._ended(message, answer)

    async def failing(self, refusal: Refusal) -> AsyncIterator[str]:
        """Report an error as events, because streaming clients expect a full context to be reported
        that way.
        """
        yield self._event("created", response=self._begun())
        yield self._failure(refusal)

    async def stream(self, answer: Answer) -> AsyncIterator[str]:
        yield self._event("created", response=self._begun())
        yield self.beat()
        message = Choice()
        try:
            async for _, event in answer.events():
                opens = message.opens_block(event)
                if isinstance(event, End):
                    message.add(event)
                if message.blocks and (opens or isinstance(event, End)):
                    for line in self._closing(message):
                        yield line
                message.add(event)
                for line in self._opening(message) if opens else ():
                    yield line
                if isinstance(event, Thought | Text | Arguments):
                    name, place = self._place(message)
                    # a custom tool's input is known only when it is complete
                    if name != "custom_tool_call_input":
                        yield self._event(f"{name}.delta", **place, delta=event.text)
            response = self._ended(message, answer)
            yield self._event(response["status"], response=response)
        except Refusal as refusal:
            yield self._failure(refusal)

    def _event(self, kind: str, **fields: object) -> str:
        data = {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}
        return server_sent(data, named=True)

    def _begun(self) -> Json:
        return self._head | {"status": "in_progress", "output": []}

    def _failure(self, refusal: Refusal) -> str:
        error = {"code": refusal.code or "server_error", "message": refusal.message}
        return self._event("failed", response=self._begun() | {"status": "failed", "error": error})

    def _ended(self, message: Choice, answer: Answer) -> Json:
        usage = {
            "input_tokens": answer.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": answer.cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": answer.written_tokens,
            "output_tokens_details": {"reasoning_tokens": answer.thought_tokens},
            "total_tokens": answer.prompt_tokens + answer.written_tokens,
        }
        output = [self._item(message, i) for i in range(len(message.blocks))]
        response = self._head | {"status": "completed", "output": output, "usage": usage}
        if message.end.reason == "length":
            response |= {
                "status": "incomplete",
                "incomplete_details": {"reason": "max_output_tokens"},
            }
        return response

    def _item(self, message: Choice, i: int) -> Json:
        block = message.blocks[i]
        is_cut = message.end.reason == "length" and i == len(message.blocks) - 1
        item = {
            "id": f"item_{self._head['id'][5:]}_{i}",
            "status": "incomplete" if is_cut else "completed",
        }
        if isinstance(block.start, Call):
            return item | self._call(block.start, block, bool(is_cut and message.end.unfinished))
        if isinstance(block.start, Thought):
            content = [{"type": "reasoning_text", "text": block.text}]
            return item | {"type": "reasoning", "summary": [], "content": content}
        part: Json = {"type": "output_text", "text": block.text, "annotations": []}
        part["logprobs"] = [token.record() for token in message.logprobs]
        return item | {"type": "message", "role": "assistant", "content": [part]}

    def _call(self, call: Call, block: Block, is_cut: bool) -> Json:
        tool = self._tools.get(call.name, {"type": "function", "name": call.name})
        item = {"call_id": call.id, "name": tool["name"]}
        item |= {"namespace": tool["namespace"]} if tool.get("namespace") else {}
        if tool["type"] == "function":
            return item | {"type": "function_call", "arguments": block.text}
        text = json.loads(block.text).get("input", "") if block.text and not is_cut else ""
        return item | {"type": "custom_tool_call", "input": text}

    def _place(self, message: Choice) -> tuple[str, Json]:
        """Return the event name for the last block's text, and the fields that locate it."""
        i = len(message.blocks) - 1
        start = message.blocks[-1].start
        place: Json = {"item_id": f"item_{self._head['id'][5:]}_{i}", "output_index": i}
        if isinstance(start, Call):
            is_custom = self._tools.get(start.name, {}).get("type") == "custom"
            return "custom_tool_call_input" if is_custom else "function_call_arguments", place
        if isinstance(start, Thought):
            return "reasoning_text", place | {"content_index": 0}
        return "output_text", place | {"content_index": 0, "logprobs": []}

    def _opening(self, message: Choice) -> Iterator[str]:
        _, place = self._place(message)
        empty = Choice([*message.blocks[:-1], Block(message.blocks[-1].start)])
        item = self._item(empty, place["output_index"]) | {"status": "in_progress"}
        parts = item.get("content", [])
        item |= {"content": []} if parts else {}
        yield self._event("output_item.added", output_index=place["output_index"], item=item)
        for part in parts:
            yield self._event("content_part.added", **place, part=part)

    def _closing(self, message: Choice) -> Iterator[str]:
        name, place = self._place(message)
        item = self._item(message, place["output_index"])
        text = message.blocks[-1].text
        if item["type"] == "custom_tool_call":
            yield self._event(f"{name}.delta", **place, delta=item["input"])
            yield self._event(f"{name}.done", **place, input=item["input"])
        elif item["type"] == "function_call":
            yield self._event(f"{name}.done", **place, name=item["name"], arguments=text)
        else:
            yield self._event(f"{name}.done", **place, text=text)
            yield self._event("content_part.done", **place, part=item["content"][0])
        if not message.end.unfinished:  # clients run a call as soon as they see it done
            yield self._event("output_item.done", output_index=place["output_index"], item=item)
