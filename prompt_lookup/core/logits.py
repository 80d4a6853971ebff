"""A pass's logits. They stay on the device, and the host waits for them only once."""

from functools import cached_property
from time import perf_counter
from typing import Any

import mlx.core as mx
import numpy as np

from prompt_lookup.core.errors import InputError
from prompt_lookup.core.likeliest import Likeliest, find_likeliest


class Logits:
    """MLX or NumPy logits, (rows, V). Reading anything from them waits for the device."""

    def __init__(self, values: Any) -> None:
        """Queue the rest of this pass's work on the device, and return without waiting."""
        self._values = values
        self._best = values.argmax(axis=-1)
        self._highest = values.max(axis=-1)
        self._found: tuple[Any, ...] = ()
        # The host shares its memory with the device, so a row is read without a copy. NumPy has no
        # bfloat16, so such logits are viewed as their raw bits.
        self._is_bfloat16 = isinstance(values, mx.array) and values.dtype == mx.bfloat16
        self._readable = values.view(mx.uint16) if self._is_bfloat16 else values
        self.arrived_at = 0.0
        mx.async_eval(self._best, self._highest, self._readable)

    def start_finding_likeliest(self, n: int) -> None:
        """Have the device also find each row's `n` likeliest tokens, for `likeliest`."""
        if n:
            began = perf_counter()
            self._found = find_likeliest(self._values, n)
            self._seconds = perf_counter() - began
            mx.async_eval(self._found)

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

    def first_pick(self) -> mx.array:
        """Return `best[0]` as a lazy array, without waiting for the device."""
        return self._best[0]

    def on_device(self, i: int) -> mx.array:
        """Return a row in the model's own array type and dtype."""
        return self._values[i]

    def row(self, i: int) -> np.ndarray:
        """Return a row as a float32 NumPy array."""
        self.wait()
        return self._widened(np.asarray(self._readable)[i])

    def logprobs(self, i: int) -> np.ndarray:
        """Return each token's log probability after row `i`, at a temperature of 1."""
        row = self.row(i).astype(np.float64)
        row -= row.max()
        return row - np.log(np.exp(row).sum())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        self.wait()
        return np.array(self._widened(np.asarray(self._readable)), dtype, copy=copy)

    def _widened(self, values: np.ndarray) -> np.ndarray:
        if self._is_bfloat16:  # a bfloat16 is the upper half of a float32
            return np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
        return np.asarray(values, np.float32)


def to_numpy(values: Any) -> np.ndarray:
    """Convert an MLX or NumPy array to a float32 NumPy array."""
    if isinstance(values, mx.array):
        values = values.astype(mx.float32)
        mx.eval(values)  # NumPy would evaluate it too, but would swallow an error
    return np.asarray(values, np.float32)
