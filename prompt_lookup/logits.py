"""A pass's logits. They stay on the device, and the host waits for them only once."""

from dataclasses import dataclass
from functools import cached_property
from time import perf_counter
from typing import Any

import mlx.core as mx
import numpy as np

from prompt_lookup.errors import InputError


@dataclass
class Likeliest:
    """For each row of a pass, its few likeliest tokens and their probabilities, the best first."""

    tokens: list[list[int]]
    probs: list[list[float]]
    seconds: float  # what finding them cost the host


class Logits:
    """MLX or NumPy logits, (rows, V). Reading anything from them waits for the device.

    A drafter that learns from every row asks for the `n_likeliest` tokens of each as well.
    """

    def __init__(self, values: Any, n_likeliest: int = 0) -> None:
        """Give the device all that it has to do for this pass, and return without waiting."""
        self._values = values
        self._best = values.argmax(axis=-1)
        self._highest = values.max(axis=-1)
        began = perf_counter()
        self._found = _find_likeliest(values, n_likeliest) if n_likeliest else ()
        self._seconds = perf_counter() - began
        # The host shares its memory with the device, so it reads a row where it is. But NumPy has
        # no bfloat16, so it is shown the bits of those.
        self._is_bfloat16 = isinstance(values, mx.array) and values.dtype == mx.bfloat16
        self._readable = values.view(mx.uint16) if self._is_bfloat16 else values
        self.arrived_at = 0.0
        mx.async_eval(self._best, self._highest, self._found, self._readable)

    def wait(self) -> None:
        if not self.arrived_at:
            mx.eval(self._best, self._highest, self._found, self._readable)
            self.arrived_at = perf_counter()

    @cached_property
    def best(self) -> list[int]:
        """The token with the highest logit, for each row."""
        self.wait()
        return self._best.tolist()

    @cached_property
    def finite(self) -> bool:
        """False if any logit is NaN or has overflowed. A NaN makes its row's maximum NaN."""
        self.wait()
        return bool(np.isfinite(self._highest.tolist()).all())

    @cached_property
    def likeliest(self) -> Likeliest | None:
        if not (self.finite and self._found):
            return None
        tokens, probs = self._found
        return Likeliest(tokens.tolist(), probs.tolist(), self._seconds)

    def require_finite(self) -> None:
        if not self.finite:
            raise InputError(
                "the model's logits are not finite, so it overflowed or its weights are damaged; "
                "try --dtype bfloat16 or float32"
            )

    def on_device(self, i: int) -> mx.array:
        """A row as the model gave it."""
        return self._values[i]

    def row(self, i: int) -> np.ndarray:
        """As float32."""
        self.wait()
        return self._widened(np.asarray(self._readable)[i])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        self.wait()
        return np.array(self._widened(np.asarray(self._readable)), dtype, copy=copy)

    def _widened(self, values: np.ndarray) -> np.ndarray:
        if self._is_bfloat16:  # it is the upper half of a float32
            return np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
        return np.asarray(values, np.float32)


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
