"""The base class of a route: parse a request, and format the answer for that protocol."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator

from prompt_lookup.server.answer import Answer
from prompt_lookup.server.bodies import Body, Json, Refusal


class Exchange(ABC):
    request: Body

    @abstractmethod
    def __init__(self, body: bytes, model: str) -> None:
        """Parse the body, or raise a `Refusal`. `model` is the name to report in responses."""

    @abstractmethod
    async def whole(self, answer: Answer) -> Json | list[Json]: ...

    @abstractmethod
    def stream(self, answer: Answer) -> AsyncIterator[str]: ...

    def beat(self) -> str:
        """Return the keep-alive message of a stream."""
        return ": waiting\n\n"

    @staticmethod
    def error(refusal: Refusal) -> Json:
        return refusal.body
