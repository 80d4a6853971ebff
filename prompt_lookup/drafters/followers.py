"""What the model has expected after a few tokens, in every row that it was fed.

A rejected guess teaches as much as a kept one: the model has still said what would follow it.
"""

from collections import OrderedDict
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
    """A draft looks at only a few of the contexts that the last pass taught. So averaging is put
    off until a context is looked at, or until `catch_up`, when the device is busy."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Context, Entry] = OrderedDict()  # the oldest first
        self._unmerged: dict[Context, list[Entry]] = {}  # one for each new row
        self.clock = 0  # counts the rows that were learnt from

    @property
    def entries(self) -> OrderedDict[Context, Entry]:
        self.catch_up()
        return self._entries

    def get(self, context: Context) -> Entry:
        if context in self._unmerged:
            self._merge(context)
        return self._entries.get(context, UNKNOWN)

    def after(self, path: Context) -> list[Entry]:
        """An entry for each of the path's contexts."""
        return [self.get(context) for context in contexts_of(path)]

    def learn(self, path: Context, probs: Probs) -> None:
        """The model gave these probabilities to the `LISTED` likeliest tokens after `path`."""
        self.clock += 1
        new = Entry(1, self.clock, probs)
        for context in contexts_of(path):
            self._unmerged.setdefault(context, []).append(new)

    def catch_up(self) -> None:
        for context in list(self._unmerged):
            self._merge(context)
        while len(self._entries) > MOST_CONTEXTS:
            self._entries.popitem(last=False)

    def _merge(self, context: Context) -> None:
        entry = self._entries.pop(context, UNKNOWN)
        for new in self._unmerged.pop(context):
            if entry.rows:
                weight = max(1 / (entry.rows + 1), _LEAST_WEIGHT)
                entry = Entry(entry.rows + 1, new.written, _blend(entry.probs, new.probs, weight))
            else:
                entry = new
        self._entries[context] = entry


def likeliest(probs: Probs) -> Probs:
    best = sorted(probs, key=probs.__getitem__, reverse=True)[:LISTED]
    return {token: probs[token] for token in best}


def _blend(old: Probs, new: Probs, weight: float) -> Probs:
    rest = 1 - weight
    both = {token: rest * prob for token, prob in old.items()}
    for token, prob in new.items():
        both[token] = both.get(token, 0.0) + weight * prob
    return likeliest(both)
