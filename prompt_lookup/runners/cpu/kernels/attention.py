"""Attention over keys and values in panels. ../cache.py describes their shapes.

In a tree, a row's ancestors are scattered among other guesses. Each row still visits its keys in
the order of their positions: first the cache, and then its own ancestors. Its sums are therefore
bit-identical to plain decoding's, and no rejected row affects them.
"""

from typing import Any

import numpy as np

from prompt_lookup.runners.cpu.formats import END, FIRST, FORK, KEYS, PANEL, SLOTS
from prompt_lookup.runners.cpu.kernels.building import inner
from prompt_lookup.runners.cpu.kernels.primitives import exp, floats, integers, larger, plus
from prompt_lookup.runners.cpu.kernels.products import AHEAD
from prompt_lookup.runners.cpu.kernels.tiles import tile

_FORMAT = str(KEYS)
_MOST = KEYS.tile_rows
_STEP = 4 * PANEL  # bytes of a panel for one depth


@inner
def _places(head: int, slot: int, d: int, D: int, slots: int) -> tuple[int, int]:
    """Return the index of one element in the key buffer and in the value buffer."""
    key = ((head * slots + slot) // PANEL * D + d) * PANEL + slot % PANEL
    value = ((head * -(-D // PANEL) + d // PANEL) * slots + slot) * PANEL + d % PANEL
    return key, value


def write(job: Any, item: int, thread: int) -> None:
    """Store a pass's (L, H, D) keys and values."""
    keys = floats(job[1])
    values = floats(job[2])
    new_keys = floats(job[3])
    new_values = floats(job[4])
    L = job[5]
    H = job[6]
    D = job[7]
    slots = job[8]
    start = job[9]
    for head in range(H):
        for row in range(L):
            for d in range(D):
                key, value = _places(head, start + row, d, D, slots)
                keys[key] = new_keys[(row * H + head) * D + d]
                values[value] = new_values[(row * H + head) * D + d]


def close_gaps(job: Any, item: int, thread: int) -> None:
    """Move the kept slots together, directly after the first kept slot."""
    keys = floats(job[1])
    values = floats(job[2])
    kept = integers(job[3])
    n_kept = job[4]
    H = job[5]
    D = job[6]
    slots = job[7]
    for i in range(n_kept):
        for head in range(H if kept[i] != kept[0] + i else 0):
            for d in range(D):
                old_key, old_value = _places(head, kept[i], d, D, slots)
                key, value = _places(head, kept[0] + i, d, D, slots)
                keys[key] = keys[old_key]
                values[value] = values[old_value]


@inner
def _softmax(at: int, n: int) -> Any:
    """Exponentiate the scores in place, and return their sum. The caller divides by the sum."""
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


def attend(job: Any, item: int, thread: int) -> None:
    """Attend for a few queries that share a KV head.

    Query i belongs to head i % G of the group, in row i // G.
    """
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
    columns = SLOTS + L
    stride = job[13]
    S = table[SLOTS]
    # This thread's scratch memory: for each query, room for its sum, a vector and its scores.
    totals = -(-job[6] // 64) * 64 + thread * _MOST * stride
    vectors = totals + 64
    scores = totals + 64 + 4 * wide

    first = S + L
    fork = S + L
    end = S + (low + n - 1) // G + 1
    for i in range(n):
        row, g = divmod(low + i, G)
        first = min(first, table[row * columns + FIRST])
        fork = min(fork, table[row * columns + FORK])
        query = floats(job[1] + 4 * (row * H + head * G + g) * D)
        copy = floats(vectors + i * stride)
        for d in range(D):
            copy[d] = query[d]
    for panel in range(first // PANEL, -(-end // PANEL)):
        _tile(n, keys + panel * D * _STEP, vectors, stride, scores + panel * _STEP, stride, D, 0)

    for i in range(n):
        at = (low + i) // G * columns
        own = floats(scores + i * stride)
        for position in range(table[at + FORK], table[at + END]):
            own[position] = own[table[at + SLOTS + position - S]]
        for position in range(first, table[at + FIRST]):  # only another row's window includes these
            own[position] = 0
        seen = table[at + END] - table[at + FIRST]
        floats(totals + i * stride)[0] = _softmax(scores + i * stride + 4 * table[at + FIRST], seen)

    fork = max(fork, first)
    for panel in range(wide // PANEL):
        w = values + panel * slots * _STEP
        y = vectors + panel * _STEP
        _tile(n, w + first * _STEP, scores + 4 * first, stride, y, stride, fork - first, 0)
        for i in range(n):  # after the fork, each query continues with its own ancestors
            at = (low + i) // G * columns
            for position in range(fork, table[at + END]):
                slot = table[at + SLOTS + position - S]
                x = scores + i * stride + 4 * position
                _tile(1, w + slot * _STEP, x, stride, y + i * stride, stride, 1, 1)

    for i in range(n):
        row, g = divmod(low + i, G)
        output = floats(job[4] + 4 * (row * H + head * G + g) * D)
        mixed = floats(vectors + i * stride)
        scale = np.float32(1) / floats(totals + i * stride)[0]
        for d in range(D):
            output[d] = mixed[d] * scale
