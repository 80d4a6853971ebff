"""Part 1 of `auto`: give each token that may come next a probability.

matches.py finds what has followed the same tokens before, and scoring.py turns that and the prior
into probabilities. feedback.py improves on those with the logits of earlier passes.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from prompt_lookup.core.limits import Limits
from prompt_lookup.drafters.feedback import Feedback, Question
from prompt_lookup.drafters.followers import Context, Probs
from prompt_lookup.drafters.index import BOUNDARY
from prompt_lookup.drafters.matches import CONVINCING, SOURCES_START, Matcher, Node
from prompt_lookup.drafters.origins import Found, Origin
from prompt_lookup.drafters.prior import LONGEST
from prompt_lookup.drafters.scoring import Scorer

# With no match and no prior, we guess the most common of the recent tokens.
_N_RECENT = 1000
_N_COMMON = 6
_COMMON_PROBABILITY = 0.02  # the highest probability that such a guess gets


class Branch(NamedTuple):
    """A path in the draft tree: the text, followed by some guesses."""

    node: Node  # the matches for the end of the path
    path: Context  # the text's last tokens, and then the guesses
    depth: int = 0  # the number of guesses
    probability: float = 1.0  # the probability that all the guesses are right

    @property
    def guesses(self) -> Context:
        return self.path[len(self.path) - self.depth :]

    def extended(self, token: int, probability: float) -> "Branch":
        """Return the branch with one more guess, whose conditional probability is given."""
        node = (self.node.children or {}).get(token) or Node({})
        return Branch(node, (*self.path, token), self.depth + 1, self.probability * probability)


class Predictor:
    def __init__(self, matcher: Matcher, scorer: Scorer, feedback: Feedback) -> None:
        self.matcher = matcher
        self.scorer = scorer
        self.feedback = feedback
        self.root = Branch(Node({}), ())  # the text, with no guesses
        self._path_length = max(*matcher.sizes, LONGEST)
        self._common: Probs = {}

    def start(self, history: Sequence[int]) -> None:
        """Start a new text, without its last token.

        The caller then passes that token to `follow`.
        """
        self.feedback.start(history)
        self.matcher.text.update(history[:-1])
        # A source is often a forecast of the whole reply, so we begin as if copying from its start.
        sources = self.matcher.sources.tokens
        starts = [i for i in range(len(sources)) if i == 0 or sources[i - 1] == BOUNDARY]
        node = Node({SOURCES_START + start: CONVINCING for start in starts})
        self.root = Branch(node, tuple(history[:-1][-self._path_length :]))
        recent = history[-_N_RECENT:]
        common = Counter(recent).most_common(_N_COMMON)
        self._common = {token: min(n / len(recent), _COMMON_PROBABILITY) for token, n in common}

    def after(self, branch: Branch, limits: Limits) -> Probs:
        """Return the probability of each token that may follow the branch."""
        node = branch.node
        probs = self._looked_up(branch)
        if limits.grammar_state and (forced := limits.grammar_state.forced(branch.guesses)):
            return {forced[0]: 1.0}
        if branch.depth == 0 and not self.scorer.uses_prior:
            probs = self._common | probs
        if not self.feedback.is_ready or node.longest >= CONVINCING:
            return probs
        priors = self.scorer.priors(node, branch.path[-1])
        temp = limits.sampler.temp
        question = Question(branch.path, branch.depth, node.longest, temp, probs, priors)
        return self.feedback.probs(question)

    def _looked_up(self, branch: Branch) -> Probs:
        children = self.matcher.expand(branch.node, branch.path, branch.depth)
        return self.scorer.score(branch.node, children, branch.path)

    def scored_root(self) -> Node:
        """Return the root node, scoring it first if drafting has not done so."""
        if self.root.node.children is None:
            self._looked_up(self.root)
        return self.root.node

    def follow(self, token: int, learns: bool) -> None:
        """Advance the root to the token that the model has picked."""
        if learns:
            self.scorer.learn(self.scored_root(), token)
        moved = self.root.extended(token, 1.0)
        self.root = Branch(moved.node, moved.path[-self._path_length :])
        self.matcher.follow(token, moved.node)

    def origin(self, branch: Branch, token: int) -> Origin:
        """Return the origin of a guess that follows the branch."""
        if child := (branch.node.children or {}).get(token):
            if child.place >= 0:
                return Found(child.place, child.longest - 1)
            return "source" if child.place >= SOURCES_START else "earlier reply"
        if self.scorer.uses_prior and token in (branch.node.expected or ()):
            return "prior"
        return "logits" if self.feedback.is_ready else "common"
