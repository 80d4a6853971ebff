"""What each route's class does: read a request, and give its answer the shape of that protocol."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator

from prompt_lookup.server.answer import Answer
from prompt_lookup.server.bodies import Body, Json, Refusal


class Exchange(ABC):
    request: Body

    @abstractmethod
    def __init__(self, body: bytes, model: str) -> None:
        """Read the body, or raise a `Refusal`. `model` is the name that answers give."""

    @abstractmethod
    async def whole(self, answer: Answer) -> Json | list[Json]: ...

    @abstractmethod
    def stream(self, answer: Answer) -> AsyncIterator[str]: ...

    def beat(self) -> str:
        """What a stream sends while it has nothing to say."""
        return ": waiting\n\n"

    @staticmethod
    def error(refusal: Refusal) -> Json:
        return refusal.body
