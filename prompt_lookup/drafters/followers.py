"""What the model has expected after a few tokens, in every row that it was fed.

A rejected guess teaches as much as a kept one: the model has still said what would follow it.
"""

from collections import OrderedDict
from operator import itemgetter
from typing import NamedTuple

Probs = dict[int, float]  # of each token that may come next, the best first
Context = tuple[int, ...]

ANY = -2  # in a context, it stands for whatever token came last
LISTED = 8  # followers of one context
MOST_CONTEXTS = 50_000  # about 40 MB
_LEAST_WEIGHT = 0.45  # of a new row in a context's average, so that old rows fade


class Entry(NamedTuple):
    rows: int  # how many have ended in this context
    written: int  # when the last one did, by the table's clock
    probs: Probs  # their average; several entries may share it, so it is never changed


UNKNOWN = Entry(0, 0, {})


def contexts_of(path: Context) -> tuple[Context, ...]:
    """The last one, two and three tokens; and the last but one, whatever followed that."""
    return path[-1:], path[-2:], path[-3:], (*path[-2:-1], ANY)


class Followers:
    def __init__(self) -> None:
        self.entries: OrderedDict[Context, Entry] = OrderedDict()  # the oldest first
        self.clock = 0  # counts the rows that were learnt from

    def after(self, path: Context) -> list[Entry]:
        """An entry for each of the path's contexts."""
        return [self.entries.get(context, UNKNOWN) for context in contexts_of(path)]

    def learn(self, path: Context, probs: Probs) -> None:
        """The model gave these probabilities to the `LISTED` likeliest tokens after `path`."""
        self.clock += 1
        first = Entry(1, self.clock, probs)
        for context in contexts_of(path):
            old = self.entries.pop(context, None)
            if old is None:
                self.entries[context] = first
            else:
                weight = max(1 / (old.rows + 1), _LEAST_WEIGHT)
                average = _blend(old.probs, probs, weight)
                self.entries[context] = Entry(old.rows + 1, self.clock, average)
        self.trim()

    def trim(self) -> None:
        while len(self.entries) > MOST_CONTEXTS:
            self.entries.popitem(last=False)


def likeliest(probs: Probs) -> Probs:
    return dict(sorted(probs.items(), key=itemgetter(1), reverse=True)[:LISTED])


def _blend(old: Probs, new: Probs, weight: float) -> Probs:
    rest = 1 - weight
    both = {token: rest * prob for token, prob in old.items()}
    for token, prob in new.items():
        both[token] = both.get(token, 0.0) + weight * prob
    return likeliest(both)
