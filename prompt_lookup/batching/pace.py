"""Whether a full batch should draft at all.

With many replies, few guesses are worth a row, but finding that out still takes each drafter some
time in every pass. When that costs more than the guesses gain, the drafters sit most passes out.
"""

_FADING = 0.85  # the running sum keeps this share of its past at each pass that drafts
_FIRST_TRIES = 12  # passes that draft in any case, so that the budget can learn the costs
_PAUSE = 7  # passes to sit out before drafting is tried again


class Pace:
    def __init__(self) -> None:
        self._saved = 0.0  # seconds that drafting has saved of late
        self._tries = self._to_sit_out = 0

    def sits_out(self) -> bool:
        """Ask once before each pass."""
        self._to_sit_out -= 1
        return self._to_sit_out >= 0

    def learn(self, saved: float) -> None:
        """A pass with drafts saved this many seconds, which is less than 0 if it lost time."""
        self._saved = _FADING * self._saved + saved
        self._tries += 1
        if self._saved < 0 and self._tries >= _FIRST_TRIES:
            self._to_sit_out = _PAUSE
