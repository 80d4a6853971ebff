"""The prior: an n-gram model of general text, stored as a tree of contexts.

Context 0 is empty. A context's children have one more token at the front, and are stored together,
sorted by that token. Each context lists its likeliest followers, already blended with those of the
shorter contexts (Kneser-Ney smoothing), so a lookup is one short walk with no arithmetic.
"""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np

LONGEST = 4  # the most tokens in a context
FOLLOWERS = 8  # the followers listed for each context
_DISCOUNT = 0.85  # subtracted from each count, and redistributed according to the shorter context
_LEAST_COUNT = {1: 1, 2: 1, 3: 2, 4: 2}  # by context length; rarer contexts are not worth storing
_MOST_READY = 2000  # contexts whose followers are cached as dictionaries, in about 1 MB


class Prior:
    def __init__(self, tables: Mapping[str, np.ndarray]) -> None:
        """`tables` is what `count_ngrams` returns."""
        # Indexing a memoryview returns Python numbers, and is much faster than indexing a NumPy
        # array.
        self._front, self._children, self._followers, self._probs = (
            tables[name].ravel().data for name in ("front", "children", "followers", "probs")
        )
        self._listed = lru_cache(_MOST_READY)(self._read)

    def after(self, path: Sequence[int]) -> dict[int, float]:
        """Return the likeliest followers of `path`, best first. Do not modify the shared result."""
        front = self._front
        children = self._children
        context = 0
        for token in path[: -LONGEST - 1 : -1]:
            end = children[context + 1]
            child = bisect_left(front, token, children[context], end)
            if child == end or front[child] != token:
                break
            context = child
        return self._listed(context)

    def _read(self, context: int) -> dict[int, float]:
        listed = slice(context * FOLLOWERS, (context + 1) * FOLLOWERS)
        return dict(zip(self._followers[listed], self._probs[listed], strict=False))


def count_ngrams(ids: np.ndarray) -> dict[str, np.ndarray]:
    """Build the tables for one long text, which must have at least `FOLLOWERS` different tokens."""
    ids = ids.astype(np.int64)
    V = int(ids.max()) + 1
    at = np.arange(LONGEST + 1, len(ids))
    # Each place's context, numbered among those of its length.
    context = np.zeros(len(at), np.int64)
    shorter = np.zeros(1, np.int64)  # for each context, the one without its first token
    fronts = [shorter]
    parents = []
    followers = []
    probs = []
    lower = None
    for n in range(LONGEST + 1):
        if n:
            keys = context * V + ids[at - n]
            _, inverse, counts = np.unique(keys, return_inverse=True, return_counts=True)
            common = counts[inverse] >= _LEAST_COUNT[n]
            at = at[common]
            keys, context = np.unique(keys[common], return_inverse=True)
            shorter = keys // V
            parents.append(shorter + sum(map(len, fronts[:-1])))
            fronts.append(keys % V)
        # A follower counts once for each different token before its context. A frequently repeated
        # phrase then affects only its own long contexts.
        seen = np.unique((context * V + ids[at]) * V + ids[at - n - 1]) // V
        lower = _blend(*np.unique(seen, return_counts=True), V, shorter, lower)
        followers.append(lower[2].astype(np.int32))
        probs.append(lower[3].astype(np.float32))
    front = np.concatenate(fronts)
    children = 1 + np.searchsorted(np.concatenate(parents), np.arange(len(front) + 1))
    return {
        "front": front.astype(np.int32),
        "children": children.astype(np.int32),
        "followers": np.concatenate(followers),
        "probs": np.concatenate(probs),
    }


_Level = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]


def _blend(
    pairs: np.ndarray, counts: np.ndarray, V: int, shorter: np.ndarray, lower: _Level | None
) -> _Level:
    """Smooth the counts of `context * V + follower` with the shorter contexts' probabilities.

    Return all pairs, their probabilities, and each context's best followers with their
    probabilities.
    """
    context, token = np.divmod(pairs, V)
    totals = np.bincount(context, counts, len(shorter))
    probs = (counts - _DISCOUNT) / totals[context]
    if lower:
        lower_pairs, lower_probs, listed, listed_probs = lower
        spare = _DISCOUNT * np.bincount(context, minlength=len(shorter)) / totals
        same = np.searchsorted(lower_pairs, shorter[context] * V + token)
        probs += spare[context] * lower_probs[same]
        # The shorter context's best followers are candidates too. Of duplicates, `unique` keeps the
        # first.
        inherited = np.arange(len(shorter))[:, None] * V + listed[shorter]
        pairs, first = np.unique(np.concatenate([pairs, inherited.ravel()]), return_index=True)
        probs = np.concatenate([probs, (spare[:, None] * listed_probs[shorter]).ravel()])
        probs = probs[first]
        context, token = np.divmod(pairs, V)
    order = np.argsort(context - probs / 2, kind="stable")  # by context, then the best first
    best = order[np.searchsorted(context, np.arange(len(shorter)))[:, None] + np.arange(FOLLOWERS)]
    return pairs, probs, token[best], probs[best]
