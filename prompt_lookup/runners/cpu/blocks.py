"""Record model.py's transformer block once on a tape, and play it back for each small pass."""

from typing import Any, NamedTuple

import numpy as np

from prompt_lookup.core.target import AttentionCache
from prompt_lookup.model import TransformerBlock
from prompt_lookup.runners.cpu.pool import Pool
from prompt_lookup.runners.cpu.tape import Tape, launch, row_kernel

# larger passes have negligible Python overhead, and their arena would outgrow the CPU's caches
_MOST_ROWS = 32


class Rotation(NamedTuple):
    """RoPE tables for one pass's positions. Each row holds its cosines and then its sines."""

    pool: Pool
    for_queries: Any
    for_keys: Any

    def __call__(self, queries: Any, keys: Any) -> tuple[Any, Any]:
        return self._rotated(queries, self.for_queries), self._rotated(keys, self.for_keys)

    def _rotated(self, x: Any, table: Any) -> Any:
        return launch(row_kernel(self.pool, "rotate", x.shape), x, table, x.shape[1:])


class _Recording:
    """The kernel launches of one block, before attention and after it.

    While recording, this object takes the place of the cache. Attention itself is left to each
    pass's real cache, which may hold several replies.
    """

    def __init__(self, block: TransformerBlock, pool: Pool) -> None:
        args = block.self_attn.args
        self.parts: list[dict[str, Any]] = []  # the block's sublayers at the time of recording
        self._tape = tape = Tape(pool)
        x = tape.input(0, (args.hidden_size,))
        rotate = Rotation(pool, tape.input(1, (args.head_dim,)), tape.input(2, (args.head_dim,)))
        self._output = block(x, rotate, None, self)  # type: ignore[arg-type]
        self._after_attention = tape.cut()

    def __deepcopy__(self, memo: object) -> "_Recording":
        return self

    def attend(self, layer: int, queries: Any, keys: Any, values: Any, mask: None) -> Any:
        self._before_attention = self._tape.cut()
        self._layer = layer
        self._attention_inputs = queries, keys, values
        return self._tape.input(3, (queries.shape[1] * queries.shape[2],))

    def play(self, x: np.ndarray, rotate: Rotation, mask: Any, cache: AttentionCache) -> np.ndarray:
        L = len(x)
        tape = self._tape
        arena = np.empty(L * tape.width, np.float32)
        tape.play(self._before_attention, arena, (x, rotate.for_queries, rotate.for_keys, x))
        queries, keys, values = [each.within(arena, L) for each in self._attention_inputs]
        attended = cache.attend(self._layer, queries, keys, values, mask)
        tape.play(self._after_attention, arena, (x, x, x, attended))
        return self._output.within(arena, L)


def record(block: TransformerBlock, pool: Pool) -> None:
    """Record a block whose layers are CPU kernels, and make its calls play that recording."""
    recording = _Recording(block, pool)
    block.__class__ = _RecordedBlock
    block.recording = recording
    recording.parts = [dict(part) for part in _parts(block)]


def _parts(block: TransformerBlock) -> list[dict[str, Any]]:
    """Return the dictionaries that hold the block's sublayers. An MLX module is a dictionary."""
    attention = block.get("self_attn")
    mlp = block.get("mlp")
    if attention is None or mlp is None:
        return []
    return [block, vars(block), attention, vars(attention), mlp, vars(mlp)]


class _RecordedBlock(TransformerBlock):
    def __call__(self, x: Any, rotate: Any, mask: Any, cache: AttentionCache) -> Any:
        # A program may have replaced a part of the block since it was recorded.
        if len(x) <= _MOST_ROWS and _parts(self) == self.recording.parts:
            return self.recording.play(x, rotate, mask, cache)
        return super().__call__(x, rotate, mask, cache)
