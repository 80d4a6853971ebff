"""The parts of a reply, independent of any protocol.

Each route converts these to its own format.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Thought:
    text: str


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Call:
    """The start of a tool call. Its arguments follow as further events."""

    id: str
    name: str


@dataclass(frozen=True)
class Arguments:
    text: str  # a part of a JSON object


@dataclass(frozen=True)
class End:
    reason: str  # "stop", "length" or "tool_calls"
    stop_string: str | None = None
    unfinished: str = ""  # the text of the last call, if the reply was cut in the middle of it


Event = Thought | Text | Call | Arguments | End
