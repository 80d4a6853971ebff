"""Part 2 of `auto`: grow the tree one guess at a time, the likeliest first.

A guess is accepted only if all its ancestors are. So guesses are ranked by the probability of their
whole path, which can only fall as the tree grows.
"""

from collections.abc import Iterator, Mapping
from heapq import heappop, heappush
from operator import itemgetter
from typing import NamedTuple

from prompt_lookup.core.limits import Limits
from prompt_lookup.decoder import Draft
from prompt_lookup.drafters.followers import Context, Probs
from prompt_lookup.drafters.origins import Origin
from prompt_lookup.drafters.predictor import Predictor

# Most of the drafting time goes to scoring the tokens that may follow a guess. After a short match,
# we defer that work. We queue a placeholder with a typical probability, and score the real tokens
# only if the placeholder reaches the front of the queue.
_SHORT_MATCH = 3
_USUAL_BEST = 0.4
_USUAL_BEST_WITH_FEEDBACK = 0.5
_NOT_SCORED = -1  # the rank of such a placeholder


class _Candidate(NamedTuple):
    """A guess that is not in the tree yet."""

    priority: float  # the negated probability of its path, because a heap pops the lowest first
    parent: int  # the row that it follows
    rank: int  # its rank among that row's followers


class Tree:
    def __init__(
        self, predictor: Predictor, limits: Limits, advice: Mapping[Context, Probs]
    ) -> None:
        """`advice` has a draft model's probabilities for some paths, overriding the predictor."""
        self._predictor = predictor
        self._limits = limits
        self.advice = advice
        self.draft = Draft()
        self.origins: list[Origin] = []
        self.has_fork = False
        self._rows = [predictor.root]
        self._followers: dict[int, list[tuple[int, float]]] = {}  # each row's, best first
        self._queue: list[_Candidate] = []  # each row's best follower that is not yet taken

    def grow(self) -> Iterator[float]:
        """Add the guess whose whole path is likeliest, yield that probability, and repeat."""
        self._enqueue(0, rank=0)
        while self._queue:
            _, parent, rank = heappop(self._queue)
            if rank == _NOT_SCORED:
                self._enqueue(parent, rank=0)
                continue
            if self._limits.trees:
                self._enqueue(parent, rank + 1)
            row = self._add(parent, *self._followers[parent][rank])
            yield self._rows[row].probability
            if not self._defer(row):
                self._enqueue(row, rank=0)

    def _enqueue(self, row: int, rank: int) -> None:
        """Queue this row's follower of that rank, or the next one that the grammar allows."""
        branch = self._rows[row]
        if row not in self._followers:
            probs = self.advice.get(branch.path) or self._predictor.after(branch, self._limits)
            self._followers[row] = sorted(probs.items(), key=itemgetter(1), reverse=True)
        grammar_state = self._limits.grammar_state
        followers = self._followers[row] if branch.depth < self._limits.depth else []
        for i, (token, probability) in enumerate(followers[rank:], rank):
            if not grammar_state or grammar_state.allows((*branch.guesses, token)):
                heappush(self._queue, _Candidate(-branch.probability * probability, row, i))
                return

    def _defer(self, row: int) -> bool:
        """Defer the scoring of this row's followers if possible. Return True if it was deferred."""
        predictor = self._predictor
        branch = self._rows[row]
        is_usual = self._limits.trees and not (self._limits.grammar_state or self.advice)
        if not (is_usual and predictor.scorer.uses_prior and branch.node.longest <= _SHORT_MATCH):
            return False
        best = _USUAL_BEST_WITH_FEEDBACK if predictor.feedback.is_ready else _USUAL_BEST
        heappush(self._queue, _Candidate(-branch.probability * best, row, _NOT_SCORED))
        return True

    def _add(self, parent: int, token: int, probability: float) -> int:
        """Add a guess to the tree, and return its row."""
        branch = self._rows[parent]
        if probability == 1 and self._limits.grammar_state:
            self.origins.append("grammar")
        elif branch.path in self.advice:
            self.origins.append("draft model")
        else:
            self.origins.append(self._predictor.origin(branch, token))
        self.has_fork |= parent != len(self.draft.tokens)
        self._rows.append(branch.extended(token, probability))
        self.draft.tokens.append(token)
        self.draft.parents.append(parent)
        self.draft.probabilities.append(self._rows[-1].probability)
        return len(self.draft.tokens)
