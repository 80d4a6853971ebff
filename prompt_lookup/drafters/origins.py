"""Where a guess came from, as the built-in drafters report it in `Draft.origins`."""

from typing import NamedTuple


class Found(NamedTuple):
    """The guess was found at `place` in the text, after a match of `matched` tokens."""

    place: int | None  # None if it was found in a source
    matched: int
    times: int = 0  # how often the guess has followed that match, for a drafter that counts


# An origin is a `Found`, a position in the text, a label such as "prior", or None if it is unknown.
Origin = Found | int | str | None
