"""A model's chat template. It is code from the model's author, so it runs in a sandbox."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from prompt_lookup.chat import order
from prompt_lookup.chat.codecs import TokenizerJSON
from prompt_lookup.chat.formats import EFFORTS, TAGGED, ChatFormat, nearest_effort, render_calls
from prompt_lookup.chat.messages import Message
from prompt_lookup.core.errors import InputError, reading
from prompt_lookup.system.files import read_json

_QUESTION = {"role": "user", "content": "question"}


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)


def _tojson(
    x: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        x, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


@cache
def _compiled(source: str) -> jinja2.Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = _tojson
    sandbox.globals["raise_exception"] = _raise_exception
    sandbox.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
    # The generation tag only labels the assistant's text for training.
    labels = r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})"
    return sandbox.from_string(re.sub(labels, r"\1with\2", source))


def read_templates(folder: Path, settings: Mapping[str, Any]) -> dict[str, str]:
    """Return the folder's chat templates by name: "default", and possibly "tool_use"."""
    if (path := folder / "chat_template.jinja").exists():
        return {"default": path.read_text("utf-8")}
    found = settings.get("chat_template") or read_json(folder / "chat_template.json").get(
        "chat_template"
    )
    if isinstance(found, list):
        return {entry["name"]: entry["template"] for entry in found}
    return found if isinstance(found, dict) else {"default": found} if found else {}


class Template:
    def __init__(self, sources: dict[str, str], named_tokens: dict[str, str]) -> None:
        self.source = sources["default"]
        self.tool_source = sources.get("tool_use", self.source)
        self._named = named_tokens
        self._taken: dict[tuple[str, ...], bool] = {}

    def _render(self, messages: list[dict[str, Any]], tools: Any = None, options: Any = ()) -> str:
        with reading("the chat template", "change the messages or use --raw"):
            return _compiled(self.tool_source if tools else self.source).render(
                dict(options) | self._named,
                messages=messages,
                tools=tools or None,
                documents=None,
                add_generation_prompt=True,
            )

    def encode(
        self,
        codec: TokenizerJSON,
        format: ChatFormat,
        messages: list[Message],
        tools: Sequence[Mapping[str, Any]],
        prefix: str,
        options: Mapping[str, Any],
    ) -> list[int]:
        def protect(value: Any) -> Any:
            if isinstance(value, Mapping):
                return {protect(key): protect(inner) for key, inner in value.items()}
            if isinstance(value, list | tuple):
                return [protect(inner) for inner in value]
            return codec.protect([value]) if isinstance(value, str) else value

        if "reasoning_effort" in options:
            known = [effort for effort in format.efforts if effort in self._efforts]
            effort = nearest_effort(options["reasoning_effort"], known)
            options = {**options, "reasoning_effort": effort}
        if format.has_channels:  # these templates fail on a tool that lacks either field
            bare = {"description": "", "parameters": {"type": "object", "properties": {}}}
            tools = [{**tool, "function": bare | tool["function"]} for tool in tools]
        thinks = options.get("enable_thinking") is not False
        given = []
        for message in self._in_order(order.with_calls_taken_apart(messages, format)):
            extras = protect(message.extras)
            if "reasoning_content" in extras:  # templates use either name
                extras.setdefault("thinking", extras["reasoning_content"])
            content = self._content(message, codec, format, thinks)
            given.append({"role": message.role, "content": content, **extras})
        text = self._render(given, protect(tools), protect(options))
        if prefix:  # the prefix begins the answer, and not a thought
            for opening, end in format.thoughts:
                if text.rstrip().endswith(opening):
                    text += end if format.has_channels else f"\n{end}\n\n"
            text += format.answer
        return codec.encode_rendered(text + protect(prefix))

    def _content(
        self, message: Message, codec: TokenizerJSON, format: ChatFormat, thinks: bool
    ) -> str:
        """Return a message's content, including any thought or call that the template omits."""
        content = codec.protect(message.parts)
        is_unmarked = message.role == "tool" and self._renders_results_as_user_turns
        if is_unmarked and not content.lstrip().startswith("<tool_response>"):
            return f"<tool_response>\n{content}\n</tool_response>"
        if message.calls and not self._shows_calls:
            functions = [call["function"] for call in message.calls]
            rendered = render_calls(format, functions, lambda text: codec.protect([text]))
            content += "\n" * bool(content and not format.is_list) + rendered
        thought = message.extras.get("reasoning_content")
        if thought and thinks and self._leaves_thoughts_to_content:
            for opening, end in TAGGED.thoughts:
                gap = "\n" * opening.startswith("<")  # Mistral's markers are not on separate lines
                if opening in codec.vocabulary or (gap and opening in self.source):
                    return gap.join([opening, codec.protect([thought]), end, content])
        return content

    def _in_order(self, messages: list[Message]) -> list[Message]:
        """Keep the messages in their real order, as far as the template allows.

        Each property of the template is tested once, so a turn is formatted the same way however
        the conversation continues.
        """
        if not self._takes("system", "user"):
            messages = order.with_late_system_as_user(messages, even_first=True)
        is_lax = self._takes("user", "user", "assistant", "assistant")
        if not (is_lax and self._takes("assistant", "user")):
            return order.in_strict_turns(messages)
        if not (
            self._takes("user", "system", "user") and self._takes("assistant", "system", "system")
        ):
            messages = order.with_late_system_as_user(messages)
            messages = order.with_neighbours_joined(messages, "system")
            if not any(message.role == "user" for message in messages):
                return order.in_strict_turns(messages)
        return order.with_stray_results_as_text(messages)

    def _takes(self, *roles: str) -> bool:
        """Return True if messages with these roles are rendered completely, in order and
        separately.
        """
        if roles not in self._taken:
            words = [f"word{i}x" for i in range(len(roles))]
            text = self._tried(
                [{"role": r, "content": w} for r, w in zip(roles, words, strict=True)]
            )
            self._taken[roles] = bool(re.search("(?s)" + ".+".join(words), text))
        return self._taken[roles]

    def _tried(self, messages: list[dict[str, Any]], tools: Any = None, **options: Any) -> str:
        """Return the rendered text, or an empty string if the template refuses the messages."""
        try:
            return self._render(messages, tools, options)
        except InputError:
            return ""

    @cached_property
    def _efforts(self) -> list[str]:
        """Return the reasoning efforts that the template names and accepts, if it names several."""
        named = [x for x in EFFORTS if re.search(f"['\"]{x}['\"]", self.source)]
        return [
            effort
            for effort in (named if len(named) > 1 else EFFORTS)
            if self._tried([_QUESTION], reasoning_effort=effort)
        ]

    @cached_property
    def _round_trip(self) -> str:
        """The rendered text of a question, a thought with a call, and the call's result."""
        schema = {"type": "object", "properties": {"a": {"type": "string", "description": "a"}}}
        tool = {"name": "f", "description": "f", "parameters": schema}
        function = {"name": "f", "arguments": {"a": "argument0x"}}
        call = {"id": "a1b2c3d4e", "type": "function", "function": function}
        said = {"role": "assistant", "content": "", "tool_calls": [call]}
        said |= dict.fromkeys(("reasoning_content", "thinking"), "thought0x")
        result = {"role": "tool", "tool_call_id": call["id"], "name": "f", "content": "result"}
        return self._tried([_QUESTION, said, result], [{"type": "function", "function": tool}])

    @cached_property
    def _renders_results_as_user_turns(self) -> bool:
        """True if the template renders a tool result as a user message.

        The model would then take a file's text for the user's next instruction.
        """
        before = [_QUESTION, {"role": "assistant", "content": "answer"}]
        texts = [self._tried([*before, {"role": x, "content": "x"}]) for x in ("tool", "user")]
        return texts[0] == texts[1]

    @property
    def _shows_calls(self) -> bool:
        return "argument0x" in self._round_trip or not self._round_trip

    @property
    def _leaves_thoughts_to_content(self) -> bool:
        """True if the template has no field for a thought, and leaves one in the content."""
        return "thought0x" not in self._round_trip and "reasoning_content" not in self.source

    def end_of_turn(self) -> str:
        """Return the marker, such as <|eot_id|>, that directly follows the assistant's text."""
        text = self._tried([_QUESTION, {"role": "assistant", "content": "answer0x"}, _QUESTION])
        found = re.search(r"answer0x\s*(<[^<>]+>|\[[^][]+\])", text)
        return found[1] if found else ""

    def is_plain_instruct(self) -> bool:
        """Return True if this is exactly Mistral's template, apart from spaces.

        A template that adds anything, such as a default system prompt, must be run as it is.
        """
        if "[INST]" not in self.source or "<<SYS>>" in self.source:
            return False
        roles = "user", "assistant", "user"
        try:
            text = self._render(
                [{"role": r, "content": c} for r, c in zip(roles, "abc", strict=True)]
            )
        except InputError:
            return True
        bare = re.sub(r"\s|</?s>", "", text)
        return "[INST]a[/INST]b[INST]c[/INST]".startswith(bare)
