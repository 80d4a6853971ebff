"""How `auto` uses a draft model: it asks for one token at a time, where that is worth the time."""

from collections.abc import Sequence
from math import exp, log
from time import perf_counter
from typing import NamedTuple

import numpy as np

from prompt_lookup.core.limits import Limits
from prompt_lookup.core.sampling import Sampler
from prompt_lookup.decoder import Step
from prompt_lookup.drafters.budget import MAX_GUESSES, Budget
from prompt_lookup.drafters.followers import Context, Probs
from prompt_lookup.drafters.predictor import Branch, Predictor
from prompt_lookup.drafters.small_model import AnyDraftModel, SmallModel

# When to ask.
_SURE = 0.9  # a lookup with this probability is a copy, and is never questioned
_UNLIKELY = 0.1  # no question is asked about a path that is less likely than this
_EXPECTED_PROBABILITY = (
    0.65  # the probability that is expected of the draft model's guess, before it is asked
)
_TOKENS_PER_HIT = 1.5  # tokens won by a right guess: itself, and those that can then follow it
# With a fixed draft size nothing is timed. A question then costs this many tokens for each guess,
# because a larger draft makes more tokens in the same time.
_FIXED_PRICE = 0.025
_MAX_PRICED_SIZE = 7  # larger drafts add few tokens, so the price stops rising at this size
_NOT_BEHIND = 8  # the draft model can catch up on this many tokens at almost no cost
_MOST_AHEAD = 4  # the most lookup guesses that are fed along with a question
_LEAST_AHEAD = 0.15  # each must have at least this probability of being reached

# The rescue rate is the share of the probability that lookup lacks and that an answer supplies.
_FIRST_RESCUE = 0.45  # our belief before any answer has been checked
_PRIOR_MISSES = 4.0  # that belief weighs as much as this many misses

# Trust is the probability that the draft model knows this kind of text at all. It is kept as log
# odds. A model that does has the right token among its candidates about 85% of the time.
_FIRST_TRUST = 2.0
_MOST_TRUST = 8.0
_HIT = log(0.85 / 0.1)
_MISS = log(0.15 / 0.9)
_RECOVERY_PER_PASS = (
    0.02  # added at each pass, so that a model is tried again when the text changes
)

# How an answer is combined with lookup's probabilities.
_CANDIDATES = 6
_SHARPNESS = 1.5  # a greedy model takes the likeliest token more often than its probability says
_LOOKUP_SHARE = 0.1  # the weight of a token that only lookup offers
_AGREEMENT = 2.0  # how much lookup's support raises the odds of a candidate
_NEITHER = 0.08  # the odds that both are wrong

_MEMORY = 0.9  # running averages of times keep this share of their past at each update
_LONG_MEMORY = 0.99  # the same for the rescue rate, at each pass


class _Opinions(NamedTuple):
    """Three estimates of one token's probabilities, kept until that token is known."""

    looked_up: Probs
    answer: Probs
    combined: Probs


class DraftModel:
    """A small model for `auto` to ask, one token at a time, when the answer is worth its time.

    The price of a question is the number of tokens that the decoder makes, on average, in its time.
    """

    def __init__(
        self, model: AnyDraftModel, sampler: Sampler | None, n_draft: int | None, budget: Budget
    ) -> None:
        self._small = SmallModel(model, sampler)
        self._timed = n_draft is None
        self._deepest = MAX_GUESSES if n_draft is None else n_draft
        self._budget = budget
        self._tokens = self._seconds = 0.0  # running sums over recent passes
        self._question_seconds = self._row_seconds = 0.0
        self._rescued = self._missed = 0.0  # the recent sums whose ratio is the rescue rate
        self._log_trust = _FIRST_TRUST
        self._opinions: dict[Context, _Opinions] = {}  # one for each question of this pass
        self._forgone = 0.0  # tokens lost by not asking, since the last question
        self._spent = 0.0  # the seconds spent on questions in this pass

    @property
    def _rescue_rate(self) -> float:
        return max(self._rescued + _PRIOR_MISSES * _FIRST_RESCUE, 0) / (
            self._missed + _PRIOR_MISSES
        )

    @property
    def _trust(self) -> float:
        return 1 / (1 + exp(-self._log_trust))

    def start(self, history: Sequence[int]) -> None:
        began = perf_counter()
        self._small.start(history)
        self._row_seconds = max(self._row_seconds, (perf_counter() - began) / len(history))
        self._opinions = {}
        self._forgone = 0.0
        self._spent = 0.0

    def settle(self, step: Step) -> float:
        """Learn from a pass, and return the seconds of it that were spent on questions."""
        self._small.extend(step.tokens)
        self._tokens = _MEMORY * self._tokens + len(step.tokens)
        self._seconds = _MEMORY * self._seconds + step.seconds
        self._rescued *= _LONG_MEMORY
        self._missed *= _LONG_MEMORY
        for depth, token in enumerate(step.tokens):
            if opinions := self._opinions.get(tuple(step.tokens[:depth])):
                before = opinions.looked_up.get(token, 0.0)
                self._rescued += opinions.combined.get(token, 0.0) - before
                self._missed += 1 - before
                self._log_trust += _HIT if token in opinions.answer else _MISS
        self._log_trust = min(self._log_trust + _RECOVERY_PER_PASS, _MOST_TRUST)
        self._opinions = {}
        spent = self._spent
        self._spent = 0.0
        return spent

    def consult(self, predictor: Predictor, limits: Limits) -> dict[Context, Probs]:
        """Ask along the likeliest path, where that pays. Return the improved probabilities."""
        advice = {}
        branch = predictor.root
        so_far: list[float] = []  # the probability of each row on the way
        for _ in range(min(self._deepest, limits.depth)):
            probs = predictor.after(branch, limits)
            if max(probs.values(), default=0) < _SURE:
                logits = self._answer(predictor, branch, probs, so_far, limits)
                if logits is not None:
                    probs = advice[branch.path] = self._combine(logits, branch, probs, limits)
            if not probs:
                break
            branch = _likeliest_child(branch, probs)
            so_far.append(branch.probability)
            is_allowed = not limits.grammar_state or limits.grammar_state.allows(branch.guesses)
            if branch.probability < _UNLIKELY or not is_allowed:
                break
        return advice

    def _answer(
        self,
        predictor: Predictor,
        branch: Branch,
        looked_up: Probs,
        so_far: list[float],
        limits: Limits,
    ) -> np.ndarray | None:
        """Return the draft model's logits after the branch, if they are free or worth the time."""
        began = perf_counter()
        reader = self._small.reader
        unread = reader.unread
        logits = None if unread else reader.known(branch.guesses)
        if logits is None and self._is_worth_asking(branch, looked_up, so_far, unread):
            logits = reader.ask(branch.guesses, self._ahead(predictor, branch, looked_up, limits))
            self._forgone = 0.0
            if unread <= _NOT_BEHIND:
                seconds = perf_counter() - began
                usual = self._question_seconds or seconds
                self._question_seconds = _MEMORY * usual + (1 - _MEMORY) * min(seconds, 3 * usual)
        self._spent += perf_counter() - began
        return logits

    def _is_worth_asking(
        self, branch: Branch, looked_up: Probs, so_far: list[float], unread: int
    ) -> bool:
        missed = branch.probability * (1 - max(looked_up.values(), default=0))
        gain = missed * self._trust * self._rescue_rate * _TOKENS_PER_HIT
        if not self._timed:
            return gain > _FIXED_PRICE * min(self._deepest, _MAX_PRICED_SIZE)
        if not self._seconds:  # first see how long a pass takes
            return False
        rate = self._tokens / self._seconds
        if gain <= rate * self._question_seconds:
            self._question_seconds *= 0.998  # so that one slow answer does not end the asking
            return False
        hoped = so_far + [branch.probability * _EXPECTED_PROBABILITY**i for i in (1, 2, 3)]
        if self._budget.choose(hoped) <= branch.depth:
            return False  # the answer would not be worth a row of the target's pass
        # After a long copy the draft model has much to read before it can answer. We let it
        # catch up once the tokens lost by not asking are worth that time.
        self._forgone += gain - rate * self._question_seconds
        return self._forgone >= rate * self._row_seconds * (unread - _NOT_BEHIND)

    def _ahead(self, predictor: Predictor, branch: Branch, probs: Probs, limits: Limits) -> Context:
        """Return lookup's own guesses after the branch, as a draft for the draft model."""
        end = branch._replace(probability=1.0)
        deepest = min(branch.depth + _MOST_AHEAD, self._deepest - 1, limits.depth - 1)
        while (
            end.depth < deepest and end.probability * max(probs.values(), default=0) > _LEAST_AHEAD
        ):
            end = _likeliest_child(end, probs)
            if limits.grammar_state and not limits.grammar_state.allows(end.guesses):
                break
            probs = predictor.after(end, limits)
        return end.guesses[branch.depth :]

    def _combine(
        self, logits: np.ndarray, branch: Branch, looked_up: Probs, limits: Limits
    ) -> Probs:
        """Return the probabilities of the next token, given both the answer and the lookup."""
        answer = _likeliest_tokens(logits)
        sampler = self._small.sampler_for(limits.sampler)
        if not sampler.is_greedy:  # the target draws the same numbers, so it often picks the same
            pick = self._small.pick(logits, branch.guesses, sampler)
            answer = {token: prob / 2 for token, prob in answer.items()}
            answer[pick] = answer.get(pick, 0.0) + 0.5
        odds = {}
        for token in answer | looked_up:
            support = looked_up.get(token, 0.0)
            odds[token] = answer.get(token, 0.0) + _LOOKUP_SHARE * support
            odds[token] *= 1 + _AGREEMENT * support
        total = sum(odds.values()) + 1 - sum(answer.values()) + _NEITHER
        combined = {token: each / total for token, each in odds.items()}
        self._opinions[branch.guesses] = _Opinions(looked_up, answer, combined)
        trust = self._trust
        return {
            token: trust * prob + (1 - trust) * looked_up.get(token, 0.0)
            for token, prob in combined.items()
        }


def _likeliest_child(branch: Branch, probs: Probs) -> Branch:
    token = max(probs, key=probs.__getitem__)
    return branch.extended(token, probs[token])


def _likeliest_tokens(logits: np.ndarray) -> Probs:
    highest = logits.max()
    ids = np.flatnonzero(logits > highest - 6)  # all others together have almost no probability
    probs = np.exp(_SHARPNESS * (logits[ids] - highest))
    probs /= probs.sum()
    best = np.argpartition(probs, -min(_CANDIDATES, len(ids)))[-_CANDIDATES:]
    return dict(zip(ids[best].tolist(), probs[best].tolist(), strict=True))
