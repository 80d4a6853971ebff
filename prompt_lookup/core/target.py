"""The interface that the decoder needs from the target model. Your own model can implement it."""

from collections.abc import Sequence
from operator import index
from typing import Any, Protocol

import numpy as np

from prompt_lookup.core.errors import ContextFullError, InputError, foreign_object_error


class Cache(Protocol):
    """A model's state for one text, usually its KV cache.

    To share a prefix, the cache is copied with `copy.deepcopy`. caches.py lists some optional
    methods, with which a cache can do that more cheaply, or be stored on disk.
    """

    @property
    def nbytes(self) -> int: ...

    @property
    def offset(self) -> int:
        """The number of committed tokens."""

    def reserve(self, length: int) -> None:
        """Prepare for a prompt of this many tokens. This is only a hint, and may be ignored."""

    def keep(self, rows: Sequence[int]) -> None:
        """Commit these rows of the last pass. A pass without a call to `keep` has no effect."""

    def truncate(self, length: int) -> None:
        """Rewind to `length` tokens, or to the nearest shorter length that is possible."""


class AttentionCache(Cache, Protocol):
    """The extra methods that model.py needs, because only the cache knows how keys are stored."""

    def mask(self, positions: np.ndarray, visible: np.ndarray, window: int | None) -> Any:
        """Return the attention mask of a pass, in whatever form `attend` takes."""

    def attend(self, layer: int, queries: Any, keys: Any, values: Any, mask: Any) -> Any:
        """Store the pass's keys and values, and return its queries' attention over the text."""


class Sizes(Protocol):
    @property
    def vocab_size(self) -> int: ...

    @property
    def max_position_embeddings(self) -> int: ...


class Target(Protocol):
    eos_ids: frozenset[int]
    prefill_step: int  # the most rows of a prompt in one pass
    takes_drafts: bool  # false if its cache cannot drop a rejected row
    takes_trees: bool  # false if it ignores `positions` and `mask`, so rows must form a chain

    @property
    def args(self) -> Sizes: ...

    def make_cache(self) -> Cache: ...

    def __call__(
        self,
        tokens: Sequence[int],
        cache: Any,
        positions: np.ndarray | None = None,
        mask: np.ndarray | None = None,
        last_only: bool = False,
    ) -> Any:
        """Run one pass. Return MLX or NumPy logits, (rows, V), or (1, V) with `last_only`."""


def check_model(model: object) -> None:
    if not hasattr(model, "eos_ids"):
        raise foreign_object_error("model", model)


def checked_prompt(prompt: Sequence[int], model: Target) -> list[int]:
    """Return the prompt as a new list of integers, or raise if the model cannot run it."""
    check_model(model)
    try:
        ids = [*map(index, prompt.tolist() if hasattr(prompt, "tolist") else prompt)]
    except TypeError:
        raise InputError("the prompt is not a list of ids; encode it first") from None
    context = model.args.max_position_embeddings
    if not ids:
        raise InputError("the prompt is empty; give it some text")
    if len(ids) >= context:
        raise ContextFullError(f"{len(ids):,}", context)
    if not 0 <= min(ids) <= max(ids) < model.args.vocab_size:
        raise InputError("the prompt has ids that the model lacks; use the model's own tokenizer")
    return ids


def common_prefix(a: Sequence[int], b: Sequence[int]) -> int:
    """Return the length of the common prefix of two token sequences."""
    end = min(len(a), len(b))
    n = 0
    while n + 256 <= end and a[n : n + 256] == b[n : n + 256]:  # comparing slices is much faster
        n += 256
    return next((i for i in range(n, end) if a[i] != b[i]), end)
