"""A chat's history, and how much of it fits in the prompt.

Each turn encodes the whole history again, so its reply is the same as in a new run. The decoder and
the drafter skip the prefix that they have seen. Dropping a turn changes that prefix, so when the
context is nearly full, many turns are dropped at once.
"""

from bisect import bisect_left
from collections.abc import Callable
from typing import Any, NamedTuple

from prompt_lookup.cli.texts import File, join, named

_REPLY_ROOM_DIVISOR = 4  # the free context is divided by this to get the room for a reply


class Round(NamedTuple):
    files: list[File]
    said: str
    reply: dict[str, Any] | None = None  # as a message; None until the model has answered


def messages_of(rounds: list[Round], n_dropped: int) -> list[dict[str, Any]]:
    """Return the messages without the first `n_dropped` rounds.

    The files of those rounds move to the first remaining message.
    """
    n_files = sum(len(each.files) for each in rounds)
    files = [file for each in rounds[:n_dropped] for file in each.files]
    messages = []
    for each in rounds[n_dropped:]:
        content = join([*named([*files, *each.files], among=n_files), each.said])
        messages.append({"role": "user", "content": content})
        messages += [each.reply] if each.reply else []
        files = []
    return messages


def how_many_to_drop(
    length: Callable[[int], int], n_dropped: int, most: int, context: int, max_tokens: int
) -> int:
    """Return how many rounds to drop, from `n_dropped` to `most`, to leave room for a reply.

    `length(n)` gives the prompt's length in tokens without the first n rounds.
    """
    now = length(n_dropped)
    if now + min(max_tokens, context // _REPLY_ROOM_DIVISOR) <= context:
        return n_dropped
    least = length(most)  # the system prompt, the files and the new message
    limit = context - min(max_tokens, max((context - least) // _REPLY_ROOM_DIVISOR, 1))
    if now <= limit:
        return n_dropped
    halfway = (least + limit) // 2
    return bisect_left(range(most), True, n_dropped, key=lambda n: length(n) <= halfway)
