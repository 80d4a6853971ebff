"""Rotary position embeddings with one position per row, and their long-context scaling methods."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

Rotation = Callable[[Any, Any], tuple[Any, Any]]  # rotates the queries and the keys, each (L, H, D)


@dataclass(frozen=True)
class RoPEArgs:
    rope_theta: float
    rope_type: str = "default"
    factor: float = 1.0
    original_max_position_embeddings: int = 1
    # Type "llama3": Llama 3.1 and later.
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    # Type "yarn": Ministral 3.
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    attention_factor: float = 0.0
    llama_4_scaling_beta: float = 0.0


def _frequencies(D: int, args: RoPEArgs) -> np.ndarray:
    """Return the radians per position, (D / 2,).

    Scaling divides the low frequencies by `factor`.
    """
    pair = np.arange(D // 2)
    plain = args.rope_theta ** (-2 * pair / D)
    turns = args.original_max_position_embeddings * plain / (2 * math.pi)
    if args.rope_type == "llama3":
        slowed = np.interp(turns, [args.low_freq_factor, args.high_freq_factor], [1, 0])
    elif args.rope_type == "yarn":
        low, high = (
            D * math.log(turns[0] / beta) / (2 * math.log(args.rope_theta))
            for beta in (args.beta_fast, args.beta_slow)
        )
        if args.truncate:
            low = math.floor(low)
            high = math.ceil(high)
        low = max(low, 0)
        high = min(high, D - 1)
        slowed = np.clip((pair - low) / (high - low or 0.001), 0, 1)
    else:
        return plain
    return plain * (1 - slowed + slowed / args.factor)


def _magnitude(args: RoPEArgs) -> float:
    """Return the factor by which YaRN multiplies both queries and keys."""
    if args.rope_type != "yarn":
        return 1.0
    growth = 0.1 * math.log(max(args.factor, 1))
    if args.mscale and args.mscale_all_dim:
        return args.attention_factor or (1 + growth * args.mscale) / (
            1 + growth * args.mscale_all_dim
        )
    return args.attention_factor or 1 + growth


class RoPE(nn.Module):
    def __init__(self, head_dim: int, args: RoPEArgs) -> None:
        super().__init__()
        self.head_dim = head_dim
        self.args = args
        self.frequencies = _frequencies(head_dim, args)
        # MLX takes periods, not frequencies.
        self._periods = mx.array(1 / self.frequencies, mx.float32)
        mx.eval(self._periods)  # now, because no other thread could evaluate it later

    def query_scale(self, positions: np.ndarray) -> np.ndarray:
        """Return each query's scale, (L, 1, 1).

        It includes the keys' scale, since they are multiplied.
        """
        laps = positions[:, None, None] // self.args.original_max_position_embeddings
        return _magnitude(self.args) ** 2 * (1 + self.args.llama_4_scaling_beta * np.log1p(laps))

    def at(self, positions: np.ndarray) -> Rotation:
        """Return the rotation that every layer applies to the rows at these positions."""
        offset = mx.array(positions, mx.int32)
        factors = self.query_scale(positions)
        scale = mx.array(factors, mx.float32) if (factors != 1).any() else None

        def turn(x: mx.array) -> mx.array:
            # MLX takes one offset for each batch entry, so each row goes in as its own entry.
            return mx.fast.rope(
                mx.expand_dims(x, 2),
                self.head_dim,
                traditional=False,
                base=None,
                scale=1.0,
                offset=offset,
                freqs=self._periods,
            ).squeeze(2)

        def rotate(queries: mx.array, keys: mx.array) -> tuple[mx.array, mx.array]:
            if scale is not None:
                queries = (queries * scale).astype(queries.dtype)
            return turn(queries), turn(keys)

        return rotate
