"""Guess the most common follower of the longest context that has occurred before."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from prompt_lookup.decoder import Draft
from prompt_lookup.drafters.index import BOUNDARY, IndexedDrafter
from prompt_lookup.drafters.origins import Found


@dataclass
class _Counts:
    counts: Counter[int] = field(default_factory=Counter)
    best: int = BOUNDARY  # the most common follower; a tie goes to the first to reach that count
    place: int | None = None  # where `best` was last counted, unless that was in a source
    # How many places of each index are counted.
    done: list[int] = field(default_factory=lambda: [0, 0])


class NgramDrafter(IndexedDrafter):
    """Adaptive N-gram Parallel Decoding (Ou et al., 2024, arXiv 2404.08698).

    Count the followers of a context, in the prompt and in the reply as it grows. To draft, append
    the most common follower of the longest known context, `n_draft` times. The sizes are those of
    the context, so the defaults are the paper's N = 5 and K = 7.
    """

    def __init__(self, n_draft: int = 7, ngram_max: int = 4, ngram_min: int = 1) -> None:
        super().__init__(ngram_max, ngram_min)
        self._n_draft = n_draft
        self._tallies: dict[tuple[int, ...], _Counts] = {}

    def propose(self) -> Draft:
        text = self.tokens[-self.ngram_sizes[0] :]
        start = len(text)
        origins = []
        for _ in range(self._n_draft):
            for n in self.ngram_sizes:
                context = tuple(text[-n:])
                tally = self._tally(context)
                if tally.counts:
                    text.append(tally.best)
                    origins.append(Found(tally.place, len(context), tally.counts[tally.best]))
                    break
            else:
                break
        if not origins:
            return Draft(reason="the last tokens have no earlier match" if self._n_draft else "")
        return Draft(text[start:], matched=origins[0].matched, origins=origins)

    def _tally(self, context: tuple[int, ...]) -> _Counts:
        """Return the counts of the context's followers, updating them with any new places."""
        tally = self._tallies.get(context) or _Counts()
        for i, text in enumerate((self.sources, self.text_index)):
            places = text.after(context)
            for at in places[tally.done[i] :]:
                if (token := text.tokens[at]) != BOUNDARY:
                    tally.counts[token] += 1
                    if token == tally.best or tally.counts[token] > tally.counts[tally.best]:
                        tally.best = token
                        tally.place = at if text is self.text_index else None
            tally.done[i] = len(places)
        if tally.counts:
            self._tallies[context] = tally
        return tally

    def on_start(self, history: Sequence[int]) -> None:
        self._tallies.clear()  # the text may have been rewritten
        super().on_start(history)
