"""Find matches: the earlier places whose preceding tokens equal the end of the current text.

Each match votes for the token at its place. A guess inherits the matches that voted for it,
advanced by one place, so a match can grow far longer than any n-gram in the index.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from heapq import nlargest
from operator import itemgetter

from prompt_lookup.drafters.index import BOUNDARY, NgramIndex
from prompt_lookup.drafters.memory import Memory

# A place in the text is 0 or more. Places in the sources and in earlier replies count up from these
# negative numbers.
SOURCES_START = -(2**29)
_MEMORY_START = -(2**59)
CONVINCING = 12  # a match of this length makes shorter matches unnecessary
_ROOT_MATCHES = 12  # matches kept for the first guess
_DEEP_MATCHES = 6  # matches kept for each later guess
_NEARBY = 24  # copying tends to resume within this many tokens of where it left off
_A_COPY = 3  # a match longer than this is a copy, and not just a common phrase


@dataclass(slots=True)
class Node:
    """A token that has been picked or guessed, with the matches for what follows it."""

    matches: dict[int, int]  # place -> how many tokens before it match
    longest: int = 0  # the length of the longest match, including this token
    place: int = 0  # where the longest match found this token
    votes: int = 0
    remembered: int = 0  # the votes that came from earlier replies
    nearby: bool = False
    children: dict[int, "Node"] | None = None
    # These are filled in by scoring.py.
    features: tuple[float, ...] = ()
    probability: float = 1.0  # its probability, given that its parent is right
    expected: dict[int, float] | None = None  # the prior's probabilities for the next token


class Matcher:
    def __init__(
        self, text: NgramIndex, sources: NgramIndex, memory: Memory, sizes: Sequence[int]
    ) -> None:
        self.text = text
        self.sources = sources
        self.memory = memory
        self.sizes = sizes
        self._anchor = 0  # where the last copy was taken from

    def follow(self, token: int, node: Node) -> None:
        """Append a token that the model has picked. `node` is that token's node."""
        self.text.append(token)
        if node.longest > _A_COPY:
            self._anchor = node.place

    def expand(self, node: Node, path: tuple[int, ...], depth: int) -> dict[int, Node]:
        """Return a node for each token that may follow `path`, whose last `depth` tokens are
        guesses.
        """
        origin = len(self.text.tokens) + depth - len(path)  # where the path begins in the text
        if node.longest < CONVINCING:
            self._find(node.matches, path, _DEEP_MATCHES if depth else _ROOT_MATCHES)
        elif len(node.matches) > _DEEP_MATCHES:
            node.matches = dict(nlargest(_DEEP_MATCHES, node.matches.items(), itemgetter(1)))

        text = self.text.tokens
        sources = self.sources.tokens
        anchor = self._anchor
        replies = self.memory.replies.tokens
        oldest = _MEMORY_START + self.memory.dropped
        children = node.children = {}
        for at, length in node.matches.items():
            if at < SOURCES_START:  # the memory may have dropped that place since it was found
                token = replies[at - oldest] if at >= oldest else BOUNDARY
            elif at < 0:
                token = sources[at - SOURCES_START]
            # A match that overlaps the draft continues in the draft, so a repetition can go on.
            else:
                token = text[at] if at < origin else path[at - origin]
            child = children.get(token) or children.setdefault(token, Node({}))
            child.matches[at + 1] = length + 1
            if length >= child.longest:
                child.longest = length + 1
                child.place = at
            if 0 <= at - anchor < _NEARBY:
                child.nearby = True
            child.votes += length * length
            if at < SOURCES_START:
                child.remembered += length * length
        children.pop(BOUNDARY, None)
        return children

    def _find(self, matches: dict[int, int], path: tuple[int, ...], limit: int) -> None:
        """Add matches for the end of `path` from the indexes: long ones first, then recent ones."""
        indexes = [(self.text, 0)]
        if self.sources.tokens:
            indexes.append((self.sources, SOURCES_START))
        if self.memory.replies.tokens:
            indexes.append((self.memory.replies, _MEMORY_START + self.memory.dropped))
        for n in self.sizes:
            for text, start in indexes:
                # A large source has short matches by accident, so a match there counts as one token
                # shorter.
                length = n - 1 if start == SOURCES_START else n
                if not length or n > len(path) or not (found := text.after(path[-n:])):
                    continue
                room = limit - len(matches)
                if room <= 0:
                    return
                if len(found) > room:  # keep the latest ones, and the first after the last copy
                    i = bisect_left(found, self._anchor - start)
                    found = [*found[i : i + 1], *found[-room:]]
                for position in found:
                    matches.setdefault(start + position, length)
