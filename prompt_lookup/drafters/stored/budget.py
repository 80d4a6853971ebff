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
# Where guesses do not pay, each new try is a loss. So a plain pass counts as less than a whole one.
_PLAIN_AGE = 1 / 8


class RememberedBudget(Budget):
    """Starts from the curve that earlier runs learnt for this `model` on this machine."""

    def __init__(self, model: object, is_shared: bool = False) -> None:
        super().__init__(is_shared=is_shared)
        versions = __version__, mx.__version__  # type: ignore[attr-defined]
        self._path = cache_path("costs", model, hardware(), versions)
        self._passes = 0
        self._age = 0.0
        with suppress(Exception), np.load(BytesIO(fetch(self._path))) as saved:
            self.resume(saved["belief"])

    def learn(self, n: int, seconds: float) -> None:
        super().learn(n, seconds)
        self._passes += 1
        self._age += 1 if n else _PLAIN_AGE
        if self._age >= _PERIOD:
            self._age = 0.0
            self.fade()
        if self._passes in (4, 8, 16) or self._passes % _PERIOD == 0:
            np.savez(packed := BytesIO(), belief=self.belief())
            store(self._path, packed.getvalue())
