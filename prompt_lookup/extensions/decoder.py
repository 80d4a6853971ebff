"""The decoder that main.py runs, and that the package exports as `PromptLookupDecoder`."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from prompt_lookup.core.sampling import Constraint, Sampler
from prompt_lookup.core.target import Cache, Target, checked_prompt
from prompt_lookup.decoder import Drafter, Generation, PromptLookupDecoder, Step
from prompt_lookup.extensions.ahead import AheadGeneration
from prompt_lookup.extensions.last_cache import CachedText, LastCache

_Item = TypeVar("_Item")


class ExtendedGeneration(AheadGeneration):
    """Offers its cache to the decoder's next reply, except while a pass is changing that cache."""

    last_cache: LastCache

    def run(self) -> Iterator[Step | None]:
        # Offering `self` would form a reference cycle, which delays freeing the cache.
        offer = CachedText(self.cache, self.tokens)
        for step in super().run():
            self.last_cache.last = offer
            yield step
            self.last_cache.last = None  # an error or Ctrl-C may now leave the cache half-written
        self.last_cache.last = offer


class ExtendedDecoder(PromptLookupDecoder):
    """decoder.py's decoder, with input checks, an optional grammar and prefix reuse."""

    def __init__(
        self,
        model: Target,
        drafter: Drafter | None = None,
        sampler: Sampler | None = None,
        grammar: Constraint | None = None,
    ) -> None:
        super().__init__(model, drafter, sampler)
        self.grammar = grammar
        self.last_cache = LastCache()

    def generation_class(self, *arguments: Any) -> Generation:
        generation = ExtendedGeneration(*arguments, grammar=self.grammar)  # type: ignore[misc]
        generation.last_cache = self.last_cache
        return generation

    def make_cache(self, prompt: Sequence[int]) -> Cache:
        cache = self.last_cache.take(list(prompt))
        if cache is None:
            cache = super().make_cache(prompt)
        return self.last_cache.prepare(cache, list(prompt))

    def steps(
        self,
        prompt: Sequence[int],
        max_tokens: int = 256,
        on_wait: Callable[[Generation], None] | None = None,
    ) -> Iterator[Step]:
        prompt = checked_prompt(prompt, self.model)
        yield from self._until_superseded(super().steps(prompt, max_tokens, on_wait))

    def generate(self, prompt: Sequence[int], max_tokens: int = 256) -> Iterator[int]:
        yield from self._until_superseded(super().generate(prompt, max_tokens))

    def _until_superseded(self, items: Iterator[_Item]) -> Iterator[_Item]:
        """Refuse to resume a reply once a later one has taken over the cache."""
        for item in items:
            n_replies = self.last_cache.n_replies
            yield item
            if self.last_cache.n_replies != n_replies:
                raise RuntimeError("a later generation has ended this one; use two decoders")
