"""Build the prompt of an edit. It also begins the model's reply with an opening code fence."""

import re
from dataclasses import dataclass

from prompt_lookup.editing.lines import indent_of
from prompt_lookup.editing.parts import Part

# Small models follow the instruction best when it comes after the text.
_ORDER = "Rewrite this {} with one change: {}\nKeep everything else exactly as it is."
_LONGEST_HEADER = 200  # characters


@dataclass(frozen=True)
class Wording:
    message: str
    fence: str
    opening: str  # the start of the reply
    stop: tuple[str, ...]  # generation stops here, without waiting for the model's remarks


def wording_for(part: Part, instruction: str) -> Wording:
    document = part.document
    text = "\n".join(part.margin.shown)
    # The fence is longer than any in the text, or than any that prose is likely to gain.
    longest = max(map(len, re.findall("`{3,}", text)), default=3 if document.is_prose else 2)
    fence = "`" * (longest + 1)
    opening = f"{fence}{document.language}\n"
    order = _ORDER.format(_what(part), instruction.strip())
    message = f"{_describe_location(part)}{opening}{text}\n{fence}\n\n{order}"
    # A plain fence may also open a block inside the file, unless the file has just ended.
    ending = "\n" if len(fence) > 3 else "\n".join(part.margin.shown[-2:])[-200:] + "\n"
    return Wording(message, fence, opening, (f"{ending}{fence}\n",))


def again(part: Part, instruction: str, cause: str) -> str:
    """Return the message that asks for a retry after a failed try."""
    order = _ORDER.format(_what(part), instruction.strip()).replace("this", "the original", 1)
    return f"That is not right: {cause}\n\n{order}"


def _what(part: Part) -> str:
    return "file" if part.is_whole else "text" if part.document.is_prose else "code"


def _describe_location(part: Part) -> str:
    """Describe where the part is: the file's name, and the lines that open its enclosing blocks."""
    if part.is_whole:
        return ""
    headers: list[str] = []
    depth = len(indent_of(part.lines[0])) if part.lines else 0
    for line in reversed(part.document.lines[: part.span.start]):
        if len(indent_of(line)) < depth and line.strip()[:1].isalpha():
            headers.insert(0, f"`{line.strip()[:_LONGEST_HEADER]}`")
            depth = len(indent_of(line))
    inside = f", inside {' and '.join(headers)}" if headers else ""
    return f"This is from {part.document.path.name}{inside}:\n"
