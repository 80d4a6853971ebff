"""Finished replies, kept so that a later prompt need not read again the prefix that it shares."""

from collections.abc import Sequence
from dataclasses import dataclass

from prompt_lookup.decoder import Generation
from prompt_lookup.draft import Drafter
from prompt_lookup.target import common_prefix

_MOST_KEPT = 8
_SMALL_PART = 8  # one part in this many of a text is too little to be worth copying its cache
_LONG_PREFIX = 256  # but a prefix of this many tokens always is
_SIDE_REQUEST = 4  # a text this many times shorter than another does not push that one out


def is_worth_a_copy(shared: int, length: int) -> bool:
    return shared >= _LONG_PREFIX or shared * _SMALL_PART >= length


@dataclass(eq=False)
class _Kept:
    reply: Generation
    drafter: Drafter | None  # with its index of the text, if a later reply may use it
    tokens: list[int]  # as far as the model has read them
    rank: int  # the lowest is dropped first


class Caches:
    def __init__(self, limit: int) -> None:
        self.limit = limit  # bytes
        self._kept: list[_Kept] = []
        self._floor = 0  # the rank of the last one dropped

    @property
    def nbytes(self) -> int:
        return sum(kept.reply.nbytes for kept in self._kept)

    def take(
        self, prompt: list[int], running: Sequence[Generation]
    ) -> tuple[Generation | None, Drafter | None]:
        """A reply whose cache this prompt may have, and its drafter if the conversation is ours.

        A prompt that branches off gets a copy, so that the other conversation can still go on.
        """
        # Of equal prefixes, prefer the shorter prompt: ours is likelier to be its next turn.
        ranked = sorted(self._kept, key=lambda kept: kept.reply.prompt_length)
        kept = max(ranked, key=lambda kept: common_prefix(kept.tokens, prompt), default=None)
        shared = common_prefix(kept.tokens, prompt) if kept else 0

        def has_read(reply: Generation) -> int:
            n = min(common_prefix(reply.tokens, prompt), reply.cache.offset)
            return n if is_worth_a_copy(n, len(reply.tokens)) else 0

        if (other := max(running, key=has_read, default=None)) and has_read(other) > shared:
            return other.fork(Drafter()), None
        if not (kept and shared):
            return None, None
        has_room = 2 * kept.reply.nbytes <= self.limit
        goes_on = shared >= min(kept.reply.prompt_length, len(kept.tokens))
        loses_little = shared >= len(kept.tokens) * (1 - 1 / _SMALL_PART)
        if goes_on or (loses_little and not has_room):
            self._kept.remove(kept)
            return kept.reply, kept.drafter
        if has_room and is_worth_a_copy(shared, len(kept.tokens)):
            return kept.reply.fork(Drafter()), None
        return None, None

    def put_back(self, reply: Generation, drafter: Drafter | None) -> None:
        """Long texts rank high. Each new one ranks above those dropped, so old ones go in time."""
        has_begun = len(reply.tokens) > reply.prompt_length
        tokens = reply.tokens if has_begun else reply.tokens[: reply.cache.offset]
        newest, all_kept = _Kept(reply, drafter, tokens, self._floor + len(tokens)), self._kept
        all_kept.append(newest)
        while len(all_kept) > 1 and (len(all_kept) > _MOST_KEPT or self.nbytes > self.limit):
            loser = min(all_kept[:-1], key=lambda other: other.rank)
            is_aside = (newest.rank - self._floor) * _SIDE_REQUEST < loser.rank - self._floor
            loser = newest if is_aside and len(all_kept) == 2 else loser
            all_kept.remove(loser)
            self._floor = max(self._floor, min(loser.rank, newest.rank))
