"""Attention, and a cache whose keys and values are matrices in panels.

In a tree, a row's ancestors lie scattered among other guesses. Each row still visits its keys in
the order of their positions: the cache, and then its own ancestors. So its sums are those of plain
decoding to the bit, and nothing of a rejected row enters them.
"""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from prompt_lookup.runners.cpu.compiled import inner, kernel, task
from prompt_lookup.runners.cpu.matrix import aligned
from prompt_lookup.runners.cpu.primitives import address, exp, floats, hold, integers, larger, plus
from prompt_lookup.runners.cpu.products import AHEAD
from prompt_lookup.runners.cpu.threads import pool_size, share
from prompt_lookup.runners.cpu.tiles import PANEL, Format, tile

_FORMAT = str(Format("float32"))
_MOST = Format("float32").tile_rows
_STEP = 4 * PANEL  # bytes of a panel for one depth
_GROWTH = 256  # spare slots in a new buffer
_BUFFER = "float32[:, :, :, ::1]"
_ROWS = "float32[:, :, ::1]"
# The columns of `PanelCache.mask`. For each row: the first position that it sees; the end of those;
# the first position that is stored out of place, after a fork; and then the slots of its ancestors.
_FIRST, _END, _FORK, _SLOTS = range(4)


class PanelCache:
    """The CPU path's keys and values. A slot holds one token's, and a panel is PANEL wide.

    Keys are (H, slots / PANEL, D, PANEL), and values (H, D / PANEL, slots, PANEL).
    """

    def __init__(self, pool: int, n_layers: int) -> None:
        self._pool = pool
        self.offset = self._length = 0
        self._buffers: list[Any] = [None] * n_layers

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for buffers in self._buffers for x in buffers or ())

    def __deepcopy__(self, memo: object) -> "PanelCache":
        """NumPy's own copies would not begin on a cache line."""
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
        _write(*buffers, keys, values, self.offset)
        return buffers

    def export(self, start: int, end: int) -> list[mx.array]:
        """For each layer, its keys and then its values, in the form that `update` takes."""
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
            self.update(layer, np.array(arrays[2 * layer]), np.array(arrays[2 * layer + 1]))
        self.offset += n_tokens

    def mask(self, positions: np.ndarray, visible: np.ndarray, window: int | None) -> np.ndarray:
        """In place of a mask, a table that says where each row finds its keys."""
        S = self.offset
        L = len(positions)
        table = np.empty((L, _SLOTS + L), np.int64)
        table[:, _END] = S + visible.sum(axis=1)
        table[:, _FIRST] = np.maximum(table[:, _END] - window, 0) if window else 0
        table[:, _FORK] = S + visible.cumprod(axis=1).sum(axis=1)
        table[:, _SLOTS:] = S + np.argsort(~visible, axis=1, kind="stable")
        return table

    def attend(self, layer: int, queries: Any, keys: Any, values: Any, mask: Any) -> np.ndarray:
        return _attend(self._pool, _TASK, queries, *self.update(layer, keys, values), mask)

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
                _close_gaps(keys, values, slots)
        self.offset += len(rows)

    def truncate(self, length: int) -> None:
        if not 0 <= length <= self.offset:
            raise ValueError(f"cannot truncate {self.offset} cached tokens to {length}")
        self.offset = length


def _empty(shape: tuple[int, ...]) -> np.ndarray:
    return aligned(4 * int(np.prod(shape))).view(np.float32).reshape(shape)


@kernel(f"void({_BUFFER}, {_BUFFER}, {_ROWS}, {_ROWS}, int64)")
def _write(keys: Any, values: Any, new_keys: Any, new_values: Any, start: int) -> None:
    L, H, D = new_keys.shape
    for h in range(H):
        for row in range(L):
            panel, lane = divmod(start + row, PANEL)
            for d in range(D):
                keys[h, panel, d, lane] = new_keys[row, h, d]
                values[h, d // PANEL, start + row, d % PANEL] = new_values[row, h, d]


@kernel(f"void({_BUFFER}, {_BUFFER}, int64[::1])")
def _close_gaps(keys: Any, values: Any, slots: Any) -> None:
    for i, old in enumerate(slots):
        new = slots[0] + i
        for h in range(len(keys) if new != old else 0):
            for d in range(keys.shape[2]):
                keys[h, new // PANEL, d, new % PANEL] = keys[h, old // PANEL, d, old % PANEL]
                values[h, d // PANEL, new, d % PANEL] = values[h, d // PANEL, old, d % PANEL]


@inner
def _softmax(at: int, n: int) -> Any:
    """In place, but not yet divided by the sum, which is returned."""
    scores = floats(at)
    total = np.float32(0)
    highest = scores[0]
    for i in range(n):
        highest = larger(highest, scores[i])
    for i in range(n):
        scores[i] = exp(scores[i] - highest)
    for i in range(n):
        total = plus(total, scores[i])
    return total


@inner
def _tile(
    n: int, w: int, x: int, x_stride: int, y: int, y_stride: int, steps: int, add: int
) -> None:
    tile(_FORMAT, n, (w, x, x_stride, y, y_stride, steps, w + AHEAD, _STEP, add))


@task
def _attend_tile(job: Any, item: int, thread: int) -> None:
    """A few queries that share a KV head. Query i is head i % G of the group, in row i // G."""
    L = job[7]
    H = job[8]
    G = job[9]
    D = job[10]
    slots = job[11]
    tiles = job[12]
    head, t = divmod(item, tiles)
    low = L * G * t // tiles
    n = L * G * (t + 1) // tiles - L * G * t // tiles
    wide = -(-D // PANEL) * PANEL
    keys = job[2] + 4 * head * slots * D
    values = job[3] + 4 * head * slots * wide
    table = integers(job[5])
    columns = _SLOTS + L
    stride = job[13]
    S = table[_SLOTS]
    # This thread's scratch memory: for each query, room for its sum, a vector and its scores.
    totals = job[6] + thread * _MOST * stride
    vectors = totals + 64
    scores = totals + 64 + 4 * wide

    first = S + L
    fork = S + L
    end = S + (low + n - 1) // G + 1
    for i in range(n):
        row, g = divmod(low + i, G)
        first = min(first, table[row * columns + _FIRST])
        fork = min(fork, table[row * columns + _FORK])
        query = floats(job[1] + 4 * (row * H + head * G + g) * D)
        copy = floats(vectors + i * stride)
        for d in range(D):
            copy[d] = query[d]
    for panel in range(first // PANEL, -(-end // PANEL)):
        _tile(n, keys + panel * D * _STEP, vectors, stride, scores + panel * _STEP, stride, D, 0)

    for i in range(n):
        at = (low + i) // G * columns
        own = floats(scores + i * stride)
        for position in range(table[at + _FORK], table[at + _END]):
            own[position] = own[table[at + _SLOTS + position - S]]
        for position in range(first, table[at + _FIRST]):  # in another row's window only
            own[position] = 0
        seen = table[at + _END] - table[at + _FIRST]
        floats(totals + i * stride)[0] = _softmax(
            scores + i * stride + 4 * table[at + _FIRST], seen
        )

    fork = max(fork, first)
    for panel in range(wide // PANEL):
        w = values + panel * slots * _STEP
        y = vectors + panel * _STEP
        _tile(n, w + first * _STEP, scores + 4 * first, stride, y, stride, fork - first, 0)
        for i in range(n):  # from the fork on, each goes on with its own ancestors
            at = (low + i) // G * columns
            for position in range(fork, table[at + _END]):
                slot = table[at + _SLOTS + position - S]
                x = scores + i * stride + 4 * position
                _tile(1, w + slot * _STEP, x, stride, y + i * stride, stride, 1, 1)

    for i in range(n):
        row, g = divmod(low + i, G)
        output = floats(job[4] + 4 * (row * H + head * G + g) * D)
        mixed = floats(vectors + i * stride)
        scale = np.float32(1) / floats(totals + i * stride)[0]
        for d in range(D):
            output[d] = mixed[d] * scale


_TASK: int = _attend_tile.address


@kernel(f"float32[:, ::1](int64, int64, {_ROWS}, {_BUFFER}, {_BUFFER}, int64[:, ::1])")
def _attend(pool: int, function: int, queries: Any, keys: Any, values: Any, table: Any) -> Any:
    """The queries are scaled already."""
    (L, H, D) = queries.shape
    G = queries.shape[1] // len(keys)
    tiles = -(-L * G // _MOST)
    end = table[0, _SLOTS] + L
    stride = 4 * (D + end + 2 * PANEL) // 128 * 128 + 320  # an odd number of cache lines
    scratch = np.empty(pool_size(pool) * _MOST * stride + 64, np.uint8)
    output = np.empty((L, H * D), np.float32)
    places = address(queries), address(keys), address(values), address(output), address(table)
    sizes = L, H, G, D, values.shape[2], tiles, stride
    job = (function,) + places + (-(-address(scratch) // 64) * 64,) + sizes
    share(pool, np.array(job), len(keys) * tiles)
    hold((queries, keys, values, table, scratch))
    return output
