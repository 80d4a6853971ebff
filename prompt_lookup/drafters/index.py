"""An index of where each n-gram occurs in a text, so that finding a match needs no scan."""

from collections.abc import Iterable, Sequence
from operator import index
from typing import Any

from prompt_lookup.core.ranges import check_ngram_sizes
from prompt_lookup.core.target import common_prefix
from prompt_lookup.decoder import Step
from prompt_lookup.extensions.generation import OverlappingDrafter

BOUNDARY = -1  # ends each source of text; no model has this id, so no draft runs past it
_FILED = 4  # the longest indexed n-gram; longer ones are found through their last 4 tokens
_MOST_NARROWED = 100_000


class NgramIndex:
    """A text, and where its n-grams of the given sizes occur."""

    def __init__(self, sizes: Iterable[int] = (1, 2, 3, 4)) -> None:
        self.tokens: list[int] = []
        self._sizes = sorted({min(n, _FILED) for n in sizes})
        self.places: dict[tuple[int, ...], list[int]] = {}
        # For each long n-gram that was looked up: how many places we checked, and which matched.
        self.narrowed: dict[tuple[int, ...], tuple[int, list[int]]] = {}
        # Stays false if a change is interrupted, and `update` then rebuilds the index.
        self._whole = True

    def after(self, ngram: Sequence[int]) -> Sequence[int]:
        """Return the positions of the tokens that have followed `ngram`, oldest first."""
        ngram = tuple(ngram)
        if len(ngram) <= _FILED:
            return self.places.get(ngram, ())
        checked, found = self.narrowed.pop(ngram, (0, []))
        candidates = self.after(ngram[1:])
        n = len(ngram)
        found += [at for at in candidates[checked:] if at >= n and self.tokens[at - n] == ngram[0]]
        if len(self.narrowed) > _MOST_NARROWED:
            self.narrowed.clear()
        if candidates:
            self.narrowed[ngram] = len(candidates), found
        return found

    def extend(self, tokens: Iterable[int]) -> None:
        """Append tokens to the text. The cost does not depend on the text's length."""
        was_whole = self._whole
        self._whole = False
        for token in tokens:
            # An n-gram is indexed only once it has a follower, so the text's end never matches
            # itself.
            position = len(self.tokens)
            for ngram in self._tails():
                self.places.setdefault(ngram, []).append(position)
            self.tokens.append(token)
        self._whole = was_whole

    def append(self, token: int) -> None:
        self.extend((token,))

    def update(self, tokens: Sequence[int]) -> int:
        """Replace the text, re-indexing only what differs.

        Return the length of the common prefix.
        """
        shared = common_prefix(self.tokens, tokens) if self._whole else 0
        self._whole = False
        self.narrowed.clear()
        if not shared:
            self.tokens.clear()
            self.places.clear()
        while len(self.tokens) > shared:
            self.tokens.pop()
            for ngram in self._tails():
                self.places[ngram].pop()
                if not self.places[ngram]:
                    del self.places[ngram]
        self.extend(tokens[shared:])
        self._whole = True
        return shared

    def _tails(self) -> list[tuple[int, ...]]:
        tail = tuple(self.tokens[-_FILED:])
        return [tail[-n:] for n in self._sizes if n <= len(tail)]


class Overlay(dict[tuple[int, ...], list[int]]):
    """A copy-on-write view of another index's `places`."""

    def __init__(self, base: dict[tuple[int, ...], list[int]]) -> None:
        self._base = base

    def get(self, ngram: Any, default: Any = None) -> Any:
        return super().get(ngram) or self._base.get(ngram, default)

    def setdefault(self, ngram: Any, default: Any) -> Any:
        if ngram not in self:
            self[ngram] = list(self._base.get(ngram, default))
        return self[ngram]


class IndexedDrafter(OverlappingDrafter):
    """A drafter that keeps an index of the text, and another of its sources."""

    def __init__(self, ngram_max: int, ngram_min: int) -> None:
        check_ngram_sizes(ngram_max, ngram_min)
        self.ngram_sizes = range(ngram_max, ngram_min - 1, -1)  # the longest first
        self.text_index = NgramIndex(self.ngram_sizes)
        self.sources = NgramIndex(self.ngram_sizes)

    def disable_memory(self) -> None:
        """Stop writing to the state that drafters share, because this drafter's sources are
        private.
        """

    def on_prefill(self, prompt: Sequence[int]) -> None:
        """Index the prompt early. This is most of the work of `on_start`."""
        self.text_index.update(prompt)

    def on_start(self, history: Sequence[int]) -> None:
        self.text_index.update(history)

    def on_step(self, step: Step) -> None:
        self.text_index.extend(step.tokens)

    def add_source(self, tokens: Sequence[int]) -> None:
        self.sources.update([*self.sources.tokens, *map(index, tokens), BOUNDARY])
