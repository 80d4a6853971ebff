"""A decoder has one KV cache, which each reply hands on to the next."""

from collections.abc import Callable, Iterator
from functools import wraps
from typing import Concatenate, ParamSpec, Protocol, TypeVar

from prompt_lookup.core.target import Cache, Target, common_prefix

_Item = TypeVar("_Item")
_Arguments = ParamSpec("_Arguments")


class CachedText(Protocol):
    """A text, and a cache that holds the start of it. decoder.py's `Generation` is one."""

    tokens: list[int]
    cache: Cache


class LastCache:
    def __init__(self) -> None:
        self.last: CachedText | None = None  # none while a pass is changing its cache
        self.n_replies = 0

    def take(self, model: Target, prompt: list[int]) -> Cache:
        """The last reply's cache, cut to the prefix that it shares with this prompt."""
        last = self.last
        self.last = None
        self.n_replies += 1
        if last is None:
            return model.make_cache()
        shared = common_prefix(last.tokens, prompt[:-1])  # the last token is always fed
        last.cache.truncate(min(shared, last.cache.offset))
        return last.cache

    def track(self, generation: CachedText, steps: Iterator[_Item]) -> Iterator[_Item]:
        """Yield the reply's steps. If an error or Ctrl-C breaks one off, its cache is dropped."""
        for step in steps:
            self.last = generation
            yield step
            self.last = None
        self.last = generation


class _HasLastCache(Protocol):
    last_cache: LastCache


_Decoder = TypeVar("_Decoder", bound=_HasLastCache)


def one_reply_at_a_time(
    method: Callable[Concatenate[_Decoder, _Arguments], Iterator[_Item]],
) -> Callable[Concatenate[_Decoder, _Arguments], Iterator[_Item]]:
    """Make a decoder's generator refuse to go on once a later reply has taken over the cache."""

    @wraps(method)
    def guarded(
        decoder: _Decoder, /, *args: _Arguments.args, **named: _Arguments.kwargs
    ) -> Iterator[_Item]:
        for item in method(decoder, *args, **named):
            n_replies = decoder.last_cache.n_replies
            yield item
            if decoder.last_cache.n_replies != n_replies:
                raise RuntimeError("a later generation has ended this one; use two decoders")

    return guarded
