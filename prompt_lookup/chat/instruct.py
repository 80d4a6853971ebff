"""Mistral's own chat templates, which give exactly the ids that mistral-common gives.

The templates in Mistral's MLX repos put spaces in the wrong places, so they are not used. Each
stretch of text is encoded separately, and the ids are joined.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from prompt_lookup.chat.codecs import SentencePiece, TokenizerJSON
from prompt_lookup.chat.formats import nearest_effort
from prompt_lookup.chat.messages import Message, as_json, parsed
from prompt_lookup.chat.order import with_late_system_as_user, with_neighbours_joined
from prompt_lookup.core.errors import InputError

KNOWN_VERSIONS = (1, 2, 3, 7, 11, 13, 15)
_ARGS_VERSION = 11  # from this version on, a call is a name and [ARGS] instead of a JSON list


class Instruct:
    def __init__(
        self, codec: SentencePiece | TokenizerJSON, version: int, settings: Mapping[str, Any]
    ) -> None:
        """`settings` is the `model_settings_builder` of tekken.json, introduced in v15."""
        self._codec = codec
        self._version = version
        self._settings = settings
        # Such a tokenizer adds a space before each text.
        self._spaced = "<0x0A>" in codec.vocabulary

    def encode(
        self,
        messages: list[Message],
        tools: Sequence[Mapping[str, Any]],
        prefix: str,
        options: Mapping[str, Any],
    ) -> list[int]:
        ids = []
        for part in self._lay_out(self._merged(messages), tools, self._settings_block(options)):
            ids += self._codec.encode(part) if isinstance(part, str) else [part]
        return ids + self._codec.encode(prefix)

    def _control(self, name: str) -> int:
        if name not in self._codec.vocabulary:
            raise InputError(f"the tokenizer lacks {name}; use the model's own tokenizer files")
        return self._codec.vocabulary[name]

    def _settings_block(self, options: Mapping[str, Any]) -> list[str | int]:
        """Return the block of model settings, each with its requested value or its default."""
        asked = {"reasoning_effort": "none"} if options.get("enable_thinking") is False else {}
        chosen = {}
        for name, rule in sorted(self._settings.items()):
            value = (asked | dict(options)).get(name)
            if rule and name == "reasoning_effort":
                value = nearest_effort(value, rule.get("values", ()))
            if rule and (value is None or value not in rule.get("values", [value])):
                value = rule.get("default")
            if rule and value is not None:
                chosen[name] = value
        if not chosen:
            return []
        return [
            self._control("[MODEL_SETTINGS]"),
            as_json(chosen),
            self._control("[/MODEL_SETTINGS]"),
        ]

    def _merged(self, messages: list[Message]) -> list[Message]:
        """Merge adjacent messages of one role.

        Before v7, the system prompt is merged into a turn.
        """
        merged: list[Message] = []
        if self._version < 7:
            messages = with_late_system_as_user(messages)
        messages = with_neighbours_joined(messages, "user", "assistant")
        for role, group in groupby(messages, lambda message: message.role):
            run = list(group)
            # Sort results in the order of the calls.
            if role == "tool" and self._version >= 13 and merged:
                order = {call.get("id"): i for i, call in enumerate(merged[-1].calls)}
                run.sort(key=lambda m: order.get(m.extras.get("tool_call_id"), len(order)))
            merged += run
        if self._version >= 7:
            return merged
        system = "\n\n".join(m.text for m in merged if m.role == "system" and m.text)
        merged = [message for message in merged if message.role != "system"]
        if not merged or merged[0].role != "user":  # as mistral-common does
            merged.insert(0, Message("user", [""]))
        users = [i for i, message in enumerate(merged) if message.role == "user"]
        if system:
            host = users[0 if self._version == 1 else -1]
            merged[host] = replace(merged[host], parts=[f"{system}\n\n{merged[host].text}"])
        return merged

    def _lay_out(
        self, messages: list[Message], tools: Sequence[Mapping[str, Any]], settings: list[str | int]
    ) -> Iterator[str | int]:
        control = self._control
        version = self._version
        users = [i for i, message in enumerate(messages) if message.role == "user"] or [0]
        yield control("<s>")
        for i, message in enumerate(messages):
            if tools and i == users[0 if version >= 13 else -1]:
                listed = as_json([_described(tool["function"]) for tool in tools])
                yield from (control("[AVAILABLE_TOOLS]"), listed, control("[/AVAILABLE_TOOLS]"))
            if i == users[0]:
                yield from settings
            if version == 2 and i < users[-1] and (message.calls or message.role == "tool"):
                continue  # v2 omits the calls of earlier turns
            if message.role == "system":
                yield from (control("[SYSTEM_PROMPT]"), message.text, control("[/SYSTEM_PROMPT]"))
            elif message.role == "user" and version == 1:  # in v1, the markers are plain text
                yield f"[INST] {message.text} [/INST]"
            elif message.role == "user":
                yield from (control("[INST]"), message.text, control("[/INST]"))
            elif message.role == "tool":
                yield control("[TOOL_RESULTS]")
                yield from self._result(message)
                yield control("[/TOOL_RESULTS]")
            else:
                yield from self._said(message)
                yield from self._calls(message.calls)
                yield control("</s>")

    def _said(self, message: Message) -> list[str | int]:
        parts = list(message.parts)
        if parts and isinstance(parts[-1], str) and self._version > 1:
            parts[-1] = parts[-1].rstrip(" ")
        # Later pieces were decoded with their leading space, which encoding adds again.
        if self._spaced:
            parts[2:] = [x.removeprefix(" ") if isinstance(x, str) else x for x in parts[2:]]
        thought = message.extras.get("reasoning_content")
        if thought and "[THINK]" in self._codec.vocabulary:
            parts[:0] = [self._control("[THINK]"), thought, self._control("[/THINK]")]
        return parts

    def _calls(self, calls: list[dict[str, Any]]) -> Iterator[str | int]:
        control = self._control
        version = self._version
        if calls and version < _ARGS_VERSION:
            ids = [{"id": call["id"]} if version > 2 and call.get("id") else {} for call in calls]
            yield control("[TOOL_CALLS]")
            yield as_json([call["function"] | i for call, i in zip(calls, ids, strict=True)])
            return
        for call in calls:
            yield from (control("[TOOL_CALLS]"), call["function"]["name"])
            if version < 13 and call.get("id"):
                yield from (control("[CALL_ID]"), call["id"])
            yield from (control("[ARGS]"), as_json(call["function"]["arguments"]))

    def _result(self, message: Message) -> list[str | int]:
        call_id = message.extras.get("tool_call_id", "")
        content = parsed(message.text or "{}")
        if self._version == 2:
            return [as_json([{"name": message.extras.get("name"), "content": content}])]
        if self._version < 7:
            return [as_json({"content": content, "call_id": call_id})]
        if self._version < 13:
            return [call_id, self._control("[TOOL_CONTENT]"), message.text]
        return [message.text]


def _described(function: Mapping[str, Any]) -> dict[str, Any]:
    described = {
        "name": function["name"],
        "description": function.get("description") or "",
        "parameters": function.get("parameters") or {},
    }
    return {"type": "function", "function": described}
