"""The few likeliest tokens of each row, which `auto` learns from. They are found on the device."""

from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np


@dataclass
class Likeliest:
    """For each row of a pass, its few likeliest tokens and their probabilities, the best first."""

    tokens: list[list[int]]
    probs: list[list[float]]
    seconds: float  # the host's time for finding them


@np.errstate(all="ignore")  # logits that are not finite are reported later
def find_likeliest(values: Any, n: int) -> tuple[Any, ...]:
    """Return approximately the `n` likeliest tokens of each row, and their probabilities.

    Sorting a whole vocabulary is slow even on a GPU. So the vocabulary is split into groups of up
    to 32, and only each group's best token competes. Two likely tokens rarely fall into the same
    group.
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
