"""Where a guess came from, as the built-in drafters report it in `Draft.origins`."""

from typing import NamedTuple


class Found(NamedTuple):
    """The guess was found at `place` in the text, after a match of `matched` tokens."""

    place: int | None  # None if it was found in a source
    matched: int
    times: int = 0  # how often it has followed that match, for a drafter that counts


Origin = Found | int | str | None  # or only the place; a name such as "prior"; None if unknown
