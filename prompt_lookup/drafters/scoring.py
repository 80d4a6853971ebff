"""Estimate the probability that a guess is the model's pick, from the matches and the prior
together.

A token that some match votes for is scored by a small logistic model, which keeps learning from the
model's real picks. The prior's other tokens share the remaining probability.
"""

from collections.abc import Sequence
from math import exp, log
from operator import mul
from typing import NamedTuple

from prompt_lookup.drafters.matches import CONVINCING, SOURCES_START, Node
from prompt_lookup.drafters.prior import Prior


class Weights(NamedTuple):
    """The logistic model's weight for each feature of a guess, in the order of `Scorer.score`."""

    bias: float
    log_length: float  # the log of the length of its longest match
    share: float  # its share of the votes
    log_share: float
    log_matches: float  # the log of the number of matches that vote for it
    nearby: float  # one of those matches lies just after the last copy
    from_source: float  # its longest match is in a source
    coincidence: float  # high if the match is short and little has been copied lately
    remembered: float  # the share of its votes that came from earlier replies
    # That share divided by the length; old replies have many short matches.
    remembered_if_short: float
    rivals_remembered: float  # the share of all votes that earlier replies gave to other tokens
    prior_prob: float = 0.0  # the square root of its probability in the prior
    prior_rival: float = 0.0  # the prior's probability for the best other token
    prior_if_short: float = 0.0  # `prior_prob` divided by the length; a long match needs no support
    rival_if_short: float = 0.0
    hit_rate: float = 0.0  # how often a match has recently predicted the model's pick
    single: float = 0.0  # the match is one token long


# `bench.py fit-auto` fits these by logistic regression on Mistral-7B's replies. The three weights
# for earlier replies are fitted on recorded conversations.
WITHOUT_PRIOR = Weights(-2.5, 0.6, 2.3, 0.5, 0.5, 0.7, 0.0, -3.0, -1.34, -0.03, 1.44)
WITH_PRIOR = Weights(
    -2.15,
    0.05,
    2.16,
    0.54,
    0.31,
    0.89,
    0.00,
    -0.16,
    -1.37,
    -0.32,
    1.35,
    0.62,
    -1.03,
    2.10,
    0.39,
    0.82,
    -0.83,
)

_LEARNING_RATE = 0.01
_HIT_MEMORY = 0.05  # the newest token's weight in the hit rate
_TRUST_MEMORY = 0.97
_TRUST_DOUBT = 1.5  # hits credited to the prior in advance
_LEAST_TRUST = 0.45  # below this, the prior does not fit the text's language, and is left out


class Scorer:
    def __init__(self, prior: Prior | None, learned: dict[str, list[float]]) -> None:
        """The weights are stored in `learned`, so scorers that share it learn together."""
        self._prior = prior
        self._alone = learned.setdefault("alone", list(WITHOUT_PRIOR))
        self._together = learned.setdefault("together", list(WITH_PRIOR))
        self._hit_rate = 0.2
        # The prior's recent hits, actual and predicted.
        self._prior_hits = self._prior_promised = 0.0
        self._trust = 1.0 if prior else 0.0  # the ratio of actual to predicted hits

    @property
    def uses_prior(self) -> bool:
        return self._trust >= _LEAST_TRUST

    def priors(self, node: Node, token: int) -> tuple[dict[int, float], dict[int, float]]:
        """Return the prior's probabilities after a scored node, and after its last token alone."""
        if not (self._prior and self.uses_prior):
            return {}, {}
        return node.expected or {}, self._prior.after((token,))

    def score(self, node: Node, children: dict[int, Node], path: Sequence[int]) -> dict[int, float]:
        """Return the probability of each token that may follow `path`, which ends at `node`."""
        prior = self._prior if node.longest < CONVINCING else None  # a long copy needs no prior
        expected = node.expected = prior.after(path) if prior else {}
        together = prior and self.uses_prior
        probs = {}
        # The probability not taken by matched tokens: in our estimate, and in the prior's.
        left = unclaimed = 1.0
        if children:
            weights = self._together if together else self._alone
            total = sum([length * length for length in node.matches.values()])
            remembered = sum([child.remembered for child in children.values()])
            cold = max(0.5 - self._hit_rate, 0)
            first, second, *_ = expected.values() if together else (0.0, 0.0)
            for token, child in children.items():
                length = child.longest - 1
                share = child.votes / total
                features: tuple[float, ...] = (
                    1,
                    log(length),
                    share,
                    log(share),
                    log(len(child.matches)),
                    child.nearby,
                    SOURCES_START <= child.place < 0,
                    cold / length,
                    child.remembered / child.votes,
                    child.remembered / child.votes / length,
                    (remembered - child.remembered) / total,
                )
                if together:
                    given = expected.get(token, 0.0)
                    unclaimed -= given
                    support = given**0.5
                    rival = second if given == first else first
                    features += (support, rival, support / length, rival / length)
                    features += (self._hit_rate, length == 1)
                prob = 1 / (1 + exp(-sum(map(mul, weights, features))))
                child.features = features
                child.probability = prob
                probs[token] = prob
                left -= prob
        if not together:
            return probs
        scale = min(self._trust, 1.0) * max(left, 0.02) / max(unclaimed, 0.2)
        return {token: given * scale for token, given in expected.items()} | probs

    def learn(self, node: Node, token: int) -> None:
        """Update the weights, given that the model picked `token` after this scored node."""
        children = node.children or {}
        for guess, child in children.items():
            weights = self._together if len(child.features) == len(WITH_PRIOR) else self._alone
            step = _LEARNING_RATE * ((guess == token) - child.probability)
            for i, x in enumerate(child.features):
                weights[i] += step * x
        self._hit_rate += _HIT_MEMORY * ((token in children) - self._hit_rate)
        if node.expected:
            self._prior_hits = _TRUST_MEMORY * self._prior_hits + (token in node.expected)
            promised = sum(node.expected.values())
            self._prior_promised = _TRUST_MEMORY * self._prior_promised + promised
            self._trust = (self._prior_hits + _TRUST_DOUBT) / (self._prior_promised + _TRUST_DOUBT)
