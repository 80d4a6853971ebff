"""The KV cache that one reply of a decoder passes on to the next."""

from collections.abc import Sequence
from typing import NamedTuple

from prompt_lookup.core.caches import Checkpointed
from prompt_lookup.core.target import Cache, common_prefix


def cut_back(cache: Cache, tokens: list[int], prompt: list[int]) -> Cache:
    """Truncate a cache of `tokens` to the prefix that they share with `prompt`."""
    shared = common_prefix(tokens, prompt[:-1])  # the prompt's last token is always fed
    cache.truncate(min(shared, cache.offset))
    return cache


class CachedText(NamedTuple):
    cache: Cache
    tokens: list[int]  # the cache holds a prefix of these


class LastCache:
    def __init__(self) -> None:
        self.last: CachedText | None = None  # None while a pass is changing its cache
        self.n_replies = 0
        # For a recurrent or sliding cache: the lengths at which later prompts may diverge.
        self.checkpoints: Sequence[int] = ()

    def take(self, prompt: list[int]) -> Cache | None:
        """Return the last reply's cache, truncated to the prefix that it shares with the prompt."""
        last = self.last
        self.last = None
        self.n_replies += 1
        return cut_back(last.cache, last.tokens, prompt) if last else None

    def prepare(self, cache: Cache, prompt: list[int]) -> Cache:
        """Return the cache to use for the prompt, with its checkpoints planned."""
        if isinstance(cache, Checkpointed):
            cache.plan_checkpoints(self.checkpoints)
        return cache
