"""What the batch holds of each line, whichever form the line has."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from prompt_lookup.core.errors import InputError
from prompt_lookup.engine.reply import Reply

Result = dict[str, Any]


@dataclass(eq=False)
class Job:
    replies: list[Reply]  # for the engine; a line that was refused has none
    result: Callable[[], Result]  # to be called once they are all over

    @property
    def is_over(self) -> bool:
        return all(reply.is_over for reply in self.replies)


def outcome(reply: Reply) -> Result:
    """The usual keys of a result."""
    if reply.error:
        return {"error": described(reply.error)}
    return {"seed": reply.request.sampler.seed, **reply.record()}


def described(error: Exception) -> str:
    if isinstance(error, InputError):
        return str(error)
    return f"it failed ({type(error).__name__}: {error})"
