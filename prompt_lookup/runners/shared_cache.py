"""Run one forward pass for the concatenated rows of several replies.

Only attention needs to know which reply a row belongs to, and the model delegates attention to its
cache. So a batch is just another cache, which passes each reply's rows to that reply's own cache.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from prompt_lookup.core.target import Cache, Target


class Rows(NamedTuple):
    """One reply's part of a pass. The fields are the arguments of a `Target` call."""

    tokens: list[int]
    cache: Cache
    positions: np.ndarray
    mask: np.ndarray


def run_together(model: Target, parts: Sequence[Rows]) -> list[Any]:
    """Start one pass for all the parts, and return the logits of each."""
    if len(parts) == 1:
        return [model(*parts[0])]
    shared = SharedCache([part.cache for part in parts], [len(part.tokens) for part in parts])
    tokens = [token for part in parts for token in part.tokens]
    visible = np.zeros((len(tokens), len(tokens)), bool)
    for rows, part in zip(shared.rows, parts, strict=True):
        visible[rows, rows] = part.mask
    values = model(tokens, shared, np.concatenate([part.positions for part in parts]), visible)
    return [values[rows] for rows in shared.rows]


class SharedCache:
    offset = 0  # unused, because every row comes with its position

    def __init__(self, caches: Sequence[Any], sizes: Sequence[int]) -> None:
        """The first `sizes[0]` rows of the pass belong to the first cache, and so on."""
        self.caches = caches
        self.sizes = sizes
        self.rows = [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]

    def mask(self, positions: np.ndarray, visible: np.ndarray, window: int | None) -> list[Any]:
        return [
            cache.mask(positions[rows], visible[rows, rows], window)
            for cache, rows in zip(self.caches, self.rows, strict=True)
        ]

    def attend(self, layer: int, queries: Any, keys: Any, values: Any, masks: list[Any]) -> Any:
        outputs = [
            cache.attend(layer, queries[rows], keys[rows], values[rows], mask)
            for cache, rows, mask in zip(self.caches, self.rows, masks, strict=True)
        ]
        return mx.concatenate(outputs) if isinstance(queries, mx.array) else np.concatenate(outputs)


def parts_of(cache: Any) -> list[tuple[Any, slice]]:
    """Return each reply's cache with its rows in the pass. A reply that runs alone has all rows."""
    if isinstance(cache, SharedCache):
        return list(zip(cache.caches, cache.rows, strict=True))
    return [(cache, slice(None))]
