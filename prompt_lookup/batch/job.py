"""The work for one line of a batch, in either line format."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from prompt_lookup.core.errors import InputError
from prompt_lookup.engine.reply import Reply

Result = dict[str, Any]


@dataclass(eq=False)
class Job:
    replies: list[Reply]  # submitted to the engine; a refused line has none
    result: Callable[[], Result]  # call this once all the replies have finished

    @property
    def is_over(self) -> bool:
        return all(reply.is_over for reply in self.replies)


def outcome(reply: Reply) -> Result:
    """Return the standard keys of a result."""
    if reply.error:
        return {"error": described(reply.error)}
    return {"seed": reply.request.sampler.seed, **reply.record()}


def described(error: Exception) -> str:
    if isinstance(error, InputError):
        return str(error)
    return f"it failed ({type(error).__name__}: {error})"
