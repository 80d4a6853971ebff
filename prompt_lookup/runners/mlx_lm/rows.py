"""One pass through an mlx-lm model: which reply each row belongs to, and stand-ins for its caches.

The model asks its caches for a mask and for the keys, so the stand-ins control what each row sees.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from mlx_lm.models import cache as caches

from prompt_lookup.runners.mlx_lm.layers import KeyLayer, StateLayer
from prompt_lookup.runners.mlx_lm.swapping import Swaps

_QUERY_BLOCK = 512  # a sliding-window layer processes a long chunk in blocks of this many rows


@dataclass
class ReplyRows:
    """One reply's rows in a pass."""

    rows: slice
    positions: np.ndarray
    visible: np.ndarray | None  # which of these rows each row sees; None for a chain
    splits: list[int]  # the row counts after which a recurrent state is saved


class Patch(NamedTuple):
    """A rectangle of an attention mask. Nothing outside a mask's patches is attended to."""

    part: int
    queries: slice  # indices into all rows of the pass
    keys: slice  # indices into the keys of that part
    mask: Any


@dataclass
class HookedPass:
    swaps: Swaps
    parts: list[ReplyRows]
    is_prefill: bool
    offset: int  # given to the model; it must have no effect in a tree or a shared pass
    positions: mx.array | None = None  # None if the rows form one chain that starts at `offset`
    # hooks.py looks these up by the id of the array that the model was given. Each entry keeps its
    # array alive.
    patches: dict[int, tuple[mx.array, list[Patch]]] = field(default_factory=dict)
    pairs: dict[int, tuple[mx.array, mx.array, list[Any]]] = field(default_factory=dict)


class KeysStandIn(caches.KVCache):
    """The keys of one layer, for all replies in the pass, laid end to end."""

    def __init__(self, now: HookedPass, layers: list[KeyLayer]) -> None:
        super().__init__()
        self._now = now
        self._layers = layers
        self.offset = now.offset
        if layers[0].window:
            self.max_size = layers[0].window

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        self.offset += keys.shape[2]
        if len(self._layers) == 1:
            pairs = [self._layers[0].update(keys, values)]
            self.keys, self.values = pairs[0]
        else:
            pairs = [
                layer.update(keys[:, :, part.rows], values[:, :, part.rows])
                for layer, part in zip(self._layers, self._now.parts, strict=True)
            ]
            # MLX computes these arrays only if the model implements attention itself.
            self.keys, self.values = (mx.concatenate([x[i] for x in pairs], 2) for i in (0, 1))
        self._now.pairs[id(self.keys)] = self.keys, self.values, pairs
        return self.keys, self.values

    def keys_and_values(self) -> tuple[mx.array, mx.array]:
        return self.keys, self.values

    def make_mask(self, N: int, window_size: int | None = None, return_array: bool = False) -> Any:
        own = self._layers[0].window
        window = window_size or own
        if window and own and not self._now.is_prefill:  # as when mlx-lm feeds one row at a time
            window = min(window, own)
        both = list(zip(self._layers, self._now.parts, strict=True))
        if len(both) == 1:
            mask = _mask(*both[0], window, return_array and N > 1)
            if window and N > _QUERY_BLOCK and isinstance(mask, mx.array):
                self._now.patches[id(mask)] = mask, _window_patches(mask, window)
            return mask

        blocks = [_mask(layer, part, window, True) for layer, part in both]
        ends = np.cumsum([0, *(block.shape[1] for block in blocks)]).tolist()
        padding = [[(0, 0), (ends[i], ends[-1] - ends[i + 1])] for i in range(len(blocks))]
        mask = mx.concatenate(
            [mx.pad(x, around) for x, around in zip(blocks, padding, strict=True)]
        )
        patches = [
            Patch(i, part.rows, slice(None), _mask(layer, part, window, False))
            for i, (layer, part) in enumerate(both)
        ]
        self._now.patches[id(mask)] = mask, patches
        return mask


def _mask(layer: KeyLayer, part: ReplyRows, window: int | None, as_array: bool) -> Any:
    """Return the mask for one reply's rows, over the keys that `layer.update` will return."""
    L = len(part.positions)
    first = layer.oldest_seen(layer.length)
    slides = window is not None and part.positions.max() - first >= window
    if part.visible is None and not (slides or as_array):
        return "causal" if L > 1 else None
    own = mx.tri(L, L, 0, mx.bool_) if part.visible is None else mx.array(part.visible)
    mask = mx.concatenate([mx.ones((L, layer.length - first), mx.bool_), own], axis=1)
    if window and slides:
        positions = mx.array(part.positions, mx.int32)
        columns = mx.concatenate([mx.arange(first, layer.length), positions])
        mask &= columns > positions[:, None] - window
    return mask


def _window_patches(mask: mx.array, window: int) -> list[Patch]:
    L = mask.shape[0]
    cached = mask.shape[1] - mask.shape[0]
    patches = []
    for start in range(0, L, _QUERY_BLOCK):
        queries = slice(start, min(start + _QUERY_BLOCK, L))
        keys = slice(max(cached + start - window + 1, 0), cached + queries.stop)
        patches.append(Patch(0, queries, keys, mask[queries, keys]))
    return patches


class StateStandIn(caches.ArraysCache):
    """The states of one recurrent layer. hooks.py runs the layer on each reply's state in turn."""

    def __init__(self, layers: list[StateLayer]) -> None:
        super().__init__(layers[0].size)
        self.layers = layers

    def __setitem__(self, index: int, value: Any) -> None:
        raise TypeError("a recurrent state was changed outside of the layer that we had found")
