"""What one must know of a prompt to sort its reply into a thought, an answer and calls."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from prompt_lookup.chat.formats import Brackets, ChatFormat


@dataclass(frozen=True)
class ReplyFormat:
    format: ChatFormat
    open_thought: Brackets | None = None  # the prompt has opened it
    possible_thought: Brackets | None = None  # the model may open it
    in_answer: bool = False  # the prompt has begun the answer
    tools: Mapping[str, Any] = field(default_factory=dict)  # their parameters, by name
    one_call: bool = False
