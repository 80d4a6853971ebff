"""Decode directly on a caller's `prompt_cache`, and leave it as mlx-lm would.

A pass writes its guesses into that cache too, so they must form a chain. Before the caller's code
runs, `show` hides every row whose token has not been yielded yet. Nothing is copied, and no
clean-up is needed at the end.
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
from prompt_lookup.runners.mlx_lm.rows import HookedPass, ReplyRows, StateStandIn


@dataclass
class _KnownText:
    """The tokens that we know to be in a cache. mlx-lm's caches do not record their tokens.

    The tokens are used only for drafting.
    """

    start: int  # the number of unknown tokens before `tokens`
    tokens: list[int]


_texts: WeakKeyDictionary[Any, _KnownText] = WeakKeyDictionary()  # by the cache's first leaf


def is_usual(model: Any, theirs: list[Any]) -> bool:
    """Return True if the cache is the model's default kind: not quantized, batched or capped."""

    def kind(cache: Any) -> tuple[object, ...]:
        if type(cache) is caches.RotatingKVCache:
            return type(cache), cache.max_size, cache.keep
        if type(cache) is caches.ArraysCache:
            return type(cache), cache.left_padding is None, cache.lengths is None
        return (type(cache),)

    usual = caches.make_prompt_cache(model)
    return [*map(kind, leaves(theirs))] == [*map(kind, leaves(usual))]


class CallersCache:
    """A caller's cache as a `Cache`. Its offset counts only the known tokens at the end."""

    def __init__(self, layers: list[Any]) -> None:
        self.layers = layers
        self._leaves = list(leaves(layers))
        length = max(self._offsets(), default=0)
        known = _texts.get(self._leaves[0], _KnownText(0, []))
        tokens = known.tokens[: max(length - known.start, 0)]
        self.offset = len(tokens)
        self.text = _KnownText(length - self.offset, tokens)
        self._left_at: list[int] = []
        # For each leaf cache, a function that exposes only the first few rows of the last pass. The
        # list is emptied when the pass is kept.
        self._views: list[Callable[[int], None]] = []

    def _offsets(self) -> list[int]:
        return [cache.offset for cache in self._leaves if type(cache) is not caches.ArraysCache]

    @property
    def was_touched(self) -> bool:
        """Whether the caller has used the cache since our last token, which discards the hidden
        rows.
        """
        return _texts[self._leaves[0]] is not self.text or self._offsets() != self._left_at

    @property
    def nbytes(self) -> int:
        return sum(cache.nbytes for cache in self.layers)

    def reserve(self, length: int) -> None:
        """Do nothing, because mlx-lm's caches grow by themselves."""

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
        with hooks.during(HookedPass(adapter.swaps, [rows], is_prompt, offset=0)):
            stand_ins = [rebuilt(layer, stand_in) for layer in self.layers]
            logits = adapter.inner(mx.array([list(tokens)]), cache=stand_ins)[0]
        self._views = [_view(x, n, states.get(id(x))) for x in self._leaves if has_guesses]
        self.show(1)
        if is_prompt and n > 1:
            mx.eval([layer.state for layer in self.layers])
            mx.clear_cache()
        return logits

    def show(self, n: int) -> None:
        """Make the cache hold only the first `n` rows of the last pass."""
        for view in self._views:
            view(n)
        self._left_at = self._offsets()
        _texts[self._leaves[0]] = self.text

    def keep(self, rows: Sequence[int]) -> None:
        """Finish the pass. `show` has already left exactly these rows in the cache."""
        self._views = []
        if self.offset // 256 != (self.offset + len(rows)) // 256:
            mx.clear_cache()
        self.offset += len(rows)


def _view(cache: Any, n_rows: int, state: StateLayer | None) -> Callable[[int], None]:
    """Return a function that exposes only the first few of the `n_rows` just fed to a cache."""
    if state:
        return lambda n: setattr(cache, "cache", list(state.after(n)))
    start = cache.offset - n_rows
    if type(cache) is caches.KVCache:
        return lambda n: setattr(cache, "offset", start + n)
    whole = cache.keys, cache.values  # a pass of several rows puts a ring buffer in text order

    def show_ring(n: int) -> None:
        shown = [x[:, :, : x.shape[2] - n_rows + n] for x in whole]
        # the ring has dropped the row that the next token overwrites
        if n == 0 and start >= cache.max_size:
            shown = [mx.pad(x, [(0, 0), (0, 0), (1, 0), (0, 0)]) for x in shown]
        mx.async_eval(shown)  # otherwise no other thread could use these arrays
        cache.keys, cache.values = shown
        cache.offset = start + n
        cache._idx = cache.keys.shape[2]

    return show_ring


class OnCallersCache:
    """A `Target` that always uses the caller's cache."""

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
