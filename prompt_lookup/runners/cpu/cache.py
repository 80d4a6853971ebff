"""A KV cache that stores keys and values in panels, for kernels/attention.py."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from prompt_lookup.runners.cpu.compiled import aligned, run, task
from prompt_lookup.runners.cpu.formats import END, FIRST, FORK, KEYS, PANEL, SLOTS
from prompt_lookup.runners.cpu.pool import Pool

_GROWTH = 256  # spare slots in a new buffer
_MOST = KEYS.tile_rows
_WRITE = task("attention", "write")
_CLOSE_GAPS = task("attention", "close_gaps")
_ATTEND = task("attention", "attend")


class PanelCache:
    """The KV cache of the CPU kernels. A slot holds the keys and values of one token.

    Keys have the shape (H, slots / PANEL, D, PANEL), and values (H, D / PANEL, slots, PANEL).
    """

    def __init__(self, pool: Pool, n_layers: int) -> None:
        self._pool = pool
        self.offset = self._length = 0
        self._buffers: list[Any] = [None] * n_layers

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for buffers in self._buffers for x in buffers or ())

    def __deepcopy__(self, memo: object) -> "PanelCache":
        """Copy into aligned buffers, because NumPy's copies would not start on a cache line."""
        return self.prefix(self.offset, self.offset)

    def prefix(self, length: int, room: int) -> "PanelCache":
        copy = PanelCache(self._pool, len(self._buffers))
        copy.reserve(room)
        copy.offset = length
        for layer, old in enumerate(self._buffers):
            if old:
                H, _, D, _ = old[0].shape
                copy._buffers[layer] = copy._grown(old, 0, H, D)  # noqa: SLF001
        return copy

    def reserve(self, length: int) -> None:
        self._length = length

    def update(self, layer: int, keys: Any, values: Any) -> Any:
        buffers = self._buffers[layer]
        if buffers is None or buffers[1].shape[2] < self.offset + len(keys):
            buffers = self._buffers[layer] = self._grown(buffers, *keys.shape)
        sizes = *keys.shape, buffers[1].shape[2], self.offset
        run((*buffers, keys, values), (self._pool.address, _WRITE, 1, *sizes))
        return buffers

    def export(self, start: int, end: int) -> list[mx.array]:
        """Return each layer's keys and then its values, in the form that `update` takes."""
        arrays = []
        for keys, values in self._buffers:
            H, _, D, _ = keys.shape
            keys = keys[:, start // PANEL : -(-end // PANEL)].transpose(1, 3, 0, 2)
            values = values[:, :, start:end].transpose(2, 0, 1, 3)
            arrays.append(keys.reshape(-1, H, D)[start % PANEL :][: end - start])
            arrays.append(values.reshape(end - start, H, -1)[..., :D])
        return [mx.array(np.ascontiguousarray(x)) for x in arrays]

    def restore(self, arrays: list[mx.array], n_tokens: int) -> None:
        for layer in range(len(self._buffers)):
            pair = arrays[2 * layer : 2 * layer + 2]
            self.update(layer, *(np.ascontiguousarray(x, np.float32) for x in pair))
        self.offset += n_tokens

    def mask(self, positions: np.ndarray, visible: np.ndarray, window: int | None) -> np.ndarray:
        """Return a table of where each row finds its keys, which `attend` uses as its mask."""
        S = self.offset
        L = len(positions)
        table = np.empty((L, SLOTS + L), np.int64)
        table[:, END] = S + visible.sum(axis=1)
        table[:, FIRST] = np.maximum(table[:, END] - window, 0) if window else 0
        table[:, FORK] = S + visible.cumprod(axis=1).sum(axis=1)
        table[:, SLOTS:] = S + np.argsort(~visible, axis=1, kind="stable")
        return table

    def attend(self, layer: int, queries: Any, keys: Any, values: Any, mask: Any) -> np.ndarray:
        """Store the new keys and values, and return the attention of the already scaled queries."""
        L, H, D = queries.shape
        G = H // keys.shape[1]
        keys, values = self.update(layer, keys, values)
        tiles = -(-L * G // _MOST)
        # Scratch memory for one query, rounded to an odd number of cache lines.
        stride = 4 * (D + self.offset + L + 2 * PANEL) // 128 * 128 + 320
        scratch = np.empty(self._pool.size * _MOST * stride + 64, np.uint8)
        output = np.empty((L, H * D), np.float32)
        arrays = queries, keys, values, output, mask, scratch
        sizes = L, H, G, D, values.shape[2], tiles, stride
        run(arrays, (self._pool.address, _ATTEND, len(keys) * tiles, *sizes))
        return output

    def _grown(self, old: Any, L: int, H: int, D: int) -> tuple[np.ndarray, np.ndarray]:
        panels = (max(self.offset + L, self._length) + _GROWTH) // PANEL
        shapes = (H, panels, D, PANEL), (H, -(-D // PANEL), panels * PANEL, PANEL)
        keys, values = map(_empty, shapes)
        if old:
            used = -(-self.offset // PANEL)
            keys[:, :used] = old[0][:, :used]
            values[:, :, : self.offset] = old[1][:, :, : self.offset]
        return keys, values

    def keep(self, rows: Sequence[int]) -> None:
        if rows[-1] != len(rows) - 1:
            slots = self.offset + np.array(rows, np.int64)
            for keys, values in self._buffers:
                H, _, D, _ = keys.shape
                sizes = len(slots), H, D, values.shape[2]
                run((keys, values, slots), (self._pool.address, _CLOSE_GAPS, 1, *sizes))
        self.offset += len(rows)

    def truncate(self, length: int) -> None:
        if not 0 <= length <= self.offset:
            raise ValueError(f"cannot truncate {self.offset} cached tokens to {length}")
        self.offset = length


def _empty(shape: tuple[int, ...]) -> np.ndarray:
    return aligned(4 * int(np.prod(shape))).view(np.float32).reshape(shape)
