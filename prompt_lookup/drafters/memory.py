"""What `auto` carries from one reply to the next: earlier replies, and what their rows taught."""

from collections.abc import Sequence

from prompt_lookup.drafters.followers import Followers
from prompt_lookup.drafters.index import BOUNDARY, NgramIndex

MOST_TOKENS = 100_000  # of earlier replies, which take about 50 MB; then the older half is dropped
_LEAD_IN = 4  # a reply is kept with this many tokens before it, so that its start can be matched


class Memory:
    """Drafters that are given the same one learn from one another. It is for one thread."""

    def __init__(self) -> None:
        self.followers = Followers()
        self.replies = NgramIndex()
        self.weights: dict[str, list[float]] = {}  # scoring.py's, which adapt to the work
        self.dropped = 0  # tokens that once stood before those in `replies`
        # What each drafter has written since `file` was last called, by the drafter's id.
        self._unfiled: dict[int, list[int]] = {}

    def write(self, writer: object, before: Sequence[int], token: int) -> None:
        """A drafter's reply has grown by `token`. The text `before` it need not be whole."""
        if id(writer) not in self._unfiled:
            self._unfiled[id(writer)] = list(before[-_LEAD_IN:])
        self._unfiled[id(writer)].append(token)

    def file(self) -> None:
        """Index the newest replies. Any that is still running is cut in two."""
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
