"""Ask a draft model for one token at a time, but only where its answer is worth its time."""

from collections.abc import Sequence
from time import perf_counter

import numpy as np

from prompt_lookup.core.limits import Limits
from prompt_lookup.core.sampling import Sampler
from prompt_lookup.core.target import Target
from prompt_lookup.decoder import Step
from prompt_lookup.drafters.budget import MAX_GUESSES, Budget
from prompt_lookup.drafters.followers import Context, Probs
from prompt_lookup.drafters.predictor import Predictor
from prompt_lookup.drafters.small_model import SmallDecoder

_HOPE = 0.6  # the probability that is expected of the small model's guess, before it is asked
_UNLIKELY = 0.15  # it is not asked about a path that is less likely than this
_RESCUE = 0.6  # at first: the share of lookup's misses that the small model gets right
_DOUBT = 3.0  # that first belief weighs as much as this many recent misses
_WORTH = 1.5  # tokens won by a right guess: itself, and those that can then follow it
_SURE = 0.85  # a lookup with this probability is a copy, and is never questioned
_FIXED_PRICE = 0.2  # what a question costs, in tokens, when the draft size is fixed
_CANDIDATES = 4
_SHARPNESS = 1.4  # a greedy model takes the likeliest token more often than its probability says
_AGREEMENT = 2.0  # how much a lookup's support raises the odds of the small model's candidate
_CEILING = 0.95  # the small model is right at most this often, however sure it is
_MEMORY = 0.9  # running averages keep this share of their past at each update
_NOT_BEHIND = 8  # the small model can catch up on this many tokens at almost no cost


class DraftModel:
    """A small model for `auto` to ask, one token at a time, when the answer is worth its time.

    The price of a question is the tokens that the decoder makes, on average, in that time.
    """

    def __init__(
        self, model: Target, sampler: Sampler | None, n_draft: int | None, budget: Budget
    ) -> None:
        self._decoder = SmallDecoder(model, sampler)
        self._timed = n_draft is None
        self._deepest = MAX_GUESSES if n_draft is None else n_draft
        self._budget = budget
        self._tokens = self._seconds = 0.0  # of recent passes
        self._question_seconds = self._row_seconds = 0.0
        self._rescued = self._missed = 0.0  # recent probability gained by asking, and lacking
        self._read = 0  # the length of the text that it last saw
        self._forgone = 0.0  # tokens lost since then by not asking
        self._spent = 0.0  # seconds, in this pass

    def start(self, history: Sequence[int]) -> None:
        began = perf_counter()
        self._decoder.continued(history, 1)
        self._row_seconds = max(self._row_seconds, (perf_counter() - began) / len(history))
        self._read = len(history)
        self._forgone = 0.0
        self._spent = 0.0

    def settle(self, step: Step) -> float:
        """Take note of a pass, and return the seconds of it that went to questions."""
        self._tokens = _MEMORY * self._tokens + len(step.tokens)
        self._seconds = _MEMORY * self._seconds + step.seconds
        spent = self._spent
        self._spent = 0.0
        return spent

    def consult(
        self, predictor: Predictor, text: Sequence[int], limits: Limits
    ) -> dict[Context, Probs]:
        """Walk down the likeliest path, and ask wherever that is worth it. Returns the answers."""
        advice = {}
        branch = predictor.root
        so_far: list[float] = []  # the probability of each row on the way
        for depth in range(min(self._deepest, limits.depth)):
            probs = predictor.after(branch, limits)
            if self._is_worth_asking(
                len(text) + depth, branch.probability, max(probs.values(), default=0)
            ):
                hoped = so_far + [branch.probability * _HOPE**i for i in (1, 2, 3)]
                if self._timed and self._budget.choose(hoped) <= depth:
                    break  # the answer would not be worth a row
                probs = self._ask([*text, *branch.guesses], depth, probs, limits.sampler)
                advice[branch.path] = probs
            if not probs:
                break
            token = max(probs, key=probs.__getitem__)
            branch = branch.extended(token, probs[token])
            so_far.append(branch.probability)
            is_allowed = not limits.grammar_state or limits.grammar_state.allows(branch.guesses)
            if branch.probability < _UNLIKELY or not is_allowed:
                break
        return advice

    def _is_worth_asking(self, length: int, path_probability: float, looked_up: float) -> bool:
        """Whether to ask for the token that follows a text of `length` tokens.

        `looked_up` is the probability that lookup is right there, if the reply gets so far.
        """
        rescue = (self._rescued + _DOUBT * _RESCUE) / (self._missed + _DOUBT)
        gain = path_probability * (1 - looked_up) * rescue * _WORTH if looked_up < _SURE else 0
        if not self._timed:
            return gain > _FIXED_PRICE
        if not self._seconds:  # first see how long a pass takes
            return False
        rate = self._tokens / self._seconds
        if gain <= rate * self._question_seconds:
            self._question_seconds *= 0.998  # so that one slow answer does not end the asking
            return False
        # After a long copy the small model has much to read before it can answer. We let it
        # catch up once the tokens lost by not asking are worth that time.
        self._forgone += gain - rate * self._question_seconds
        return self._forgone >= rate * self._row_seconds * (length - self._read - _NOT_BEHIND)

    def _ask(self, text: Sequence[int], depth: int, looked_up: Probs, sampler: Sampler) -> Probs:
        """The probabilities of the tokens that may follow `text`, which ends in `depth` guesses."""
        began = perf_counter()
        probs = looked_up
        for step in self._decoder.continued(text, 1, sampler, depth):
            logits = step.logits[0]
            odds = np.exp(_SHARPNESS * (logits - logits.max()))
            if not self._decoder.sampler.is_greedy:  # the large model draws the same numbers
                odds[step.tokens[0]] += odds.sum()
            for token, prob in looked_up.items():
                odds[token : token + 1] *= 1 + _AGREEMENT * prob
            odds *= _CEILING / odds.sum()
            likely = np.flatnonzero(odds > odds.max() / 50)
            best = likely[np.argsort(-odds[likely])[:_CANDIDATES]]
            probs = dict(zip(best.tolist(), odds[best].tolist(), strict=True))
        before, after = (max(x.values(), default=0) for x in (looked_up, probs))
        self._rescued = _MEMORY * self._rescued + max(after - before, 0)
        self._missed = _MEMORY * self._missed + 1 - before
        seconds = perf_counter() - began
        if len(text) - self._read <= _NOT_BEHIND:
            usual = self._question_seconds or seconds
            self._question_seconds = _MEMORY * usual + (1 - _MEMORY) * min(seconds, 3 * usual)
        self._read = len(text)
        self._forgone = 0.0
        self._spent += seconds
        return probs
