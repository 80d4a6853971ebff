"""While nothing is guessed, queue each pass before the last one has ended, as mlx-lm does.

A draft needs the last token, so the device usually waits while we pick that and draft. A pass with
no guesses needs only to be told where that token will be. It changes no reply: a queued pass is
used only if the token that it was fed turns out to be the pick.
"""

from collections.abc import Callable, Iterator
from typing import Protocol, TypeVar, cast

import mlx.core as mx

from prompt_lookup.core.drafter import Draft, Drafter, Step
from prompt_lookup.core.logits import Logits
from prompt_lookup.core.proposals import never_guesses
from prompt_lookup.core.runner import Runner
from prompt_lookup.core.sampling import GrammarState, Sampler, is_greedy
from prompt_lookup.core.target import Target


class _Steps(Protocol):
    """What we use of decoder.py's `Generation`."""

    model: Target
    drafter: Drafter
    sampler: Sampler
    grammar_state: GrammarState | None
    tokens: list[int]
    end: int

    @property
    def finished(self) -> bool: ...
    def prefill(self) -> Iterator[Step | None]: ...
    def draft(self) -> Draft: ...
    def verify(self, draft: Draft) -> Logits: ...
    def accept(self, draft: Draft, logits: Logits) -> Step: ...
    def rewind(self, step: Step) -> None: ...
    def report(self, step: Step, seconds: float) -> None: ...


_Generation = TypeVar("_Generation", bound=_Steps)


def running_ahead(generation: _Generation) -> _Generation:
    """The same steps, for `decode`. Only a greedy pick is made on the device, so only it gains."""
    if not (is_greedy(generation.sampler) and not generation.grammar_state):
        return generation
    return cast(_Generation, RunsAhead(generation, Logits.first_pick))


class RunsAhead:
    def __init__(self, generation: _Steps, coming: Callable[[Logits], mx.array]) -> None:
        """`coming` gives the pick after row 0, without waiting for it."""
        self._generation = generation
        self._coming = coming
        model = generation.model
        # A model that takes no drafts could not drop a pass that was queued in vain.
        self._is_able = isinstance(model, Runner) and model.traits.runs_ahead and model.takes_drafts
        self.queued: Logits | None = None
        self._is_kept = False  # the present pass, which had to be before the next was queued
        self.prefill = generation.prefill
        self.report = generation.report

    @property
    def finished(self) -> bool:
        return self._generation.finished

    def draft(self) -> Draft:
        """The drafter is always asked, so it stops resting when a copy begins."""
        draft = self._generation.draft()
        if self.queued and draft.tokens:
            return Draft(matched=draft.matched, reason="this pass was queued before the guess")
        return draft

    def verify(self, draft: Draft) -> Logits:
        logits = self.queued or self._generation.verify(draft)
        self.queued = None
        self.latest = draft, logits
        return logits

    def accept(self, draft: Draft, logits: Logits) -> Step:
        generation = self._generation
        drafter = generation.drafter
        is_resting = drafter.is_resting or never_guesses(type(drafter))
        has_room = len(generation.tokens) + 1 < generation.end
        self._is_kept = self._is_able and is_resting and has_room and not draft.tokens
        if not self._is_kept:
            return generation.accept(draft, logits)

        token = self._coming(logits)
        mx.async_eval(token)  # or reading it would wait for the queued pass too
        generation.rewind(Step(draft, [0], []))
        generation.tokens.append(cast(int, token))  # MLX takes it in the place of an id
        try:
            queued = generation.verify(Draft())
        finally:
            generation.tokens.pop()
        step = generation.accept(draft, logits)
        self.queued = queued if step.tokens == [token.item()] else None
        return step

    def rewind(self, step: Step) -> None:
        if not self._is_kept:
            self._generation.rewind(step)
