"""Convert text to ids and back, and format a conversation with the model's chat template.

Control tokens come only from the template. Whatever a message says, it is encoded as text.
"""

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from prompt_lookup.chat import order, vocabulary
from prompt_lookup.chat.codecs import SentencePiece, TokenizerJSON
from prompt_lookup.chat.formats import TAGGED, Brackets, ChatFormat, borrowed_format, own_format
from prompt_lookup.chat.instruct import KNOWN_VERSIONS, Instruct
from prompt_lookup.chat.messages import Conversation, Message, read_messages
from prompt_lookup.chat.template import Template, read_templates
from prompt_lookup.core.errors import ContextFullError, InputError, foreign_object_error, reading
from prompt_lookup.system.files import matching, read_json

_STRETCH = 50_000  # characters of a long text that are encoded at once, which bounds the memory


class Tokenizer:
    def __init__(self, path: Path) -> None:
        """`path` is a model's folder, or a SentencePiece file by itself."""
        self.codec: SentencePiece | TokenizerJSON
        with reading(f"the tokenizer in {path}"):
            settings = vocabulary.read_settings(path)
            named = vocabulary.named_tokens(settings)
            sources = read_templates(path, settings)
            self._template = template = Template(sources, named) if "default" in sources else None
            family = read_json(path / "config.json").get("model_type", "mistral")
            files = matching(path, "tokenizer.model", "tokenizer.model.v*") or [path]
            pieces = vocabulary.read_pieces(files[0] if files[0].is_file() else None)
            if path.is_file() and not pieces:
                raise InputError(f"{path} is not a SentencePiece model; name its folder")

            # A fine-tune with its own template or vocabulary needs that template and its added
            # tokens.
            plain = template.is_plain_instruct() if template else True
            added = vocabulary.added_tokens(path, settings).items()
            beyond = {i: token for i, token in added if pieces and i >= pieces.size}
            ours = plain and all(token.special for token in beyond.values())
            if pieces and ours and (template or "stral" in family or "[INST]" in pieces.vocabulary):
                self.codec = pieces
                pieces.controls |= {i: token.content for i, token in beyond.items()}
            else:
                self.codec = TokenizerJSON(vocabulary.build(path, settings, pieces, family))
            self.vocabulary = {name: i for i, name in self.codec.controls.items()}
            self.vocabulary |= self.codec.vocabulary
            mistral = self.codec is pieces or self.vocabulary.get("[INST]") == 3
            tekken = read_json(path / "tekken.json") if mistral else {}
            self._version = self._mistral_version(tekken, files) if mistral else 0

        self._instruct = None
        if mistral and plain:
            if self._version not in KNOWN_VERSIONS:
                raise InputError(
                    f"Mistral's tokenizer v{self._version} has a template that we do not know; "
                    "update this package, or use a copy of the model that has a chat template"
                )
            self._instruct = Instruct(
                self.codec, self._version, tekken.get("model_settings_builder") or {}
            )
        self._adds_bos = settings.get("add_bos_token") is not False or bool(
            matching(path, "tokenizer.json")  # with this file, transformers ignores that setting
        )
        self.eos_id = self.vocabulary.get(
            named.get("eos_token", "</s>" if pieces or mistral else "")
        )
        self.has_chat_template = bool(self._instruct or template)

    def _mistral_version(self, tekken: Mapping[str, Any], files: list[Path]) -> int:
        """Return the version of Mistral's template.

        If no file states it, the vocabulary reveals it.
        """
        known = self.vocabulary
        template = self._template
        text = template.source + template.tool_source if template else " ".join(known)
        if "[INST]" not in known:
            return 1
        if stated := tekken.get("config", {}).get("version"):
            return int(stated.lstrip("v"))
        if "[ARGS]" in text:
            return 11 if template and "[CALL_ID]" in text else 13
        # An older Tekken tokenizer may list this token too, but its template does not use it.
        if "[SYSTEM_PROMPT]" in known and ("<0x0A>" in known or "SYSTEM_PROMPT" in text):
            return 7
        # Mistral 7B v0.3 was trained with the v3 template, although its tokenizer.model is the v2
        # file.
        return 2 if all(file.suffix == ".v2" for file in files) else 3

    def encode(self, text: str, bos: bool = True) -> list[int]:
        """Encode plain text, after the BOS token if the model uses one."""
        if isinstance(self.codec, TokenizerJSON) and not self._instruct:
            return self.codec.encode(text, bos)
        return [self.vocabulary["<s>"]] * (bos and self._adds_bos) + self.codec.encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        """Decode ids to text. Control tokens and the model's padding ids produce no text."""
        return self.codec.decode([int(i) for i in ids if 0 <= i < self.codec.size])

    def control_name(self, token: int) -> str | None:
        """Return a control token's name, such as "[THINK]", or None for an ordinary token."""
        return self.codec.controls.get(token)

    def encode_chat(
        self,
        turns: Conversation,
        system: str | None = None,
        *,
        tools: Sequence[Mapping[str, Any]] = (),
        prefix: str = "",
        options: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """Encode a conversation in the model's chat template.

        `turns` is one message, alternating user and assistant messages, or a list of {"role",
        "content"}. `prefix` is the beginning of the model's reply. `options` are variables for the
        chat template, such as `enable_thinking`.
        """
        format = self.format_of_calls if tools else self.format
        messages = read_messages(turns, system, self.codec.controls)
        return self.encode_in_format(messages, tools, prefix, options or {}, format)

    def encode_in_format(
        self,
        messages: list[Message],
        tools: Sequence[Mapping[str, Any]],
        prefix: str,
        options: Mapping[str, Any],
        format: ChatFormat | None,
    ) -> list[int]:
        """Encode messages. Without a `format`, the system prompt describes "tagged" tool calls."""
        if not format and (tools or any(m.calls or m.role == "tool" for m in messages)):
            messages = order.with_tools_as_text(messages, tools)
            tools = ()
        if self._instruct:
            return self._instruct.encode(messages, tools, prefix, options)
        if self._template and isinstance(self.codec, TokenizerJSON):
            format = format or TAGGED
            return self._template.encode(self.codec, format, messages, tools, prefix, options)
        raise InputError("the model has no chat template; use --raw, or a chat model")

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        """The EOS, and the token with which the chat template ends the assistant's turn."""
        ids = [self.eos_id]
        # In a format with channels, the same token also ends a thought in the middle of a reply.
        if self._template and not self._instruct and not (self.format or TAGGED).has_channels:
            name = self._template.end_of_turn()
            is_marker = name in self.codec.controls.values() or re.search("(?i)end|eot", name)
            ids.append(self.vocabulary.get(name) if is_marker else None)
        return frozenset(i for i in ids if i is not None)

    @cached_property
    def format(self) -> ChatFormat | None:
        source = self._template.tool_source if self._template else ""
        version = self._version if self._instruct or "[TOOL_CALLS]" in source else 0
        return own_format(source, self.vocabulary, version)

    @cached_property
    def format_of_calls(self) -> ChatFormat | None:
        """The model's format for tool calls.

        It is found lazily, because importing mlx-lm takes seconds.
        """
        return self.format or borrowed_format(self._template.tool_source if self._template else "")

    @cached_property
    def thought(self) -> Brackets | None:
        """The markers of the thought that this model was trained to write, if any."""
        source = self._template.source if self._template else ""
        for thought in (self.format or TAGGED).thoughts:
            if thought.end in self.vocabulary or thought.end in source:
                return thought
        return None

    @property
    def tool_style(self) -> str | None:
        """The name of the model's format for tool calls, as listed in formats.py."""
        return self.format_of_calls.style if self.format_of_calls else None

    def spelling(self, token: int) -> bytes:
        """Return a token's bytes, or a control token's name."""
        return self.token_bytes.get(token) or (self.control_name(token) or "").encode()

    def stretches(self, text: str) -> Iterator[list[int]]:
        """Yield a long text's ids in parts.

        Near a boundary they may differ from those of `encode`.
        """
        start = 0
        while start < len(text):
            end = start + _STRETCH
            if end < len(text):
                end = text.rfind("\n", start, end) + 1 or end
            yield self.encode(text[start:end], bos=False)
            start = end

    def check_length(self, text: str, context: int) -> None:
        """Refuse a text that is far too long for the context, without encoding all of it."""
        total = 0
        for ids in self.stretches(text) if len(text) > _STRETCH else ():
            total += len(ids) - 8  # a boundary adds at most a few tokens
            if total >= context:
                raise ContextFullError(f"over {total:,}", context)

    @cached_property
    def token_bytes(self) -> dict[int, bytes]:
        """The bytes of each ordinary token."""
        return {i: b for i, b in self.codec.token_bytes().items() if not self.control_name(i)}

    @cached_property
    def byte_tokens(self) -> dict[int, int]:
        """The token for each single byte."""
        return {data[0]: i for i, data in self.token_bytes.items() if len(data) == 1}

    @cached_property
    def fingerprint(self) -> str:
        """A hash that is the same for two tokenizers only if they encode text alike."""
        sample = self.encode(" It's 12345,  camelCase\n\n\tdéjà 私 (x);\n", bos=False)
        words = "\0".join(sorted(self.vocabulary, key=self.vocabulary.__getitem__))
        return hashlib.sha256(f"{words}{sample}{self.eos_id}".encode()).hexdigest()


def check_tokenizer(given: object) -> Tokenizer:
    if not isinstance(given, Tokenizer):
        raise foreign_object_error("tokenizer", given)
    return given
