"""Run a model on mlx-lm's own caches, with no hooks in its layers. This works for any model."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy, deepcopy
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models import cache as caches

from prompt_lookup.runners.mlx_lm.swapping import Swaps

PREFILL_STEP = 2048  # the same as mlx-lm's


@dataclass(frozen=True)
class ModelSizes:
    vocab_size: int
    max_position_embeddings: int


def vocab_size_of(model: Any) -> int:
    with Swaps(model).in_place():
        logits = model(mx.array([[0]]), cache=caches.make_prompt_cache(model))
    return logits.shape[-1]  # the logits are lazy, so nothing is computed


def leaves(layers: Sequence[Any]) -> Iterator[Any]:
    """Yield mlx-lm's individual caches. One layer may have several in a `CacheList`."""
    for cache in layers:
        yield from leaves(cache.caches) if type(cache) is caches.CacheList else [cache]


def rebuilt(cache: Any, leaf: Callable[[Any], Any]) -> Any:
    """Return one layer's cache, with each leaf cache `x` replaced by `leaf(x)`."""
    if type(cache) is caches.CacheList:
        return caches.CacheList(*(rebuilt(inner, leaf) for inner in cache.caches))
    return leaf(cache)


def can_trim(layers: Sequence[Any]) -> bool:
    """Return True if the caches can be trimmed at any length.

    Other kinds of cache claim to be trimmable, but only until their window is full.
    """
    return all(type(cache) is caches.KVCache for cache in leaves(layers))


class MlxLmCaches:
    def __init__(self, model: Any) -> None:
        self._model = model
        self.layers = caches.make_prompt_cache(model)
        self.offset = self.reserved = 0
        self.fed = 0  # the tokens in `layers`; more than `offset` if some rows were not kept

    def reserve(self, length: int) -> None:
        self.reserved = length

    def keep(self, rows: Sequence[int]) -> None:
        """Keep a chain of rows. The rejected rows are trimmed before the next pass."""
        start = self.offset
        self.offset += len(rows)
        if self.offset <= self.reserved:
            mx.eval([cache.state for cache in self.layers if cache is not None])
        if self.offset <= self.reserved or start // 256 != self.offset // 256:
            mx.clear_cache()

    def nearest(self, length: int) -> int:
        return length if length == self.fed or can_trim(self.layers) else 0

    def truncate(self, length: int) -> None:
        if not (length := self.nearest(length)):
            self.layers = caches.make_prompt_cache(self._model)
        elif length < self.fed:
            caches.trim_prompt_cache(self.layers, self.fed - length)
        self.offset = self.fed = length

    @property
    def nbytes(self) -> int:
        return sum(cache.nbytes for cache in self.layers if cache is not None)

    def __deepcopy__(self, memo: dict[int, Any]) -> "MlxLmCaches":
        twin = copy(self)
        twin.layers = deepcopy(self.layers, memo)
        return twin


class MlxLmKVCaches(MlxLmCaches):
    """mlx-lm caches that all hold every token's keys and values, and so can be stored in pieces."""

    def export(self, start: int, end: int) -> list[mx.array]:
        pairs = ((cache.keys, cache.values) for cache in leaves(self.layers))
        return [x[:, :, start:end] for pair in pairs for x in pair]

    def restore(self, arrays: list[mx.array], n_tokens: int) -> None:
        for i, cache in enumerate(leaves(self.layers) if n_tokens else ()):
            mx.eval(cache.update_and_fetch(arrays[2 * i], arrays[2 * i + 1]))
        self.offset = self.fed = self.offset + n_tokens


class PlainAdapter:
    """Runs an mlx-lm model with no drafts, one token in each pass."""

    takes_drafts = takes_trees = shares_passes = needs_checkpoints = False
    prefill_step = PREFILL_STEP

    def __init__(self, model: Any, eos_ids: frozenset[int], args: ModelSizes) -> None:
        self.inner = model
        self.eos_ids = eos_ids
        self.args = args
        self.swaps = Swaps(model)

    def make_cache(self) -> MlxLmCaches:
        return MlxLmCaches(self.inner)

    def __call__(
        self,
        tokens: Sequence[int],
        cache: MlxLmCaches,
        positions: np.ndarray | None = None,
        mask: np.ndarray | None = None,
        last_only: bool = False,
    ) -> mx.array:
        if cache.fed > cache.offset and self.takes_drafts:
            cache.truncate(cache.offset)
        cache.fed += len(tokens)
        with self.swaps.in_place():
            # The prompt's last token is fed alone, so that the output head does not run on the
            # whole chunk.
            if last_only and len(tokens) > 1 and cache.offset + len(tokens) >= cache.reserved:
                self.inner(mx.array([list(tokens[:-1])]), cache=cache.layers)
                tokens = tokens[-1:]
            logits = self.inner(mx.array([list(tokens)]), cache=cache.layers)[0]
        return logits[-1:] if last_only else logits


class ChainAdapter(PlainAdapter):
    """Verifies a chain of guesses on trimmable caches, as mlx-lm does with a draft model."""

    takes_drafts = True

    def make_cache(self) -> MlxLmKVCaches:
        return MlxLmKVCaches(self.inner)
