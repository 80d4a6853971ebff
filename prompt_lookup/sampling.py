"""One row of logits to one token.

The token depends on the logits, the text before it and the seed, and on nothing else. There is
no random stream for a rejected draft to disturb, so a seed gives one text with any drafter.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from prompt_lookup.ranges import SAMPLING
from prompt_lookup.target import Target


@dataclass(frozen=True)
class Sampler:
    temp: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        for name, allowed in SAMPLING.items():
            allowed.check(name, getattr(self, name))

    def __call__(self, logits: np.ndarray, history: Sequence[int]) -> int:
        if self.repetition_penalty != 1:
            ids, penalty, logits = np.asarray(history), self.repetition_penalty, logits.copy()
            seen = logits[ids]
            logits[ids] = np.where(seen > 0, seen / penalty, seen * penalty)
        if self.temp == 0:
            return int(logits.argmax())

        with np.errstate(over="ignore"):  # a tiny temperature sends all but the best to -inf
            weights = np.exp((logits.astype(np.float64) - logits.max()) / self.temp)  # at most 1
        if self.top_k or self.top_p < 1:
            ranked = np.sort(weights)[::-1][: self.top_k or None]
            mass = ranked.cumsum()
            weights[weights < ranked[np.searchsorted(mass, self.top_p * mass[-1])]] = 0
        weights[weights < self.min_p] = 0

        # A race: each token waits a random time divided by its weight, and the first one wins
        # with exactly its probability. Unlike a walk along the cumulative sum, rounding noise in
        # the logits changes the winner only in a photo finish.
        waits = np.random.default_rng([self.seed, len(history)]).standard_exponential(len(weights))
        return int((weights / waits).argmax())


@dataclass(frozen=True)
class Adjusted(Sampler):
    """A sampler with OpenAI's penalties, which count only the reply's tokens, and its bias."""

    prompt_length: int = 0
    frequency_penalty: float = 0.0  # taken off a token's logit for each time that it was picked
    presence_penalty: float = 0.0  # taken off once, if it ever was
    bias: tuple[tuple[int, float], ...] = ()  # tokens, and what is added to the logit of each

    def __call__(self, logits: np.ndarray, history: Sequence[int]) -> int:
        logits = logits.copy()
        ids, counts = np.unique(np.array(history[self.prompt_length :], int), return_counts=True)
        logits[ids] -= self.frequency_penalty * counts + self.presence_penalty
        for token, amount in self.bias:
            logits[token : token + 1] += amount  # a slice, since a draft model may lack the id
        return super().__call__(logits, history)


class Rules(Protocol):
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
    def start(self, model: Target) -> Rules: ...


def is_greedy(sampler: Sampler) -> bool:
    """Whether it always takes the highest logit. A subclass might not, so it never counts."""
    return type(sampler) is Sampler and sampler.temp == 0 and sampler.repetition_penalty == 1
