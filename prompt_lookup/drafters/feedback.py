"""Guess from the logits that earlier passes have already computed.

Each pass gives the model's probabilities after every row, and the reply needs only a few tokens of
that. The rest hints at what comes next:

- The same few tokens may have ended an earlier row. followers.py keeps what the model said then.
- We guessed "big" and the model wrote "large". What it would put after "big" is a good guess.
- A runner-up for the last token often comes next, and so does what would have followed it.

Alone, each hint is weak. A small network weighs them together with lookup's own opinion, and gives
each candidate one probability. scripts/fit_feedback.py fits its weights.
"""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.resources import files
from itertools import chain, count, islice
from math import log1p
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from prompt_lookup.decoder import Step
from prompt_lookup.drafters.followers import LISTED, Context, Followers, Probs, likeliest

LIKELIEST = 16  # tokens that are read from each row
_MOST_ROWS = 16  # rows learned from per pass; a larger draft is a copy, which needs no feedback
_RUNNERS_UP = 4  # how many of a row's runners-up have their own followers looked up
_RECENT = 12  # a word rarely repeats within this many tokens
_UNLISTED = 1e-3  # the probability that we assume for a token that is not among a row's likeliest
_CORRECTION_RATE = 0.02

_GAIN = 0.15  # about this share of the accepted guesses would be lost without feedback
_FADING = 0.95  # the decay of the running sums at each pass
_RETRY = 0.995  # while feedback is off, its remembered cost shrinks, so that it is tried again


@cache
def _weights() -> dict[str, np.ndarray]:
    stored = json.loads((files("prompt_lookup") / "data" / "feedback.json").read_bytes())
    return {name: np.array(values, np.float32) for name, values in stored["weights"].items()}


def encode(opinions: np.ndarray) -> np.ndarray:
    """Return the network's inputs for each candidate. Logarithms separate small probabilities."""
    return np.concatenate([np.sqrt(opinions), np.log(opinions + 1e-3)]).T


class Question(NamedTuple):
    """A path whose next token is to be scored, with what `auto` knows without any logits."""

    path: Context
    depth: int  # how many of its last tokens are guesses
    matched: int  # the length of its longest match
    temp: float
    looked_up: Probs  # probabilities from the matches and the prior together
    priors: tuple[Probs, Probs]  # the prior alone: after the path, and after its last token


class Feedback:
    def __init__(self, followers: Followers, timed: bool) -> None:
        """If `timed`, feedback turns itself off while it costs more time than it saves."""
        self.followers = followers
        self._timed = timed
        # Added to every score, to calibrate the probabilities for this model.
        self._correction = 0.0
        # feedback's time per pass: on average, and in this pass.
        self._own_seconds = self._spent = 0.0
        self._passes = self._seconds = self._tokens = self._kept_guesses = 0.0  # recent sums
        self.pays = True
        self.start(())

    def start(self, history: Sequence[int]) -> None:
        """Reset the state for a new reply."""
        self._in_prompt = dict.fromkeys(history, 1.0)
        self._recent = list(history[-_RECENT:])
        self._last: Probs = {}  # the probabilities of the row that produced the last token
        self._picked = 0.0  # that token's probability
        # The rejected alternatives' weights and rows.
        self._siblings: list[tuple[float, Probs]] = []
        self._listed: Counter[int] = Counter()  # how many of this reply's rows listed each token
        self._n_rows = 0
        # This draft's predictions and their sums.
        self._promised: dict[Context, tuple[Probs, float]] = {}

    @property
    def is_ready(self) -> bool:
        """True if the last pass's logits are known, which is never the case in a replay."""
        return bool(self._last)

    def probs(self, question: Question) -> Probs:
        """Return each candidate's probability. The total is less than 1."""
        began = perf_counter()
        weights = _weights()
        tokens, opinions, situation = self.evidence(question)
        hidden = encode(opinions).dot(weights["opinions"])
        hidden += np.array(situation, np.float32).dot(weights["situation"])
        scores = np.maximum(hidden, 0).dot(weights["output"])
        odds = np.exp(scores + self._correction).tolist()
        total = sum(odds)  # the odds that no candidate is right are fixed at 1
        probs = {token: each / (1 + total) for token, each in zip(tokens, odds, strict=True)}
        self._promised[question.path] = probs, total / (1 + total)
        self._spent += perf_counter() - began
        return probs

    def evidence(self, question: Question) -> tuple[list[int], np.ndarray, list[float]]:
        """Return the candidates, their scores (sources, candidates), and context features."""
        path, depth, matched, temp, looked_up, priors = question
        entries = self.followers.after(path)
        is_first = depth == 0
        offers = [looked_up, *priors, *(entry.probs for entry in entries)]
        if is_first:
            offers += [self._last, _mix(self._siblings), self._after_runners_up(path[-1])]
        else:
            offers += [{}, {}, {}]
        tokens = list(dict.fromkeys(chain(*offers)))
        # These sources add no candidates. They only score the candidates of the other sources.
        recent = dict.fromkeys((*self._recent, *path), 1.0)
        remarks = [{} if is_first else self._last, {path[-1]: 1.0}, recent]
        opinions = _table(tokens, offers, [*remarks, self._in_prompt, self._listed])
        opinions[-1] /= self._n_rows + 10

        clock = self.followers.clock
        situation = [1.0, is_first, depth == 1, min(temp, 1.5), log1p(matched), self._picked]
        situation.append(max(looked_up.values(), default=0.0))
        situation.append(max(self._siblings, default=(0,), key=lambda x: x[0])[0] * is_first)
        for rows, written, probs in entries:
            is_fresh = rows > 0 and clock - written < _MOST_ROWS
            situation += log1p(min(rows, 30)), is_fresh, next(iter(probs.values()), 0.0)
        return tokens, opinions, situation

    def _after_runners_up(self, picked: int) -> Probs:
        """Return the followers of the model's runners-up, which often fit the picked token too."""
        best = islice(self._last.items(), _RUNNERS_UP + 1)
        found = [(p**0.5, self.followers.get((t,)).probs) for t, p in best if t != picked]
        return _mix([(weight, probs) for weight, probs in found if probs])

    def learn(self, step: Step, tail: Context) -> None:
        """Learn from a pass's logits. `tail` is the end of the text before that pass."""
        began = perf_counter()
        read = step.output.likeliest if step.output else None
        self._correct(step, tail)
        self._last = {}
        self._recent = (self._recent + step.tokens)[-_RECENT:]
        if read is not None:
            self._read(step, tail, read.tokens, read.probs)
            self._spent += read.seconds + perf_counter() - began
        if self._timed:
            self._weigh_cost(step)

    def _read(
        self, step: Step, tail: Context, tokens: list[list[int]], probs: list[list[float]]
    ) -> None:
        self.followers.catch_up()
        draft = step.draft
        last = step.rows[-1]
        paths = [tail[-3:]]
        for token, parent in zip(draft.tokens, draft.parents, strict=True):
            paths.append((*paths[parent][-2:], token))
        self._last = dict(zip(tokens[last], probs[last], strict=True))
        self._picked = self._last.get(step.tokens[-1], 0.0)
        self._siblings = []
        # The accepted rows are learned last, so that they have the most weight.
        rejected = [row for row in reversed(range(len(paths))) if row not in step.rows]
        for row in [*rejected, *step.rows][-_MOST_ROWS:]:
            listed = dict(zip(tokens[row][:LISTED], probs[row], strict=False))
            self.followers.learn(paths[row], listed)
            self._listed.update(tokens[row])
            self._n_rows += 1
            if row and draft.parents[row - 1] == last:
                likeness = self._last.get(draft.tokens[row - 1], _UNLISTED) ** 0.5
                self._siblings.append((likeness, listed))

    def _correct(self, step: Step, path: Context) -> None:
        """Calibrate the scores: raise them if candidates are right more often than predicted."""
        for token in step.tokens:
            if path in self._promised:
                probs, promised = self._promised[path]
                self._correction += _CORRECTION_RATE * ((token in probs) - promised)
            path = (*path, token)
        self._promised = {}

    def _weigh_cost(self, step: Step) -> None:
        if self._spent:
            usual = self._own_seconds or self._spent
            self._own_seconds = _FADING * usual + (1 - _FADING) * min(self._spent, 3 * usual)
        else:
            self._own_seconds *= _RETRY
        self._spent = 0.0
        self._passes = _FADING * self._passes + 1
        self._seconds = _FADING * self._seconds + step.seconds
        self._tokens = _FADING * self._tokens + len(step.tokens)
        self._kept_guesses = _FADING * self._kept_guesses + len(step.tokens) - 1
        # One accepted guess is credited in advance, because the first passes have no results yet.
        saved = _GAIN * (self._kept_guesses + 1) * self._seconds / max(self._tokens, 1)
        self.pays = saved > self._own_seconds * self._passes


def _table(
    tokens: list[int], offers: list[Probs], remarks: list[Mapping[int, float]]
) -> np.ndarray:
    """Return each source's score for each token, (sources, tokens). Most scores are 0."""
    table = np.zeros((len(offers) + len(remarks), len(tokens)), np.float32)
    cells: Any = table.ravel().data  # a memoryview sets single numbers much faster than NumPy
    column = dict(zip(tokens, count()))
    start = 0
    for offer in offers:
        for token, prob in offer.items():
            cells[start + column[token]] = prob
        start += len(tokens)
    for remark in remarks:
        for token in column.keys() & remark.keys():
            cells[start + column[token]] = remark[token]
        start += len(tokens)
    return table


def _mix(opinions: list[tuple[float, Probs]]) -> Probs:
    """Return the weighted average of several rows' probabilities."""
    mixed: Probs = {}
    total = sum(weight for weight, _ in opinions) or 1.0
    for weight, probs in opinions:
        share = weight / total
        for token, prob in probs.items():
            mixed[token] = mixed.get(token, 0.0) + share * prob
    return likeliest(mixed)
