"""What the decoder needs of a model, which it calls the target. A model of your own can be one."""

from collections.abc import Sequence
from operator import index
from typing import Any, Protocol

import numpy as np

from prompt_lookup.core.errors import ContextFullError, InputError, not_ours


class Cache(Protocol):
    """What a model remembers of a text.

    To share a prefix, it is copied with `copy.deepcopy`. caches.py lists some optional
    methods, with which a cache can do that more cheaply, or be stored on disk.
    """

    @property
    def nbytes(self) -> int: ...

    @property
    def offset(self) -> int:
        """How many tokens are committed."""

    def reserve(self, length: int) -> None:
        """A hint that a prompt of this many tokens is coming."""

    def keep(self, rows: Sequence[int]) -> None:
        """Commit these rows of the last pass. A pass that is never kept leaves no trace."""

    def truncate(self, length: int) -> None:
        """Go back to `length` tokens, or to fewer if that is the nearest place possible."""


class AttentionCache(Cache, Protocol):
    """What our own Mistral needs besides: only its cache knows how the keys are laid out."""

    def mask(self, positions: np.ndarray, visible: np.ndarray, window: int | None) -> Any:
        """Where each row of a pass may look, in whatever form `attend` takes it."""

    def attend(self, layer: int, queries: Any, keys: Any, values: Any, mask: Any) -> Any:
        """Store the pass's keys and values, and return the attention of its queries over all."""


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
        """MLX or NumPy logits, (rows, V), or (1, V) with `last_only`."""


def check_model(model: object) -> None:
    if not hasattr(model, "eos_ids"):
        raise not_ours("model", model)


def checked_prompt(prompt: Sequence[int], model: Target) -> list[int]:
    """The prompt as a new list of plain integers. One that the model cannot run is refused."""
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
    """How many tokens two texts share at their start."""
    end = min(len(a), len(b))
    n = 0
    while n + 256 <= end and a[n : n + 256] == b[n : n + 256]:  # far quicker than one by one
        n += 256
    return next((i for i in range(n, end) if a[i] != b[i]), end)
