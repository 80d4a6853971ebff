"""What the parser must know about a prompt to split its reply into thought, answer and calls."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from prompt_lookup.chat.formats import Brackets, ChatFormat


@dataclass(frozen=True)
class ReplyFormat:
    format: ChatFormat
    open_thought: Brackets | None = None  # a thought that the prompt has opened
    possible_thought: Brackets | None = None  # a thought that the model may open
    in_answer: bool = False  # the prompt has begun the answer
    tools: Mapping[str, Any] = field(default_factory=dict)  # each tool's parameters, by its name
    one_call: bool = False
