"""A machine's cost curve, kept between runs."""

from contextlib import suppress
from io import BytesIO

import mlx.core as mx
import numpy as np

from prompt_lookup import __version__
from prompt_lookup.drafters.budget import Budget
from prompt_lookup.system.cache_folder import cache_path, fetch, store
from prompt_lookup.system.machine import hardware

_PERIOD = 32  # passes after which a cost curve fades and is saved
_LONGEST_PERIOD = 256  # the longest interval between fades, reached when guesses keep failing


class RememberedBudget(Budget):
    """A budget that starts from the curve that earlier runs learned for this model and machine."""

    def __init__(self, model: object, is_shared: bool = False) -> None:
        super().__init__(is_shared=is_shared)
        versions = __version__, mx.__version__  # type: ignore[attr-defined]
        self._path = cache_path("costs", model, hardware(), versions)
        self._passes = 0
        self._period = _PERIOD
        self._guessed: list[bool] = []  # whether each pass since the last fade had guesses
        with suppress(Exception), np.load(BytesIO(fetch(self._path))) as saved:
            self.resume(saved["belief"])

    def learn(self, n: int, seconds: float) -> None:
        super().learn(n, seconds)
        self._passes += 1
        self._guessed.append(n > 0)
        if len(self._guessed) == self._period:
            self._end_period()
        if self._passes in (4, 8, 16) or self._passes % _PERIOD == 0:
            np.savez(packed := BytesIO(), belief=self.belief())
            store(self._path, packed.getvalue())

    def _end_period(self) -> None:
        """Fade the curve, which retries expensive sizes.

        If the last retries failed, wait longer.
        """
        if sum(self._guessed) > self._period / 4:
            self._period = _PERIOD
        elif any(self._guessed):
            self._period = min(2 * self._period, _LONGEST_PERIOD)
        self._guessed = []
        self.fade()
