"""What the decoder needs of a model, which it calls the target. A model of your own can be one."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import index
from time import perf_counter
from typing import Any, Protocol

import mlx.core as mx
import numpy as np

from prompt_lookup.errors import ContextFullError, InputError


class Cache(Protocol):
    """What a model remembers of a text. To fork a reply, it is copied with `copy.deepcopy`."""

    @property
    def nbytes(self) -> int: ...

    @property
    def offset(self) -> int:
        """How many tokens are committed."""

    def reserve(self, length: int) -> None:
        """A hint that this many tokens are coming."""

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


@dataclass
class Likeliest:
    """For each row of a pass, its few likeliest tokens and their probabilities, the best first."""

    tokens: list[list[int]]
    chances: list[list[float]]
    seconds: float  # what finding them cost the host


@dataclass
class Logits:
    """A pass's logits. They stay on the device, and only each row's best token is read at once."""

    _values: Any
    best: list[int]
    finite: bool  # false if any logit is NaN, or has overflowed
    likeliest: Likeliest | None = None  # if the drafter asked for them

    def require_finite(self) -> None:
        if not self.finite:
            raise InputError(
                "the model's logits are not finite, so it overflowed or its weights are damaged; "
                "try --dtype bfloat16 or float32"
            )

    def row(self, i: int) -> np.ndarray:
        return to_numpy(self._values[i])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        self._values = to_numpy(self._values)
        return np.array(self._values, dtype, copy=copy)


def wait_for(values: Any, n_likeliest: int = 0) -> Logits:
    """Wait until the device has computed a pass's logits. It is the only wait in a pass.

    A drafter that learns from every row asks for the `n_likeliest` tokens of each as well.
    """
    best, highest = values.argmax(axis=-1), values.max(axis=-1)
    began = perf_counter()
    found = _find_likeliest(values, n_likeliest) if n_likeliest else ()
    seconds = perf_counter() - began
    mx.eval(best, highest, found)
    finite = bool(np.isfinite(highest.tolist()).all())  # a NaN anywhere makes the maximum NaN
    likeliest = Likeliest(found[0].tolist(), found[1].tolist(), seconds) if found else None
    return Logits(values, best.tolist(), finite, likeliest if finite else None)


@np.errstate(all="ignore")  # logits that are not finite are reported later
def _find_likeliest(values: Any, n: int) -> tuple[Any, ...]:
    """Each row's `n` likeliest tokens and their probabilities, near enough for guessing.

    Sorting a whole vocabulary is slow even on a GPU. So it is dealt into groups of up to 32, and
    only each group's best token competes. Two likely tokens seldom fall into the same group.
    """
    xp: Any = mx if isinstance(values, mx.array) else np
    rows, vocab_size = values.shape
    size = min(max(vocab_size // 512, 1), 32)
    n_groups = vocab_size // size
    groups = values[:, : size * n_groups].reshape(rows, size, n_groups)
    highest = groups.max(axis=1).astype(xp.float32)
    weights = xp.exp(highest - highest.max(axis=1, keepdims=True))

    row = xp.arange(rows)[:, None]
    chosen = xp.argpartition(-highest, min(n, n_groups) - 1, axis=1)[:, :n]
    chosen = chosen[row, xp.argsort(-highest[row, chosen], axis=1)]
    members = groups.swapaxes(1, 2)[row, chosen].argmax(axis=2)
    return members * n_groups + chosen, weights[row, chosen] / weights.sum(axis=1, keepdims=True)


def to_numpy(values: Any) -> np.ndarray:
    """As float32."""
    if isinstance(values, mx.array):
        values = values.astype(mx.float32)
        mx.eval(values)  # NumPy would evaluate it too, but would swallow an error
    return np.asarray(values, np.float32)


def checked_prompt(prompt: Sequence[int], model: Target) -> list[int]:
    """The prompt as a new list of plain integers. One that the model cannot run is refused."""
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
    end, n = min(len(a), len(b)), 0
    while n + 256 <= end and a[n : n + 256] == b[n : n + 256]:  # far quicker than one by one
        n += 256
    return next((i for i in range(n, end) if a[i] != b[i]), end)
