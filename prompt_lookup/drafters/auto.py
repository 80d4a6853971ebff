"""The default drafter: a tree of the likeliest continuations, as large as pays.

matches.py finds what has followed the same tokens before, and scoring.py gives each candidate a
probability. feedback.py improves on that with the logits of earlier passes. The tree grows best
first, and budget.py says when to stop.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from heapq import heappop, heappush
from itertools import islice
from operator import itemgetter

from prompt_lookup.core.drafter import Draft, Limits, Origin, Step
from prompt_lookup.core.ngrams import BOUNDARY, IndexedDrafter
from prompt_lookup.core.sampling import Sampler
from prompt_lookup.core.target import Target
from prompt_lookup.drafters.asking import DraftModel
from prompt_lookup.drafters.budget import MAX_GUESSES, Budget
from prompt_lookup.drafters.feedback import LIKELIEST, Feedback, Question
from prompt_lookup.drafters.followers import Followers
from prompt_lookup.drafters.matches import CONVINCING, SOURCES_START, Matcher, Node
from prompt_lookup.drafters.memory import Memory
from prompt_lookup.drafters.prior import LONGEST, Prior
from prompt_lookup.drafters.scoring import Scorer

_Path = tuple[int, ...]  # the text's last tokens, and then some guesses
_Probs = dict[int, float]  # of each token that may come next

# With no match and no prior, we guess the 6 commonest of the last 1,000 tokens, at 2% or less.
_RECENT, _COMMON, _COMMON_PROB = 1000, 6, 0.02
_HOPE = 0.6  # the probability that is expected of the small model's guess, before it is asked
_LEAST_REACH = 0.15  # the small model is not asked about a path that is less likely than this

# Most of drafting's time goes to scoring what may follow a guess. After a short match, we put that
# off: the guess is queued as _UNSEEN, as if its best follower had the usual probability, and its
# real followers are scored only if that entry comes to the front.
_SHORT_MATCH, _UNSEEN = 3, -1
_USUAL_BEST, _USUAL_WITH_FEEDBACK = 0.4, 0.5


class AutoDrafter(IndexedDrafter):
    """Needs no tuning. `n_draft` fixes the number of guesses, which makes runs repeatable.

    `prior` adds guesses for new text. `draft_model` is asked where lookup is unsure, and `sampler`
    is as for `ModelDrafter`. Drafters that share a `budget` share what it learns of the machine,
    and those that share a `memory` draw on one another's replies.
    """

    def __init__(
        self,
        n_draft: int | None = None,
        ngram_max: int = 4,
        ngram_min: int = 1,
        *,
        prior: Prior | None = None,
        budget: Budget | None = None,
        draft_model: Target | None = None,
        sampler: Sampler | None = None,
        memory: Memory | None = None,
    ) -> None:
        super().__init__(ngram_max, ngram_min)
        self._n_draft, self._budget = n_draft, budget or Budget()
        self._memory, self._shares = memory or Memory(), memory is not None
        self._matcher = Matcher(self.text_index, self.sources, self._memory, self.ngram_sizes)
        self._feedback = Feedback(self._memory.followers, timed=n_draft is None)
        self.n_likeliest = 0 if n_draft == 0 else LIKELIEST
        self._scorer = Scorer(prior, self._memory.weights)
        self._draft_model = (
            DraftModel(draft_model, sampler, n_draft is None) if draft_model else None
        )
        self._root = Node({})
        self._tail: _Path = ()
        self._tail_length = max(ngram_max, LONGEST)
        self._common: _Probs = {}  # a fair guess even with no match
        self._tree = Draft()
        self._origins: list[Origin] = []  # of the tree's guesses
        self._advice: dict[_Path, _Probs] = {}  # what the draft model said, for this tree
        self._granted: int | None = None
        self._sits_out = False

    @property
    def sizes_itself(self) -> bool:
        """Whether the engine may size its drafts."""
        return self._n_draft is None

    def keep_to_itself(self) -> None:
        self._shares, self._feedback.followers = False, Followers()

    def candidates(self, limits: Limits) -> Iterator[float]:
        """Begin a new tree. Each probability that is read from the result adds that guess to it."""
        self.pass_limits, self._tree, self._budget.is_tree = limits, Draft(), False
        self._origins = []
        self._advice = self._consult(self._draft_model) if self._draft_model else {}
        return self._grow(self._tree, self._advice)

    def set_draft_size(self, n: int) -> None:
        """A shared pass has room for the first `n` guesses on offer, so those are the draft."""
        self._granted = n

    def skip_pass(self) -> None:
        """The next shared pass has no use for guesses, so spend no time on any."""
        self._sits_out, self.n_likeliest = True, 0

    def propose(self) -> Draft:
        if self._sits_out:
            return Draft()
        n, self._granted = self._granted, None
        sizing: list[tuple[float, float]] = []
        if n is None and self._n_draft is None:
            n = self._budget.choose(self.candidates(self.pass_limits))
            sizing = self._budget.weighed
        elif n is None:
            n = len(list(islice(self.candidates(self.pass_limits), self._n_draft)))
        tree = self._tree
        self._expand_root()
        matched = max(self._root.matches.values(), default=0)
        reason = self._reason(tree, n, bool(self._advice))
        return Draft(
            tree.tokens[:n],
            tree.parents[:n],
            probabilities=tree.probabilities[:n],
            matched=matched,
            reason=reason,
            origins=self._origins[:n],
            sizing=sizing,
        )

    def _grow(self, tree: Draft, advice: dict[_Path, _Probs]) -> Iterator[float]:
        """Add the guess whose whole path is likeliest, yield that probability, and repeat."""
        limits, start = self.pass_limits, len(self._tail)
        rows: list[tuple[Node, _Path, float]] = [(self._root, self._tail, 1.0)]
        followers: dict[int, list[tuple[int, float]]] = {}  # of each row, the best first
        frontier: list[tuple[float, int, int]] = []  # each row's best child that is not yet taken
        puts_off = self._scorer.uses_prior and limits.trees and not (limits.grammar_state or advice)
        usual_best = _USUAL_WITH_FEEDBACK if self._feedback.is_ready else _USUAL_BEST

        def offer(row: int, rank: int) -> None:
            node, path, reach = rows[row]
            if row not in followers:
                probs = advice.get(path) or self._probs(node, path)
                followers[row] = sorted(probs.items(), key=itemgetter(1), reverse=True)
            ranked = followers[row]
            while limits.grammar_state and rank < len(ranked):
                if limits.grammar_state.allows((*path[start:], ranked[rank][0])):
                    break
                rank += 1
            if rank < len(ranked) and len(path) - start < limits.depth:
                heappush(frontier, (-reach * ranked[rank][1], row, rank))

        offer(0, 0)
        while frontier:
            negated, parent, rank = heappop(frontier)
            if rank == _UNSEEN:
                offer(parent, 0)
                continue
            if limits.trees:
                offer(parent, rank + 1)
            node, path, _ = rows[parent]
            token, reach = followers[parent][rank][0], -negated
            self._origins.append(self._origin(node, path, token, followers[parent][rank][1]))
            rows.append((node := _child(node, token), (*path, token), reach))
            self._budget.is_tree |= parent != len(tree.tokens)
            tree.tokens.append(token)
            tree.parents.append(parent)
            tree.probabilities.append(reach)
            yield reach
            if puts_off and node.longest <= _SHORT_MATCH:
                heappush(frontier, (-reach * usual_best, len(rows) - 1, _UNSEEN))
            else:
                offer(len(rows) - 1, 0)

    def _origin(self, node: Node, path: _Path, token: int, prob: float) -> int | str:
        """Where the guess `token` after `node` came from: a place in the text, or a name."""
        if prob == 1 and self.pass_limits.grammar_state:
            return "grammar"
        if path in self._advice:
            return "draft model"
        if child := (node.children or {}).get(token):
            if child.place >= 0:
                return child.place
            return "source" if child.place >= SOURCES_START else "earlier reply"
        if self._scorer.uses_prior and token in (node.expected or ()):
            return "prior"
        return "logits" if self._feedback.is_ready else "common"

    def _probs(self, node: Node, path: _Path) -> _Probs:
        probs, rules = self._expand(node, path), self.pass_limits.grammar_state
        if rules and (forced := rules.forced(path[len(self._tail) :])):
            return {forced[0]: 1.0}
        if node is self._root and not self._scorer.uses_prior:
            probs = self._common | probs
        if self._feedback.is_ready and node.longest < CONVINCING:
            return self._ask_feedback(node, path, probs)
        return probs

    def _ask_feedback(self, node: Node, path: _Path, looked_up: _Probs) -> _Probs:
        depth, temp = len(path) - len(self._tail), self.pass_limits.sampler.temp
        priors = self._scorer.priors(node, path[-1])
        return self._feedback.probs(Question(path, depth, node.longest, temp, looked_up, priors))

    def _expand(self, node: Node, path: _Path) -> _Probs:
        origin = len(self.text_index.tokens) - len(self._tail)
        children = self._matcher.expand(node, path, origin, node is self._root)
        return self._scorer.score(node, children, path)

    def _expand_root(self) -> None:
        """Score the tokens that may come next, unless drafting has done so already."""
        if self._root.children is None:
            self._expand(self._root, self._tail)

    def _consult(self, draft_model: DraftModel) -> dict[_Path, _Probs]:
        """Walk down the likeliest path, asking the small model wherever that is worth it."""
        advice, node, path, reach = {}, self._root, self._tail, 1.0
        most = MAX_GUESSES if self._n_draft is None else self._n_draft
        reaches: list[float] = []
        for depth in range(min(most, self.pass_limits.depth)):
            probs = self._probs(node, path)
            best = max(probs.values(), default=0)
            if draft_model.is_worth_asking(len(self.tokens) + depth, reach, best):
                hoped = reaches + [reach * _HOPE**i for i in (1, 2, 3)]
                if self._n_draft is None and self._budget.choose(hoped) <= depth:
                    break  # the answer would not be worth a row
                text = [*self.tokens, *path[len(self._tail) :]]
                probs = advice[path] = draft_model.ask(text, depth, probs, self.pass_limits.sampler)
            if not probs:
                break
            token = max(probs, key=probs.__getitem__)
            node, path, reach = _child(node, token), (*path, token), reach * probs[token]
            reaches.append(reach)
            rules = self.pass_limits.grammar_state
            if reach < _LEAST_REACH or (rules and not rules.allows(path[len(self._tail) :])):
                break
        return advice

    def _reason(self, tree: Draft, n: int, advised: bool) -> str:
        """Why it guessed with no match, or declined to guess with one."""
        if n and tree.probabilities[0] == 1:
            return "the grammar forces the first guess"
        if n and advised:
            return "lookup was unsure, so the draft model was asked"
        if n and tree.tokens[0] not in (self._root.children or ()):
            if self._feedback.is_ready:
                return "no match offers the first guess; earlier logits or the prior suggest it"
            source = "in the prior" if self._scorer.uses_prior else "in the text so far"
            return f"the first guess is a token that is common {source}, and its row is cheap"
        if n or not self._root.matches:
            return ""
        if self._n_draft == 0 or not tree.tokens:
            return "there is no room for a guess"
        if self._budget.needs_plain_timing():
            return "a plain pass is being timed, to learn what a guess costs"
        return (
            f"the best guess has a probability of {tree.probabilities[0]:.0%}, too low for its row"
        )

    def on_wait(self) -> None:
        """The learning that the last draft did not need."""
        self._feedback.followers.catch_up()

    def on_start(self, history: Sequence[int]) -> None:
        self._memory.file()
        self._matcher.sources = self.sources  # the engine may have put a shared index there
        self._sits_out, self._granted = False, None
        self._feedback.start(history)
        self.text_index.update(history[:-1])
        self._tail = tuple(history[:-1][-self._tail_length :])
        # A source is often a forecast of the whole reply, so we begin as if copying from its start.
        sources = self.sources.tokens
        starts = [i for i in range(len(sources)) if i == 0 or sources[i - 1] == BOUNDARY]
        self._root = Node({SOURCES_START + start: CONVINCING for start in starts})
        self._follow(history[-1])
        recent = history[-_RECENT:]
        common = Counter(recent).most_common(_COMMON)
        self._common = {token: min(n / len(recent), _COMMON_PROB) for token, n in common}
        if self._draft_model:
            self._draft_model.start(history)

    def on_step(self, step: Step) -> None:
        self._feedback.learn(step, self._tail)
        if self._n_draft is None:
            self.n_likeliest = LIKELIEST if self._feedback.pays else 0
        for token in step.tokens:
            self._follow(token)
        self._sits_out = False
        asking = self._draft_model.settle(step) if self._draft_model else 0.0
        if not step.shared:  # the time of a shared pass is not the cost of our draft
            self._budget.is_tree = step.draft.parents != list(range(len(step.draft.parents)))
            self._budget.learn(len(step.draft.tokens), step.seconds - asking)

    def _follow(self, token: int) -> None:
        """Learn from the model's pick, and move the root down to it."""
        if not self._sits_out:
            self._expand_root()
            self._scorer.learn(self._root, token)
        self.text_index.append(token)
        if self._shares:
            self._memory.write(self, self._tail, token)
        self._tail = (*self._tail, token)[-self._tail_length :]
        self._root = _child(self._root, token)
        self._matcher.follow(self._root)


def _child(node: Node, token: int) -> Node:
    return (node.children or {}).get(token) or Node({})
