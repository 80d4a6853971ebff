"""Choose how many guesses are worth verifying on this machine.

The rule: n guesses yield 1 + p1 + ... + pn tokens on average, for the cost of n + 1 rows. Take
the n with the most tokens per second.

Costs differ between chips, have steps and grow with the context, so they are learned from the
passes that run anyway. A Kalman filter holds a belief about the log cost of each row count. Its
covariance says that all counts share one level, which drifts with the machine's load, and that
neighbouring counts cost about the same. So one timing informs the whole curve.

There are two curves, since on Metal a tree can need a slower attention kernel than a chain of its
size. They are believed to be nearly the same, until the timings say otherwise.
"""

from bisect import bisect_right
from collections.abc import Iterable

import numpy as np

MAX_GUESSES = 31
# On Metal, MLX switches to another matrix kernel at each of these numbers of guesses.
KERNEL_BANDS = (0, 1, 2, 3, 8, 16)

# The estimate has an entry for chains of 0 to 31 guesses, followed by one for trees of each size.
_SIZES = MAX_GUESSES + 1
_GUESSES = np.tile(np.arange(_SIZES), 2)
_LOG_ROWS = np.log1p(_GUESSES)
_FORKS = (np.arange(2 * _SIZES) >= _SIZES) & (_GUESSES > 1)  # a fork takes two guesses
# Before any timing, we believe that each guess adds a tenth to the cost of a plain pass.
_FIRST_GUESS = np.log1p(0.1 * _GUESSES)
# The covariance of that estimate. If it is wrong for one size, it is probably wrong for larger
# sizes too.
_SHAPE = 0.25**2 * np.minimum.outer(_LOG_ROWS, _LOG_ROWS)
# Kernels work on tiles of rows, so the cost may jump at the 9th row and at the 17th.
_SHAPE += 0.4**2 * sum(np.outer(tile <= _GUESSES, tile <= _GUESSES) for tile in (8, 16))
# A tree may cost about 15% more than a chain, and trees of similar sizes have similar costs.
_SHAPE += 0.15**2 * np.outer(_FORKS, _FORKS) * np.exp(-abs(_LOG_ROWS - _LOG_ROWS[:, None]))
# At the very start the whole slope may be wrong, so a few cheap rows suggest that many are too.
_SLOPE = 0.6**2 * np.outer(_FIRST_GUESS, _FIRST_GUESS)
# Each pass adds this much uncertainty. The machine's speed changes quickly, and the curve's shape
# slowly.
_DRIFT = 0.04**2 + _SHAPE / 2000
_NOISE = 0.1**2  # the variance of one timing's logarithm: it is off by about 10%
_OPTIMISM = 0.6  # a size counts as this many standard deviations cheaper, so it gets tried
_UNSURE = 0.18  # a plain pass is timed again once its cost is uncertain by about 18%
_COPYING = 0.9  # but not while the first guess is this likely, because that would interrupt a copy
_STALE = 0.1  # the share of the initial estimate that `fade` mixes back in
_UNKNOWN_LEVEL = 100  # a variance: before the first timing, a pass might take any time


def _shape_about(c: np.ndarray, n: int) -> np.ndarray:
    """Return the covariance of the costs, measured relative to the cost of `n` guesses."""
    return c - c[n] - c[:, n, None] + c[n, n]


class Budget:
    """Chooses draft sizes for any drafter. Call `choose` before a pass, and `learn` after it."""

    def __init__(self, *, is_shared: bool = False) -> None:
        """With `is_shared`, explore less at first, because a shared pass has few cheap rows."""
        self._mean = _FIRST_GUESS.copy()
        self._covariance = _SHAPE + _UNKNOWN_LEVEL + (0 if is_shared else _SLOPE)
        self._warm_kernels: set[object] = set()
        self._last = 0
        self.weighed: list[tuple[float, float]] = []  # each size's expected tokens, and its cost
        self.is_tree = False  # a drafter sets this once its guesses have a fork

    def learn(self, n: int, seconds: float) -> None:
        """Record that a pass with `n` guesses took this long, including its drafting."""
        if seconds <= 0 or n > MAX_GUESSES or self._is_first_use(n):
            return
        n += _SIZES * self.is_tree
        self._covariance += _DRIFT
        shared = self._covariance[n].copy()
        variance = shared[n] + _NOISE
        # Cap the error, so that one stalled pass cannot spoil the curve.
        surprise = min(np.log(seconds) - self._mean[n], 1.5 * variance**0.5)
        self._mean += shared * (surprise / variance)
        self._covariance -= np.outer(shared, shared / variance)
        self._last = n

    def _is_first_use(self, n: int) -> bool:
        """Return True if this pass needed a new kernel, so that its time includes building that."""
        matrix_kernel = bisect_right(KERNEL_BANDS, n)
        attention_kernel = (self.is_tree, n >= 8)
        is_first = not {matrix_kernel, attention_kernel} <= self._warm_kernels
        self._warm_kernels |= {matrix_kernel, attention_kernel}
        return is_first

    def seconds(self, n: int) -> float:
        """Return the estimated duration of a pass with `n` guesses."""
        return float(np.exp(self._mean[n + _SIZES * self.is_tree]))

    def belief(self) -> np.ndarray:
        return np.vstack([self._mean, self._covariance])

    def resume(self, belief: np.ndarray) -> None:
        """Start from an earlier run's curve. Its shape still holds, but its level is unknown."""
        if belief.shape != self.belief().shape or not np.isfinite(belief).all():
            raise ValueError("not a cost curve")
        if np.linalg.eigvalsh(belief[1:]).min() < -1e-6 or np.abs(belief[0]).max() > 50:
            raise ValueError("not a cost curve")
        self._mean = belief[0].copy()
        self._covariance = _shape_about(belief[1:], 0) + _UNKNOWN_LEVEL
        self.fade()

    def fade(self) -> None:
        """Move a little towards the initial estimate, so that expensive sizes get tried again."""
        level = self._mean[self._last]
        doubt = self._covariance[self._last, self._last]
        self._mean += _STALE * (level + _FIRST_GUESS - _FIRST_GUESS[self._last] - self._mean)
        self._covariance += _STALE * (_shape_about(_SHAPE, self._last) + doubt - self._covariance)

    def needs_plain_timing(self) -> bool:
        """Return True if a plain pass's cost is too uncertain to tell whether drafts help."""
        c = self._covariance
        last = self._last
        return bool(c[0, 0] - 2 * c[last, 0] + c[last, last] > _UNSURE**2)

    def _costs(self, optimism: float) -> list[list[float]]:
        """Return the optimistic costs of chains and of trees, indexed by the number of guesses."""
        c = self._covariance
        last = self._last
        doubt = np.sqrt(np.abs(c.diagonal() - 2 * c[last] + c[last, last]))
        costs = np.exp(self._mean - optimism * doubt).reshape(2, _SIZES)
        # A shorter chain is assumed to cost no more than a longer one. A smaller tree may cost
        # more, if only larger trees have a fast kernel.
        costs[0] = np.minimum.accumulate(costs[0, ::-1])[::-1]
        return costs.tolist()

    def choose(self, probabilities: Iterable[float], replies: int = 1) -> int:
        """Return how many guesses to verify. Their probabilities come best first, and are read
        lazily.

        Each of the `replies` in a pass gets one token even with no guess.
        """
        # With more replies, guessing gains less, so less time is risked on exploration.
        chains, trees = self._costs(_OPTIMISM / replies)
        tokens = float(replies)
        best = 0
        best_rate = replies / chains[0]
        self.weighed = [(tokens, 1.0)]
        for n, p in zip(range(1, MAX_GUESSES + 1), probabilities, strict=False):
            if n == 1 and p < _COPYING and self.needs_plain_timing():
                break
            tokens = tokens + p
            costs = trees if self.is_tree else chains
            self.weighed.append((tokens, costs[n] / chains[0]))
            if tokens > best_rate * costs[n]:
                best = n
                best_rate = tokens / costs[n]
            elif all(tokens + p * more <= best_rate * cost for more, cost in enumerate(costs[n:])):
                break  # no larger draft can win, even if all further guesses were this likely
        return best
