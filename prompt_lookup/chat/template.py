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
from prompt_lookup.chat.messages import Message
from prompt_lookup.errors import InputError, reading
from prompt_lookup.loading.files import read_json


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
    """By name: "default", and perhaps "tool_use"."""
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

        if not self._takes("system", "user"):
            messages = order.with_late_system_as_user(messages, even_first=True)
        if not self._takes_any_order:
            messages = order.in_strict_turns(messages)
        given = [
            {"role": m.role, "content": codec.protect(m.parts), **protect(m.extras)}
            for m in messages
        ]
        text = self._render(given, protect(tools), protect(options))
        if prefix and text.rstrip().endswith("<think>"):  # the answer itself is to begin here
            text += "\n</think>\n\n"
        return codec.encode_rendered(text + protect(prefix))

    def _takes(self, *roles: str) -> bool:
        """Whether messages of these roles come out whole, in order, and apart from one another."""
        words = [f"word{i}x" for i in range(len(roles))]
        try:
            text = self._render(
                [{"role": r, "content": w} for r, w in zip(roles, words, strict=True)]
            )
        except InputError:
            return False
        return bool(re.search("(?s)" + ".+".join(words), text))

    @cached_property
    def _takes_any_order(self) -> bool:
        """It is settled once, so that a turn is laid out the same however the history goes on."""
        odd_ones = ["user", "user", "assistant", "assistant"], ["user", "system", "user"]
        return all(self._takes(*roles) for roles in (*odd_ones, ["assistant", "system", "system"]))

    def is_plain_instruct(self) -> bool:
        """Whether it is Mistral's template and no more, give or take spaces.

        One that adds anything, such as a default system prompt, must be run as it is.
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
