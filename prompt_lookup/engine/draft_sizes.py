"""Divide the rows of a shared pass among the guesses of its replies.

With many replies, few guesses are worth a row, but finding that out still takes each drafter some
time in every pass. When that costs more than the guesses gain, the drafters skip most passes.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from heapq import merge
from itertools import repeat

from prompt_lookup.drafters.auto import AutoDrafter
from prompt_lookup.drafters.budget import MAX_GUESSES, Budget

_FADING = 0.85  # the decay of the running sum at each pass that drafts
_FIRST_TRIES = 12  # passes that always draft, so that the budget can learn the costs
_PAUSE = 7  # passes to skip before drafting is tried again


class DraftSizes:
    """Sizes the drafts for one number of replies, because each number has its own cost curve."""

    def __init__(self, replies: int, budget: Budget) -> None:
        self._replies = replies
        self._budget = budget
        self._expected: float | None = None  # the expected accepted guesses, if we sized all drafts
        self._saved = 0.0  # the seconds that drafting has saved recently
        self._tries = 0
        self._to_skip = 0

    def divide(
        self, drafters: Sequence[AutoDrafter], candidates: Sequence[Iterator[float]]
    ) -> None:
        """Give the worthwhile rows to the likeliest guesses, whichever reply they belong to.

        The `candidates` are each drafter's own, and are read only as far as needed.
        """
        self._expected = None
        self._to_skip -= 1
        if not drafters or self._to_skip >= 0:
            for drafter in drafters:
                drafter.skip_pass()
            return

        read: list[tuple[float, int]] = []  # a guess's probability, and its drafter's number

        def best_first() -> Iterator[float]:
            numbered = (zip(own, repeat(i)) for i, own in enumerate(candidates))
            for guess in merge(*numbered, key=lambda guess: -guess[0]):
                read.append(guess)
                yield guess[0]

        n_guesses = self._budget.choose(best_first(), replies=self._replies)
        sizes = Counter(i for _, i in read[:n_guesses])
        for i, drafter in enumerate(drafters):
            drafter.set_draft_size(sizes[i])
        if len(drafters) == self._replies:
            self._expected = sum(prob for prob, _ in read[:n_guesses])

    def learn(self, n_guesses: int, seconds: float, drafting: float, learning: float) -> None:
        """Record a pass.

        `seconds` includes `drafting`, and `learning` is the drafters' time after it.
        """
        if self._expected is None or n_guesses > MAX_GUESSES:
            return
        self._budget.learn(n_guesses, seconds)
        # Compare the pass with the plain passes that would produce the same number of tokens.
        plain = (self._budget.seconds(0) - drafting) * (1 + self._expected / self._replies)
        saved = plain - self._budget.seconds(n_guesses) - learning
        self._saved = _FADING * self._saved + saved
        self._tries += 1
        if self._saved < 0 and self._tries >= _FIRST_TRIES:
            self._to_skip = _PAUSE
