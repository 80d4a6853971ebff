"""The slow way, which is always right: mlx-lm's own caches, and one token in each pass."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models import cache as caches

PREFILL_STEP = 2048  # as mlx-lm's


@dataclass(frozen=True)
class ModelSizes:
    vocab_size: int
    max_position_embeddings: int


class TheirCaches:
    def __init__(self, model: Any) -> None:
        self._model = model
        self.layers = caches.make_prompt_cache(model)
        self.offset = self.reserved = 0
        self.fed = 0  # the tokens in `layers`; more than `offset` if the last pass was not kept

    def reserve(self, length: int) -> None:
        self.reserved = length

    def keep(self, rows: Sequence[int]) -> None:
        """There are no guesses, so all rows are kept."""
        self.offset += len(rows)
        if self.offset <= self.reserved:
            mx.eval([cache.state for cache in self.layers if cache is not None])
            mx.clear_cache()

    def nearest(self, length: int) -> int:
        can_trim = all(type(cache) is caches.KVCache for cache in self.layers)
        return length if can_trim or length == self.fed else 0

    def truncate(self, length: int) -> None:
        if not (length := self.nearest(length)):
            self.layers = caches.make_prompt_cache(self._model)
        elif length < self.fed:
            caches.trim_prompt_cache(self.layers, self.fed - length)
        self.offset = self.fed = length

    @property
    def nbytes(self) -> int:
        return sum(cache.nbytes for cache in self.layers if cache is not None)

    def __deepcopy__(self, memo: dict[int, Any]) -> "TheirCaches":
        twin = TheirCaches(self._model)
        twin.layers = deepcopy(self.layers, memo)
        twin.offset = self.offset
        twin.fed = self.fed
        return twin


class PlainAdapter:
    takes_drafts = takes_trees = shares_passes = needs_checkpoints = False
    prefill_step = PREFILL_STEP

    def __init__(self, model: Any, eos_ids: frozenset[int], args: ModelSizes) -> None:
        self.inner = model
        self.eos_ids = eos_ids
        self.args = args

    def make_cache(self) -> TheirCaches:
        return TheirCaches(self.inner)

    def __call__(
        self,
        tokens: Sequence[int],
        cache: TheirCaches,
        positions: np.ndarray | None = None,
        mask: np.ndarray | None = None,
        last_only: bool = False,
    ) -> mx.array:
        cache.fed += len(tokens)
        # A prompt's last token goes in alone, or the head would run on all the rows of its chunk.
        if last_only and len(tokens) > 1 and cache.offset + len(tokens) >= cache.reserved:
            self.inner(mx.array([list(tokens[:-1])]), cache=cache.layers)
            tokens = tokens[-1:]
        logits = self.inner(mx.array([list(tokens)]), cache=cache.layers)[0]
        return logits[-1:] if last_only else logits
