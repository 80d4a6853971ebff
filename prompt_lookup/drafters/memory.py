"""What `auto` carries from one reply to the next: earlier replies, and the feedback from their
rows.
"""

from collections.abc import Sequence

from prompt_lookup.drafters.followers import Followers
from prompt_lookup.drafters.index import BOUNDARY, NgramIndex

# Earlier replies take about 50 MB at this size; then the older half is dropped.
MOST_TOKENS = 100_000
_LEAD_IN = 4  # a reply is kept with this many tokens before it, so that its start can be matched


class Memory:
    """State that several drafters share, so that they learn from one another.

    Use it on one thread.
    """

    def __init__(self) -> None:
        self.followers = Followers()
        self.replies = NgramIndex()
        # The weights of scoring.py, which adapt to the workload.
        self.weights: dict[str, list[float]] = {}
        self.dropped = 0  # how many tokens have been dropped from the start of `replies`
        # What each drafter has written since `file` was last called, by the drafter's id.
        self._unfiled: dict[int, list[int]] = {}

    def write(self, writer: object, before: Sequence[int], token: int) -> None:
        """Append a token to a drafter's reply. `before` needs to hold only the last few tokens."""
        if id(writer) not in self._unfiled:
            self._unfiled[id(writer)] = list(before[-_LEAD_IN:])
        self._unfiled[id(writer)].append(token)

    def file(self) -> None:
        """Index the newest replies. A reply that is still running is split in two."""
        unfiled = self._unfiled
        self._unfiled = {}
        self.add([token for reply in unfiled.values() for token in (*reply, BOUNDARY)])

    def add(self, tokens: Sequence[int]) -> None:
        """Add whole replies, each with a boundary at its end."""
        if len(self.replies.tokens) + len(tokens) <= MOST_TOKENS:
            self.replies.extend(tokens)
            return
        both = [*self.replies.tokens, *tokens]
        kept = both[-MOST_TOKENS // 2 :]
        self.dropped += len(both) - len(kept)
        self.replies.update(kept)
