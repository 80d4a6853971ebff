"""One forward pass for the rows of several replies, laid end to end.

Only attention needs to know whose a row is, and the model leaves attention to its cache. So a
batch is just one more cache, which hands each reply's rows to that reply's own cache.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import mlx.core as mx
import numpy as np

from prompt_lookup.decoder import Generation
from prompt_lookup.draft import Draft
from prompt_lookup.target import AttentionCache, Target


class SharedCache:
    offset = 0  # it is never used, because every row comes with its position

    def __init__(self, caches: Sequence[AttentionCache], sizes: Sequence[int]) -> None:
        """The first `sizes[0]` rows of the pass belong to the first cache, and so on."""
        self.caches, self.sizes = caches, sizes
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


def can_share(reply: Generation) -> bool:
    """A model of mlx-lm's, or of the user's, does its attention by itself, and so cannot."""
    return hasattr(reply.cache, "attend") and hasattr(reply.cache, "mask")


def run_together(
    model: Target, replies: Sequence[Generation], drafts: Sequence[Draft]
) -> list[Any]:
    """Each reply's logits, from a single pass."""
    inputs = [reply.inputs(draft) for reply, draft in zip(replies, drafts, strict=True)]
    tokens, caches, positions, masks = zip(*inputs, strict=True)
    shared = SharedCache(caches, [len(own) for own in tokens])
    visible = np.zeros((sum(shared.sizes),) * 2, bool)
    for rows, mask in zip(shared.rows, masks, strict=True):
        visible[rows, rows] = mask
    all_tokens = [token for own in tokens for token in own]
    logits = model(all_tokens, shared, np.concatenate(positions), visible)
    return [logits[rows] for rows in shared.rows]
