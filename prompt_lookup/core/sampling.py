"""One row of logits to one token.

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
    frequency_penalty: float = 0.0  # taken off a token's logit for each time that it was picked
    presence_penalty: float = 0.0  # taken off once, if it ever was
    prompt_length: int = 0
    bias: tuple[tuple[int, float], ...] = ()  # tokens, and what is added to the logit of each

    def __post_init__(self) -> None:
        for name, allowed in SAMPLING.items():
            allowed.check(name, vars(self)[name])

    @property
    def penalises(self) -> bool:
        penalties = self.frequency_penalty, self.presence_penalty, self.repetition_penalty - 1
        return bool(self.bias) or any(penalties)

    @property
    def is_greedy(self) -> bool:
        """Whether this always picks the highest logit. A subclass might not, so it never counts."""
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

        # A race: each token's logit gets a random bonus, and the highest sum wins. With Gumbel's
        # noise, each wins with exactly its probability. Unlike a walk along the cumulative sum,
        # rounding in the logits changes the winner only in a photo finish.
        bonus = noise.at(self.seed, len(history), len(logits))
        if self.top_k:
            return self._race_of_the_top_k(logits, bonus)
        return self._race(logits, bonus)

    def _weights(self, logits: np.ndarray, highest: float) -> np.ndarray:
        """In proportion to the probabilities. The likeliest token has 1."""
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
        """Sorting a vocabulary is slow. So all tokens race, and we check the winner afterwards.

        If `top_p` or `min_p` shuts it out, they shut out every less likely token too. The race is
        then decided among the likelier ones.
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
    """The ids of the `k` highest logits, and of a few more.

    The logits are dealt into groups. The best of k groups are k tokens, so the least of those is a
    floor for the top k.
    """
    n_groups = max(len(logits) // 64, min(k, len(logits)))
    best = logits[: len(logits) // n_groups * n_groups].reshape(-1, n_groups).max(axis=0)
    return np.flatnonzero(logits >= np.partition(best, -min(k, n_groups))[-min(k, n_groups)])


class GrammarState(Protocol):
    """A grammar, as far as one reply has got. A `path` is some guesses beyond that point."""

    def masked(self, logits: np.ndarray, path: Sequence[int]) -> np.ndarray:
        """A copy, with -inf for every token that may not follow the path."""

    def advance(self, tokens: Sequence[int]) -> None:
        """These tokens have joined the reply."""

    def allows(self, path: tuple[int, ...]) -> bool:
        """Whether the path's last token may follow the others, which are allowed."""

    def forced(self, path: tuple[int, ...]) -> list[int]:
        """The tokens that must follow the path, up to the next choice."""


class Constraint(Protocol):
    def start(self, model: Target) -> GrammarState: ...


@runtime_checkable
class MayBeJson(Protocol):
    is_json: bool  # of a constraint: the whole answer is JSON


def draw_ahead(sampler: Sampler, position: int, n: int, vocab_size: int) -> None:
    """Start to draw the noise for `n` positions, so that it is ready when their logits are."""
    if sampler.temp:
        noise.draw_ahead(sampler.seed, range(position, position + n + 1), vocab_size)
