"""The caches of finished replies, so that a later prompt need not prefill a shared prefix again."""

from collections.abc import Sequence
from dataclasses import dataclass

from prompt_lookup.core.caches import checkpoints_of, copy_of_prefix, nearest, plan_checkpoints
from prompt_lookup.core.target import Cache, Target, common_prefix
from prompt_lookup.decoder import Drafter, Generation
from prompt_lookup.engine.prompt_store import BLOCK, PromptStore

_MOST_KEPT = 8
_SMALL_PART = 8  # a prefix below this fraction (1/8) of a text is not worth copying
_LONG_PREFIX = 256  # a prefix of this many tokens is always worth copying
_SIDE_REQUEST = 4  # a text that is this many times shorter than another does not evict it


def is_worth_a_copy(shared: int, length: int) -> bool:
    return shared >= _LONG_PREFIX or shared * _SMALL_PART >= length


@dataclass(eq=False)
class _Kept:
    cache: Cache
    tokens: list[int]  # the tokens that the cache holds
    prompt_length: int
    drafter: Drafter | None  # kept with its index, if a later reply may use it
    priority: int
    is_keystroke: bool


class PrefixCache:
    def __init__(
        self, limit: int, disk: PromptStore | None = None, has_one_user: bool = False
    ) -> None:
        """`limit` is in bytes."""
        self.limit = limit
        self._block = 1 if has_one_user else BLOCK
        self._disk = disk
        self._kept: list[_Kept] = []
        self._base = 0  # the base of the eviction priorities

    @property
    def nbytes(self) -> int:
        return sum(kept.cache.nbytes for kept in self._kept)

    def shared(self, other: Generation | _Kept, prompt: list[int]) -> int:
        """Return how many tokens of another text this prompt may reuse.

        A client is told how much was reused. If that were exact, it could reconstruct another
        client's text by trying one token after another. So where two texts diverge, only whole
        blocks count, or else a place that the other text has fixed, such as the end of its prompt.
        """
        exact = common_prefix(other.tokens, prompt)
        fixed = other.prompt_length, other.cache.offset, *checkpoints_of(other.cache)
        return max([exact - exact % self._block, *(place for place in fixed if place <= exact)])

    def take(
        self,
        model: Target,
        prompt: list[int],
        running: Sequence[Generation] = (),
        is_keystroke: bool = False,
    ) -> tuple[Cache, Drafter | None]:
        """Return the cache with the longest prefix of the prompt, excluding the prompt's last
        token.

        If the prompt continues an earlier conversation, that conversation's drafter is returned
        too.
        """
        cache, drafter = self._from_memory(model, prompt, running, is_keystroke)
        if self._disk:
            cache = self._disk.better_than(cache, prompt)
        # Plan a checkpoint where two prompts diverge, because a third is likely to diverge there
        # too.
        others: list[Generation | _Kept] = [*self._kept, *running]
        parting = max((self.shared(other, prompt) for other in others), default=0)
        if parting >= cache.offset + _LONG_PREFIX:
            plan_checkpoints(cache, [parting])
        return cache, drafter

    def _from_memory(
        self, model: Target, prompt: list[int], running: Sequence[Generation], is_keystroke: bool
    ) -> tuple[Cache, Drafter | None]:
        def usable(other: Generation | _Kept) -> int:
            return nearest(other.cache, min(self.shared(other, prompt), len(prompt) - 1))

        def usable_by_copy(other: Generation) -> int:
            n = usable(other)
            return n if is_worth_a_copy(n, len(other.tokens)) else 0

        # Among equal prefixes, prefer the shorter prompt, because ours is more likely to be its
        # next turn.
        kept = max(self._kept, key=lambda kept: (usable(kept), -kept.prompt_length), default=None)
        length = usable(kept) if kept else 0
        other = max(running, key=usable_by_copy, default=None)
        if other and usable_by_copy(other) > length:
            return copy_of_prefix(other.cache, model, usable(other), len(prompt)), None
        if not (kept and (length or (is_keystroke and kept.is_keystroke))):
            return model.make_cache(), None

        # A prompt that branches off gets a copy, so that the other conversation can still continue.
        shared = self.shared(kept, prompt)
        has_room = 2 * kept.cache.nbytes <= self.limit
        goes_on = shared >= min(kept.prompt_length, len(kept.tokens))
        goes_on |= is_keystroke and kept.is_keystroke
        loses_little = shared >= len(kept.tokens) * (1 - 1 / _SMALL_PART)
        if goes_on or (loses_little and not has_room):
            self._kept.remove(kept)
            kept.cache.truncate(min(shared, len(prompt) - 1, kept.cache.offset))
            return kept.cache, kept.drafter
        if has_room and is_worth_a_copy(length, len(kept.tokens)):
            return copy_of_prefix(kept.cache, model, length, len(prompt)), None
        return model.make_cache(), None

    def put_back(
        self, ended: Generation, drafter: Drafter | None, is_keystroke: bool = False
    ) -> None:
        """Keep a reply's cache, and evict others until all fit.

        A cache's priority is its length plus a base, and the lowest is evicted first. Each eviction
        raises the base, so even a long cache goes once it has been unused for long enough.
        """
        if self._disk:
            self._disk.save(ended.cache, ended.tokens)
        tokens = ended.tokens[: ended.cache.offset] if ended.in_prefill else ended.tokens
        priority = self._base + len(tokens)
        newest = _Kept(ended.cache, tokens, ended.prompt_length, drafter, priority, is_keystroke)
        self._kept.append(newest)
        while len(self._kept) > 1 and self._is_over_its_limit():
            loser = min(self._kept[:-1], key=lambda other: other.priority)
            is_aside = len(tokens) * _SIDE_REQUEST < loser.priority - self._base
            if is_aside and len(self._kept) == 2:
                loser = newest
            self._kept.remove(loser)
            self._base = max(self._base, min(loser.priority, newest.priority))

    def _is_over_its_limit(self) -> bool:
        return len(self._kept) > _MOST_KEPT or self.nbytes > self.limit
