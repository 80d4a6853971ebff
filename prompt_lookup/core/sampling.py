"""Choose a token from one row of logits.

The token depends on the logits, the text before it and the seed, and on nothing else. There is
no random stream for a rejected draft to disturb, so a seed gives one text with any drafter.
"""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Protocol, runtime_checkable

import numpy as np

from prompt_lookup.core import noise
from prompt_lookup.core.ranges import SAMPLING
from prompt_lookup.core.target import Target


@dataclass(frozen=True)
class Sampler:
    temp: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int = 0
    _: KW_ONLY
    # OpenAI's penalties count only the reply's tokens, which begin at `prompt_length`.
    frequency_penalty: float = 0.0  # subtracted from a token's logit for each use
    presence_penalty: float = 0.0  # subtracted once, after any use
    prompt_length: int = 0
    bias: tuple[tuple[int, float], ...] = ()  # pairs of a token and the amount added to its logit

    def __post_init__(self) -> None:
        for name, allowed in SAMPLING.items():
            allowed.check(name, vars(self)[name])

    @property
    def penalises(self) -> bool:
        penalties = self.frequency_penalty, self.presence_penalty, self.repetition_penalty - 1
        return bool(self.bias) or any(penalties)

    @property
    def is_greedy(self) -> bool:
        """True if this sampler always picks the highest logit. A subclass is never assumed to."""
        return type(self) is Sampler and self.temp == 0 and not self.penalises

    def _penalised(self, logits: np.ndarray, history: Sequence[int]) -> np.ndarray:
        logits = logits.copy()
        ids, counts = np.unique(np.array(history[self.prompt_length :], int), return_counts=True)
        logits[ids] -= self.frequency_penalty * counts + self.presence_penalty
        for token, amount in self.bias:
            logits[token : token + 1] += amount  # a slice, since a draft model may lack the id
        if (penalty := self.repetition_penalty) != 1:
            seen = logits[ids := np.asarray(history)]
            logits[ids] = np.where(seen > 0, seen / penalty, seen * penalty)
        return logits

    def __call__(self, logits: np.ndarray, history: Sequence[int]) -> int:
        if self.penalises:
            logits = self._penalised(logits, history)
        if self.temp == 0:
            return int(logits.argmax())

        # This is the Gumbel-max trick: add Gumbel noise to each logit, and take the highest sum.
        # Each token then wins with exactly its probability. Unlike with a cumulative sum, rounding
        # in the logits changes the result only when the two best sums are almost equal.
        bonus = noise.at(self.seed, len(history), len(logits))
        if self.top_k:
            return self._race_of_the_top_k(logits, bonus)
        return self._race(logits, bonus)

    def _weights(self, logits: np.ndarray, highest: float) -> np.ndarray:
        """Return weights that are proportional to the probabilities, with 1 for the likeliest
        token.
        """
        weights = logits - highest
        with np.errstate(over="ignore"):  # a tiny temperature sends all but the best to -inf
            weights *= min(1 / self.temp, 1e30)
        return np.exp(weights, out=weights)

    def _race_of_the_top_k(self, logits: np.ndarray, bonus: np.ndarray) -> int:
        ids = _at_least_the_top(logits, self.top_k)
        weights = self._weights(logits[ids].astype(np.float64), logits[ids].max())
        ranked = np.sort(weights)[::-1][: self.top_k]
        mass = ranked.cumsum()
        least = max(ranked[np.searchsorted(mass, self.top_p * mass[-1])], self.min_p)
        ids = ids[weights >= least]
        return int(ids[(logits[ids] + self.temp * bonus[ids]).argmax()])

    def _race(self, logits: np.ndarray, bonus: np.ndarray) -> int:
        """Sample from all tokens and check the winner afterwards, which avoids a slow sort.

        If `top_p` or `min_p` excludes the winner, every less likely token is excluded too. The
        choice is then repeated among the likelier tokens.
        """
        scores = np.float32(self.temp) * bonus
        scores = np.add(scores, logits, out=scores if logits.dtype == np.float32 else None)
        winner = int(scores.argmax())
        if self.top_p == 1 and not self.min_p:
            return winner
        highest = logits.max()
        if logits[winner] == highest:
            return winner
        total = self._weights(logits, highest).sum() if self.top_p < 1 else np.inf
        ids = np.flatnonzero(logits > logits[winner])
        while len(ids):
            is_likely_enough = self._weights(logits[[winner]], highest)[0] >= self.min_p
            if is_likely_enough and self._weights(logits[ids], highest).sum() < self.top_p * total:
                break
            winner = int(ids[scores[ids].argmax()])
            ids = ids[logits[ids] > logits[winner]]
        return winner


def _at_least_the_top(logits: np.ndarray, k: int) -> np.ndarray:
    """Return the ids of the `k` highest logits, and possibly of a few more.

    The logits are split into groups. The maxima of any k groups are k different tokens, so the
    smallest of those maxima is a lower bound for the top k.
    """
    n_groups = max(len(logits) // 64, min(k, len(logits)))
    best = logits[: len(logits) // n_groups * n_groups].reshape(-1, n_groups).max(axis=0)
    return np.flatnonzero(logits >= np.partition(best, -min(k, n_groups))[-min(k, n_groups)])


class GrammarState(Protocol):
    """A grammar's state within one reply. A `path` is a sequence of guesses beyond that state."""

    def masked(self, logits: np.ndarray, path: Sequence[int]) -> np.ndarray:
        """Return a copy of the logits, with -inf for every token that may not follow the path."""

    def advance(self, tokens: Sequence[int]) -> None:
        """Advance the state by tokens that were added to the reply."""

    def allows(self, path: tuple[int, ...]) -> bool:
        """Return True if the path's last token is allowed. Its earlier tokens must be allowed."""

    def forced(self, path: tuple[int, ...]) -> list[int]:
        """Return the tokens that must follow the path, up to the next point with a choice."""


class Constraint(Protocol):
    def start(self, model: Target) -> GrammarState: ...


@runtime_checkable
class MayBeJson(Protocol):
    is_json: bool  # true for a constraint whose whole answer is JSON


def draw_ahead(sampler: Sampler, position: int, n: int, vocab_size: int) -> None:
    """Start to draw the noise for `n` positions, so that it is ready when their logits are."""
    if sampler.temp:
        noise.draw_ahead(sampler.seed, range(position, position + n + 1), vocab_size)
