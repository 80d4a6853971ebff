"""A decoder has one KV cache, which each reply hands on to the next."""

from collections.abc import Callable, Iterator, Sequence
from functools import wraps
from typing import Concatenate, ParamSpec, Protocol, TypeVar

from prompt_lookup.core.caches import Checkpointed
from prompt_lookup.core.target import Cache, Target, common_prefix

_Item = TypeVar("_Item")
_Arguments = ParamSpec("_Arguments")


class CachedText(Protocol):
    """A text, and a cache that holds the start of it. decoder.py's `Generation` is one."""

    tokens: list[int]
    cache: Cache


def cut_back(text: CachedText, prompt: list[int]) -> Cache:
    shared = common_prefix(text.tokens, prompt[:-1])  # the last token is always fed
    text.cache.truncate(min(shared, text.cache.offset))
    return text.cache


class LastCache:
    def __init__(self) -> None:
        self.last: CachedText | None = None  # none while a pass is changing its cache
        self.n_replies = 0
        # For a cache that forgets: where later prompts may part from the next one.
        self.checkpoints: Sequence[int] = ()
        self.held: int | None = None  # anywhere from this length on

    def take(self, model: Target, prompt: list[int]) -> Cache:
        """The last reply's cache, cut to the prefix that it shares with this prompt."""
        last = self.last
        self.last = None
        self.n_replies += 1
        cache = self._better_than(cut_back(last, prompt) if last else model.make_cache(), prompt)
        if isinstance(cache, Checkpointed):
            cache.plan_checkpoints(self.checkpoints)
            if self.held is not None:
                cache.hold(self.held)
        return cache

    def _better_than(self, cache: Cache, prompt: list[int]) -> Cache:
        """A subclass may know of one that holds more of the prompt."""
        return cache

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
