"""Adapt an mlx-lm model to the `Target` interface, with our caches and the hooks of hooks.py."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models import cache as caches

from prompt_lookup.runners.mlx_lm import hooks
from prompt_lookup.runners.mlx_lm.cache import CheckpointedCaches, LayerCaches
from prompt_lookup.runners.mlx_lm.layers import KeyLayer, StateLayer
from prompt_lookup.runners.mlx_lm.plain import PREFILL_STEP, ModelSizes, leaves, rebuilt
from prompt_lookup.runners.mlx_lm.rows import HookedPass, KeysStandIn, ReplyRows, StateStandIn
from prompt_lookup.runners.mlx_lm.swapping import Swaps
from prompt_lookup.runners.shared_cache import parts_of

_FEW_ROWS = 8  # the output head takes about as long for this many rows as for one


def _our_layer(cache: Any) -> KeyLayer | StateLayer:
    if type(cache) is caches.ArraysCache:
        return StateLayer(len(cache.cache))
    if type(cache) is caches.RotatingKVCache and not cache.keep:
        return KeyLayer(cache.max_size)
    if type(cache) is caches.KVCache:
        return KeyLayer(None)
    raise TypeError(f"its {type(cache).__name__} cannot be rewound")


class Adapter:
    """An mlx-lm model with our caches and hooks.

    It starts with every capability that its kind of model can have. check.py turns off those that
    give wrong results.
    """

    def __init__(self, model: Any, eos_ids: frozenset[int], args: ModelSizes) -> None:
        self.inner = model
        self.eos_ids = eos_ids
        self.args = args
        # empty, and used only for its layer structure
        self._theirs = caches.make_prompt_cache(model)
        layers = [_our_layer(cache) for cache in leaves(self._theirs)]
        self.is_recurrent = any(isinstance(layer, StateLayer) for layer in layers)
        self.needs_checkpoints = any(isinstance(x, StateLayer) or x.window for x in layers)
        self.prefill_step = PREFILL_STEP
        self.takes_drafts = self.shares_passes = True
        self.takes_trees = not self.is_recurrent  # each path would need its own recurrent state
        self.false_offset: int | None = None  # check.py sets this to give the model a wrong offset
        self.swaps = Swaps(model)
        hooks.install(self.swaps, model, self._recurrent_layers() if self.is_recurrent else [])

    def _recurrent_layers(self) -> list[Any]:
        def finder(cache: Any) -> Any:
            return (
                hooks.StateFinder(len(cache.cache)) if type(cache) is caches.ArraysCache else cache
            )

        probe = [rebuilt(cache, finder) for cache in caches.make_prompt_cache(self.inner)]
        with self.swaps.in_place():
            self.inner(mx.array([[0]]), cache=probe)  # lazy, so nothing is computed
        finders = [x for x in leaves(probe) if isinstance(x, hooks.StateFinder)]
        return [each.running[0] for each in finders if each.running]

    def make_cache(self) -> LayerCaches:
        kind = CheckpointedCaches if self.needs_checkpoints else LayerCaches
        return kind([_our_layer(cache) for cache in leaves(self._theirs)])

    def __call__(
        self,
        tokens: Sequence[int],
        cache: Any,
        positions: np.ndarray | None = None,
        mask: np.ndarray | None = None,
        last_only: bool = False,
    ) -> mx.array:
        if last_only and len(tokens) > _FEW_ROWS and cache.offset + len(tokens) == cache.reserved:
            # The prompt's last token is fed alone, as in mlx-lm. Nothing reads the logits of the
            # other tokens, so MLX computes only their cache entries.
            self._run(tokens[:-1], cache, None, None)
            cache.keep_early(len(tokens) - 1)
            tokens = tokens[-1:]
        logits = self._run(tokens, cache, positions, mask)
        return logits[-1:] if last_only else logits

    def _run(
        self,
        tokens: Sequence[int],
        cache: Any,
        positions: np.ndarray | None,
        mask: np.ndarray | None,
    ) -> mx.array:
        owners = []
        parts = []
        for own, rows in parts_of(cache):
            rows = slice(*rows.indices(len(tokens))[:2])
            n = rows.stop - rows.start
            own.is_in_prefill = mask is None
            if mask is None or positions is None or mask[rows, rows][-1].all():
                splits = own.splits(n) if mask is None else []
                parts.append(ReplyRows(rows, own.offset + np.arange(n), None, splits))
            else:
                parts.append(ReplyRows(rows, positions[rows], mask[rows, rows], []))
            owners.append(own)

        now = HookedPass(self.swaps, parts, mask is None, owners[0].offset)
        if len(parts) > 1 or parts[0].visible is not None:
            now.positions = mx.array(np.concatenate([part.positions for part in parts]), mx.int32)
            now.offset = self.false_offset or now.offset
        columns = zip(*(own.layers for own in owners), strict=True)

        def stand_in(theirs: Any) -> Any:
            layers: Any = list(next(columns))
            is_state = type(theirs) is caches.ArraysCache
            return StateStandIn(layers) if is_state else KeysStandIn(now, layers)

        stand_ins = [rebuilt(theirs, stand_in) for theirs in self._theirs]
        with hooks.during(now):
            logits = self.inner(mx.array([list(tokens)]), cache=stand_ins)[0]
        now.patches.clear()
        now.pairs.clear()  # MLX writes a buffer in place only if nothing else refers to it
        return logits
