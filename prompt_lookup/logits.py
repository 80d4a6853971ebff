"""A pass's logits. They stay on the device, and the host waits for them only once."""

from copy import copy
from dataclasses import dataclass
from functools import cached_property
from time import perf_counter
from typing import Any, TypeVar

import mlx.core as mx
import numpy as np

from prompt_lookup.errors import InputError

_Step = TypeVar("_Step")


@dataclass
class Likeliest:
    """For each row of a pass, its few likeliest tokens and their probabilities, the best first."""

    tokens: list[list[int]]
    probs: list[list[float]]
    seconds: float  # what finding them cost the host


class Logits:
    """MLX or NumPy logits, (rows, V). Reading anything from them waits for the device.

    A drafter that learns from every row asks for the `n_likeliest` tokens of each as well. If
    `reads_rows`, a sampler or a grammar will look at whole rows. The host shares its memory with
    the device, so it reads them where they are.
    """

    def __init__(self, values: Any, n_likeliest: int = 0, reads_rows: bool = False) -> None:
        self._values = values
        self._n_likeliest = n_likeliest
        self._reads_rows = reads_rows
        self._wanted: tuple[Any, ...] = ()
        self._seconds = 0.0
        self.arrived_at = 0.0

    def start(self) -> None:
        """Give the device all that it has to do for this pass, and return without waiting."""
        if not self._wanted:
            mx.async_eval(self._ask())

    def _ask(self) -> tuple[Any, ...]:
        if not self._wanted:
            values = self._values
            best = values.argmax(axis=-1)
            highest = values.max(axis=-1)
            began = perf_counter()
            found = _find_likeliest(values, self._n_likeliest) if self._n_likeliest else ()
            self._seconds = perf_counter() - began
            if self._reads_rows and isinstance(values, mx.array):
                self._values = values.astype(mx.float32)
            self._wanted = best, highest, found, self._values if self._reads_rows else ()
        return self._wanted

    @cached_property
    def _arrived(self) -> tuple[Any, ...]:
        mx.eval(*self._ask())
        self.arrived_at = perf_counter()
        return self._wanted

    def wait(self) -> None:
        self._arrived  # noqa: B018

    @cached_property
    def best(self) -> list[int]:
        """The token with the highest logit, for each row."""
        return self._arrived[0].tolist()

    @cached_property
    def finite(self) -> bool:
        """False if any logit is NaN or has overflowed. A NaN makes its row's maximum NaN."""
        return bool(np.isfinite(self._arrived[1].tolist()).all())

    @cached_property
    def likeliest(self) -> Likeliest | None:
        found = self._arrived[2]
        if not (found and self.finite):
            return None
        return Likeliest(found[0].tolist(), found[1].tolist(), self._seconds)

    def require_finite(self) -> None:
        if not self.finite:
            raise InputError(
                "the model's logits are not finite, so it overflowed or its weights are damaged; "
                "try --dtype bfloat16 or float32"
            )

    def on_device(self, i: int) -> mx.array:
        """A row as the model gave it, unless it has been read as an array."""
        return self._values[i]

    def row(self, i: int) -> np.ndarray:
        return np.asarray(self)[i] if self._reads_rows else to_numpy(self._values[i])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if self._reads_rows:
            self.wait()
            self._values = np.asarray(self._values, np.float32)
        self._values = to_numpy(self._values)
        return np.array(self._values, dtype, copy=copy)


class ReadAsArray:
    """The field `Step.logits`, which becomes a NumPy array when it is read. Most never are."""

    def __set__(self, step: object, value: Any) -> None:
        vars(step)["logits"] = value

    def __get__(self, step: object, owner: type) -> Any:
        return self if step is None else np.asarray(vars(step)["logits"])


def logits_of(step: object) -> Any:
    """A step's `Logits`, without turning them into an array. In a replay, they are None."""
    return vars(step)["logits"]


def likeliest_of(step: object) -> Likeliest | None:
    return getattr(logits_of(step), "likeliest", None)


def changed(step: _Step, **fields: Any) -> _Step:
    """As `dataclasses.replace`, but without reading the step's logits."""
    twin = copy(step)
    vars(twin).update(fields)
    return twin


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
