"""The model's predictions after each short context, averaged over every row that it was fed.

A rejected guess teaches as much as an accepted one: the model has still said what would follow it.
"""

from collections import OrderedDict
from typing import NamedTuple

Probs = dict[int, float]  # the probability of each possible next token, best first
Context = tuple[int, ...]

ANY = -2  # in a context, this matches any last token
LISTED = 8  # the number of followers stored for each context
MOST_CONTEXTS = 50_000  # about 40 MB
_LEAST_WEIGHT = 0.45  # the least weight of a new row in a context's average, so that old rows fade


class Entry(NamedTuple):
    rows: int  # how many rows have ended in this context
    written: int  # the table's clock when the last of them was added
    probs: Probs  # their average; entries may share this dictionary, so it is never changed


UNKNOWN = Entry(0, 0, {})


def contexts_of(path: Context) -> tuple[Context, ...]:
    """Return a path's contexts: its last one, two and three tokens, and its next-to-last token."""
    return path[-1:], path[-2:], path[-3:], (*path[-2:-1], ANY)


class Followers:
    """A table of followers for each context, which is updated lazily.

    A draft reads only a few of the contexts from the last pass. So new rows are averaged in only
    when their context is read, or in `catch_up`, which runs while the device is busy.
    """

    def __init__(self) -> None:
        self._entries: OrderedDict[Context, Entry] = OrderedDict()  # the oldest first
        self._unmerged: dict[Context, list[Entry]] = {}  # the rows that are not averaged in yet
        self.clock = 0  # the number of rows learned so far

    @property
    def entries(self) -> OrderedDict[Context, Entry]:
        self.catch_up()
        return self._entries

    def get(self, context: Context) -> Entry:
        if context in self._unmerged:
            self._merge(context)
        return self._entries.get(context, UNKNOWN)

    def after(self, path: Context) -> list[Entry]:
        """Return an entry for each of the path's contexts."""
        return [self.get(context) for context in contexts_of(path)]

    def learn(self, path: Context, probs: Probs) -> None:
        """Record the model's probabilities for the `LISTED` likeliest tokens after `path`."""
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
