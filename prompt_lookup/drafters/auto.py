"""The default drafter: a tree of the likeliest continuations, sized for the highest speed.

It has three parts, each in its own file:

1. predictor.py gives a probability to each token that may follow.
2. tree.py grows the tree of guesses, the likeliest first.
3. budget.py stops the growth when one more row would cost more time than it saves.
"""

from collections.abc import Iterator, Sequence
from itertools import islice

from prompt_lookup.core.limits import Limits
from prompt_lookup.core.sampling import Sampler
from prompt_lookup.decoder import Draft, Step
from prompt_lookup.drafters.asking import DraftModel
from prompt_lookup.drafters.budget import Budget
from prompt_lookup.drafters.feedback import LIKELIEST, Feedback
from prompt_lookup.drafters.followers import Followers
from prompt_lookup.drafters.index import IndexedDrafter
from prompt_lookup.drafters.matches import Matcher
from prompt_lookup.drafters.memory import Memory
from prompt_lookup.drafters.predictor import Predictor
from prompt_lookup.drafters.prior import Prior
from prompt_lookup.drafters.reasons import why_it_declined, why_it_guessed
from prompt_lookup.drafters.scoring import Scorer
from prompt_lookup.drafters.small_model import AnyDraftModel
from prompt_lookup.drafters.tree import Tree

_RESTS_AFTER = 2  # passes with no guesses; a single one may only be a timing of a plain pass
_STOPS_FEEDBACK_AFTER = 8  # passes with no guesses; finding the likeliest tokens is then wasted


class AutoDrafter(IndexedDrafter):
    """A drafter that needs no tuning. `n_draft` fixes the number of guesses, which makes runs
    repeatable.

    `prior` adds guesses for new text. `draft_model` is asked where lookup is unsure, and `sampler`
    is as for `ModelDrafter`. Drafters that share a `budget` share what it learns about the machine,
    and those that share a `memory` guess from one another's replies.
    """

    def __init__(
        self,
        n_draft: int | None = None,
        ngram_max: int = 4,
        ngram_min: int = 1,
        *,
        prior: Prior | None = None,
        budget: Budget | None = None,
        draft_model: AnyDraftModel | None = None,
        sampler: Sampler | None = None,
        memory: Memory | None = None,
    ) -> None:
        super().__init__(ngram_max, ngram_min)
        self.n_draft = n_draft
        self.n_likeliest = 0 if n_draft == 0 else LIKELIEST
        self._budget = budget or Budget()
        self._memory = memory  # every generated token is written to this memory
        memory = memory or Memory()
        self.predictor = Predictor(
            Matcher(self.text_index, self.sources, memory, self.ngram_sizes),
            Scorer(prior, memory.weights),
            Feedback(memory.followers, timed=n_draft is None),
        )
        self._draft_model = None
        if draft_model:
            self._draft_model = DraftModel(draft_model, sampler, n_draft, self._budget)
        self._shared_size: int | None = None  # the next draft's size, if the engine chose it
        self._skips_pass = False
        self._declined = 0  # how many passes in a row had no guess worth its row

    def propose(self) -> Draft:
        if self._skips_pass:
            return Draft()
        sizing: list[tuple[float, float]] = []
        if self._shared_size is not None:
            n = self._shared_size
        elif self.n_draft is None:
            n = self._budget.choose(self.candidates(self.pass_limits))
            sizing = self._budget.weighed
            self._declined = 0 if n else self._declined + 1
            self.is_resting = self._declined >= _RESTS_AFTER
        else:
            n = len(list(islice(self.candidates(self.pass_limits), self.n_draft)))
        self._shared_size = None

        tree = self._tree
        matched = max(self.predictor.scored_root().matches.values(), default=0)
        if n:
            reason = why_it_guessed(tree, self.predictor)
        else:
            reason = why_it_declined(tree, self.predictor, self._budget)
        return Draft(
            tree.draft.tokens[:n],
            tree.draft.parents[:n],
            probabilities=tree.draft.probabilities[:n],
            matched=matched,
            reason=reason,
            origins=tree.origins[:n],
            sizing=sizing,
        )

    def candidates(self, limits: Limits) -> Iterator[float]:
        """Begin a new tree. Each probability that is read from the result adds that guess to it."""
        self._budget.is_tree = False
        advice = {}
        if self._draft_model:
            advice = self._draft_model.consult(self.predictor, limits)
        self._tree = Tree(self.predictor, limits, advice)
        return self._grow()

    def _grow(self) -> Iterator[float]:
        for probability in self._tree.grow():
            self._budget.is_tree = self._tree.has_fork  # a tree may cost more than a chain
            yield probability

    def on_start(self, history: Sequence[int]) -> None:
        self.predictor.matcher.memory.file()
        self.predictor.matcher.sources = self.sources  # the factory may have replaced the index
        self._skips_pass = False
        self._shared_size = None
        self.predictor.start(history)
        self._follow(history[-1])
        if self._draft_model:
            self._draft_model.start(history)

    def on_wait(self) -> None:
        self.predictor.feedback.followers.catch_up()  # merge the entries that drafting did not need

    def on_step(self, step: Step) -> None:
        self.predictor.feedback.learn(step, self.predictor.root.path)
        if self.n_draft is None:
            is_drafting = self._declined < _STOPS_FEEDBACK_AFTER
            self.n_likeliest = LIKELIEST if is_drafting and self.predictor.feedback.pays else 0
        for token in step.tokens:
            self._follow(token)
        self._skips_pass = False
        asking = self._draft_model.settle(step) if self._draft_model else 0.0
        if not (step.shared or self.is_mistimed):  # otherwise the time is not this draft's cost
            self._budget.is_tree = step.draft.parents != list(range(len(step.draft.parents)))
            self._budget.learn(len(step.draft.tokens), step.seconds - asking)

    def _follow(self, token: int) -> None:
        if self._memory:
            self._memory.write(self, self.predictor.root.path, token)
        self.predictor.follow(token, learns=not self._skips_pass)

    # The remaining methods are for the engine, where several replies share a pass and a memory.

    def set_draft_size(self, n: int) -> None:
        """Make the next draft consist of the first `n` candidates."""
        self._shared_size = n

    def skip_pass(self) -> None:
        """Skip all drafting work for the next pass."""
        self._skips_pass = True
        self.n_likeliest = 0

    def disable_memory(self) -> None:
        self._memory = None
        self.predictor.feedback.followers = Followers()
