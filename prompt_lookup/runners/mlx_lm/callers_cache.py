"""Decode on a caller's `prompt_cache` itself, and show it as mlx-lm would have left it.

A pass writes its guesses there too, so they must form a chain. Before the caller's code runs,
`show` hides every row that has not come out yet. Nothing is copied, and nothing is owed at the end.
"""

# ruff: noqa: SLF001  (a ring buffer's order is among mlx-lm's insides)

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import mlx.core as mx
import numpy as np
from mlx_lm.models import cache as caches

from prompt_lookup.runners.mlx_lm import hooks
from prompt_lookup.runners.mlx_lm.adapter import Adapter
from prompt_lookup.runners.mlx_lm.layers import StateLayer
from prompt_lookup.runners.mlx_lm.plain import PlainAdapter, leaves, rebuilt
from prompt_lookup.runners.mlx_lm.rows import PassOfOurs, ReplyRows, StateStandIn


@dataclass
class _KnownText:
    """What we know of the text in a cache, which does not say. It only serves to guess from."""

    start: int  # how many tokens came before these
    tokens: list[int]


_texts: WeakKeyDictionary[Any, _KnownText] = WeakKeyDictionary()  # by the cache's first leaf


def is_usual(model: Any, theirs: list[Any]) -> bool:
    """Whether it is as the model makes its own, and so not quantized, batched or cut to a size."""

    def kind(cache: Any) -> tuple[object, ...]:
        if type(cache) is caches.RotatingKVCache:
            return type(cache), cache.max_size, cache.keep
        if type(cache) is caches.ArraysCache:
            return type(cache), cache.left_padding is None, cache.lengths is None
        return (type(cache),)

    usual = caches.make_prompt_cache(model)
    return [*map(kind, leaves(theirs))] == [*map(kind, leaves(usual))]


class CallersCache:
    """A `Cache`. Its offset counts only the end of the text, which we know."""

    def __init__(self, layers: list[Any]) -> None:
        self.layers = layers
        self._leaves = list(leaves(layers))
        length = max(self._offsets(), default=0)
        known = _texts.get(self._leaves[0], _KnownText(0, []))
        tokens = known.tokens[: max(length - known.start, 0)]
        self.offset = len(tokens)
        self.text = _KnownText(length - self.offset, tokens)
        self._left_at: list[int] = []
        # Until a pass with guesses is kept: for each leaf, a way to show its first few rows.
        self._views: list[Callable[[int], None]] = []

    def _offsets(self) -> list[int]:
        return [cache.offset for cache in self._leaves if type(cache) is not caches.ArraysCache]

    @property
    def was_touched(self) -> bool:
        """Whether the caller has used it since our last token. Then the hidden rows are lost."""
        return _texts[self._leaves[0]] is not self.text or self._offsets() != self._left_at

    @property
    def nbytes(self) -> int:
        return sum(cache.nbytes for cache in self.layers)

    def reserve(self, length: int) -> None:
        """mlx-lm's caches grow as they need."""

    def truncate(self, length: int) -> None:
        raise TypeError("only its owner may shorten a prompt_cache")

    def feed(
        self, adapter: Adapter | PlainAdapter, tokens: Sequence[int], is_prompt: bool
    ) -> mx.array:
        if self._views and not self.was_touched:  # the last pass was not kept
            self.show(0)
        n = len(tokens)
        has_guesses = n > 1 and not is_prompt
        states: dict[int, StateLayer] = {}

        def stand_in(cache: Any) -> Any:
            if not (has_guesses and type(cache) is caches.ArraysCache):
                return cache
            states[id(cache)] = StateLayer(len(cache.cache), list(cache.cache))
            return StateStandIn([states[id(cache)]])

        rows = ReplyRows(slice(0, n), np.arange(n), None, [])
        with hooks.during(PassOfOurs(adapter.swaps, [rows], is_prompt, offset=0)):
            stand_ins = [rebuilt(layer, stand_in) for layer in self.layers]
            logits = adapter.inner(mx.array([list(tokens)]), cache=stand_ins)[0]
        self._views = [_view(x, n, states.get(id(x))) for x in self._leaves if has_guesses]
        self.show(1)
        if is_prompt and n > 1:
            mx.eval([layer.state for layer in self.layers])
            mx.clear_cache()
        return logits

    def show(self, n: int) -> None:
        """Make it hold the first `n` rows of the last pass, and no more."""
        for view in self._views:
            view(n)
        self._left_at = self._offsets()
        _texts[self._leaves[0]] = self.text

    def keep(self, rows: Sequence[int]) -> None:
        """Those are the rows that are shown."""
        self._views = []
        if self.offset // 256 != (self.offset + len(rows)) // 256:
            mx.clear_cache()
        self.offset += len(rows)


def _view(cache: Any, n_rows: int, state: StateLayer | None) -> Callable[[int], None]:
    """For a leaf that has just been fed `n_rows`, a function that shows only the first few."""
    if state:
        return lambda n: setattr(cache, "cache", list(state.after(n)))
    start = cache.offset - n_rows
    if type(cache) is caches.KVCache:
        return lambda n: setattr(cache, "offset", start + n)
    whole = cache.keys, cache.values  # after a pass of several rows, a ring is in the text's order

    def show_ring(n: int) -> None:
        shown = [x[:, :, : x.shape[2] - n_rows + n] for x in whole]
        if n == 0 and start >= cache.max_size:  # it has dropped the row that the next overwrites
            shown = [mx.pad(x, [(0, 0), (0, 0), (1, 0), (0, 0)]) for x in shown]
        mx.async_eval(shown)  # or no other thread could use them
        cache.keys, cache.values = shown
        cache.offset = start + n
        cache._idx = cache.keys.shape[2]

    return show_ring


class OnCallersCache:
    """A `Target` whose one cache is the caller's."""

    takes_drafts = True
    takes_trees = False

    def __init__(self, adapter: Adapter | PlainAdapter, layers: list[Any]) -> None:
        self._adapter = adapter
        self.cache = CallersCache(layers)
        self.args = adapter.args
        self.eos_ids = adapter.eos_ids
        self.prefill_step = adapter.prefill_step

    def make_cache(self) -> CallersCache:
        return self.cache

    def __call__(
        self,
        tokens: Sequence[int],
        cache: CallersCache,
        positions: np.ndarray | None = None,
        mask: np.ndarray | None = None,
        last_only: bool = False,
    ) -> mx.array:
        logits = cache.feed(self._adapter, tokens, is_prompt=last_only)
        return logits[-1:] if last_only else logits
