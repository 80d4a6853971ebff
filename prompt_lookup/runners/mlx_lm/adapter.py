"""Any model that mlx-lm loads, as a target for our decoder.

Its models take no position for each row, so they check chains and not trees. What remains is to
drop rejected rows, which each kind of cache needs done in its own way:

- A plain one is trimmed.
- A rotating one has overwritten what a rewind needs. We keep every row, and mask the window.
- A recurrent state cannot be trimmed. We go back to the state before the pass, and the tokens that
  were kept lead the next pass.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from copy import copy, deepcopy
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from prompt_lookup.errors import require

require("a model of mlx-lm's", "mlx-lm", "mlx_lm")

from mlx_lm.models import cache as caches  # noqa: E402

_MOST_OWED = 8  # kept tokens that may wait to be fed again; more get a pass of their own
_UNSTATED_CONTEXT = 2**20
_CONTEXT_KEYS = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "max_sequence_length",
    "seq_length",
    "max_context_length",
    "model_max_length",
    "n_ctx",
)
_log = logging.getLogger(__name__)


class _Windowed(caches.KVCache):
    def __init__(self, window: int) -> None:
        super().__init__()
        self.max_size = window

    def make_mask(self, N: int, window_size: int | None = None, return_array: bool = False) -> Any:
        window = min(window_size or self.max_size, self.max_size)
        slides = self.offset + N > window
        return super().make_mask(
            N, window_size=window if slides else None, return_array=return_array
        )


def _unrotated(cache: Any) -> Any:
    if type(cache) is caches.CacheList:
        return caches.CacheList(*map(_unrotated, cache.caches))
    if type(cache) is caches.RotatingKVCache and not cache.keep:
        return _Windowed(cache.max_size)
    return cache


def _leaves(layers: Sequence[Any]) -> Iterator[Any]:
    for cache in layers:
        yield from _leaves(cache.caches) if type(cache) is caches.CacheList else [cache]


class _LayerCaches:
    def __init__(self, model: Any, rewinds: bool) -> None:
        self._model, self._rewinds = model, rewinds
        self._reset()

    def _reset(self) -> None:
        self._layers = caches.make_prompt_cache(self._model)
        if self._rewinds:
            self._layers = [_unrotated(cache) for cache in self._layers]
        leaves = list(_leaves(self._layers))
        self._plain = [cache for cache in leaves if isinstance(cache, caches.KVCache)]
        self._states = [cache for cache in leaves if isinstance(cache, caches.ArraysCache)]
        self.offset = 0
        self._owed: list[int] = []  # committed, but not in the layers
        self._fed: list[int] = []  # in the layers, but not committed
        self._before: list[list[Any]] = []  # the states before those

    def feed(self, tokens: Sequence[int], last_only: bool) -> mx.array:
        self._undo()
        if len(self._owed) > _MOST_OWED:
            self._model(mx.array([self._owed]), cache=self._layers)
            self._owed = []
        # A new handle on each state, since a layer may assign into the array that it holds.
        self._before = [[x if x is None else x[...] for x in s.cache] for s in self._states]
        fed = self._fed = [*self._owed, *tokens]
        if last_only and len(fed) > 1:  # apart, or the head would run on every row of a prompt
            self._model(mx.array([fed[:-1]]), cache=self._layers)
            fed = tokens = fed[-1:]
        return self._model(mx.array([fed]), cache=self._layers)[0, -len(tokens) :]

    def _undo(self) -> None:
        if self._fed:
            for cache in self._plain:
                cache.trim(len(self._fed))
            for state, before in zip(self._states, self._before, strict=True):
                state.cache = before
        self._fed = []

    def keep(self, rows: Sequence[int]) -> None:
        kept = self._fed[: len(self._owed) + len(rows)]
        rejected, self._owed = len(self._fed) - len(kept), []
        if rejected and self._states:
            self._undo()
            self._owed = kept
        elif rejected:
            for cache in self._plain:
                cache.trim(rejected)
        self._fed, self._before = [], []
        mx.eval([cache.state for cache in self._layers if cache is not None and not cache.empty()])
        if self.offset // 256 != (self.offset + len(rows)) // 256:
            mx.clear_cache()
        self.offset += len(rows)

    def truncate(self, length: int) -> None:
        if length < self.offset and (self._states or not self._rewinds):
            self._reset()
            return
        for cache in self._plain if length < self.offset else ():
            cache.trim(self.offset - length)
        self.offset = length

    @property
    def nbytes(self) -> int:
        return sum(cache.nbytes for cache in self._layers if cache is not None)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_LayerCaches":
        memo[id(self._model)], twin = self._model, copy(self)
        vars(twin).update(deepcopy(vars(self), memo))
        return twin

    def reserve(self, length: int) -> None:
        """mlx-lm's caches size themselves."""


@dataclass(frozen=True)
class _ModelSizes:
    vocab_size: int
    max_position_embeddings: int


def _context_in(config: Any) -> int | None:
    """Families have their own names for it, and some keep it among the text model's settings."""
    if not isinstance(config, Mapping):
        return None
    for inner in ("text_config", "llm_config", "language_config"):
        if found := _context_in(config.get(inner)):
            return found
    stated = (config.get(key) for key in _CONTEXT_KEYS)
    context = next((n for n in stated if isinstance(n, int) and n > 1), None)
    rope = config.get("rope_scaling") or config.get("rope_parameters")
    if (
        context
        and isinstance(rope, Mapping)
        and "yarn" in (rope.get("rope_type"), rope.get("type"))
    ):
        original = rope.get("original_max_position_embeddings") or context
        context = max(context, int((rope.get("factor") or 1) * original))
    return context


class Adapter:
    takes_trees = False
    prefill_step = 512

    def __init__(
        self, model: Any, eos_ids: frozenset[int], config: Mapping[str, Any] | None = None
    ) -> None:
        self.inner, self.eos_ids = model, eos_ids
        layers = caches.make_prompt_cache(model)
        known = caches.KVCache, caches.ArraysCache, _Windowed
        leaves = _leaves([_unrotated(cache) for cache in layers])
        strange = {type(cache).__name__ for cache in leaves if type(cache) not in known}
        self.takes_drafts = not strange
        if strange:
            _log.warning(f"This model's {min(strange)} cannot be rewound, so decoding is plain.")

        stated = [config or {}, *(getattr(part, "args", None) for part in model.modules())]
        contexts = (_context_in(getattr(args, "__dict__", args)) for args in stated)
        vocab_size = model(mx.array([[0]]), cache=layers).shape[-1]  # lazy, so nothing is computed
        self.args = _ModelSizes(vocab_size, next(filter(None, contexts), _UNSTATED_CONTEXT))
        # Only the thread that made a lazy array can evaluate it. Some, such as RoPE's tables, are
        # not among the parameters.
        for part in model.modules():
            mx.eval([x for name, x in part.items() if name[0] == "_"], list(vars(part).values()))

    def make_cache(self) -> _LayerCaches:
        return _LayerCaches(self.inner, self.takes_drafts)

    def __call__(
        self,
        tokens: Sequence[int],
        cache: _LayerCaches,
        positions: np.ndarray | None = None,
        mask: np.ndarray | None = None,
        last_only: bool = False,
    ) -> mx.array:
        return cache.feed(tokens, last_only)
