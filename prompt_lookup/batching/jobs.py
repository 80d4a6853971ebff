"""What is asked of a batch, and how its answers come back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from prompt_lookup.sampling import Constraint, Sampler
from prompt_lookup.text import Piece


@dataclass(frozen=True)
class Order:
    """All that decides one reply, and perhaps a text that helps to guess it."""

    prompt_ids: Sequence[int]
    max_tokens: int = 256
    sampler: Sampler = field(default_factory=Sampler)
    stop: str | Sequence[str] = ()
    grammar: Constraint | None = None
    prediction: Sequence[int] = ()
    continues: bool = False  # keep a space that begins the reply


@dataclass(eq=False)
class Job:
    """An order on its way through a batch."""

    order: Order
    send: Callable[[Piece | Exception], None]  # gets each piece, or the error that ended the reply
    cancelled: bool = False  # any thread may set this
    cached_tokens: int = 0  # how much of the prompt did not have to be read
