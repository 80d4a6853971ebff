"""While nothing is guessed, queue each pass before the last one has ended, as mlx-lm does.

A draft needs the last token, so the device usually waits while the host picks that token and
drafts. A pass with no guesses can instead be fed the token while it is still being computed. The
reply never changes, because a queued pass is used only if it was fed the token that was picked.
"""

from collections.abc import Iterator
from typing import cast

import mlx.core as mx

from prompt_lookup.core.logits import Logits
from prompt_lookup.core.runner import Runner
from prompt_lookup.decoder import Draft, Step
from prompt_lookup.extensions.generation import CheckedGeneration
from prompt_lookup.extensions.proposals import never_guesses


class AheadGeneration(CheckedGeneration):
    current: tuple[Draft, Logits]  # the pass that has been started, and not accepted yet
    queued: Logits | None = None  # the pass after that one
    _queued_token: mx.array | None = None  # what the queued pass was fed, until that is checked
    _was_queued = False  # the current pass was queued during the one before it

    def lazy_pick(self, logits: Logits) -> mx.array:
        """Return the pick after row 0, without waiting for the device to compute it."""
        return logits.first_pick()

    def run(self) -> Iterator[Step | None]:
        for step in super().run():
            yield step
            if step is None and self._should_queue():
                self._queue_next_pass()

    def _should_queue(self) -> bool:
        model = self.model
        # A model that cannot take drafts also cannot drop a queued pass that turns out to be
        # unneeded.
        is_able = (
            isinstance(model, Runner) and model.traits.accepts_lazy_tokens and model.takes_drafts
        )
        if not is_able or not self.sampler.is_greedy or self.in_prefill:
            return False
        draft, _ = self.current
        is_resting = self.hooks.is_resting or never_guesses(type(self.drafter))
        return is_resting and not draft.tokens and len(self.tokens) + 1 < self.end

    def _queue_next_pass(self) -> None:
        draft, logits = self.current
        token = self.lazy_pick(logits)
        mx.async_eval(token)  # otherwise reading it would wait for the queued pass too
        super().rewind(Step(draft, [0], []))
        self.tokens.append(cast(int, token))  # MLX accepts a lazy array in place of an id
        try:
            self.queued = super().verify(Draft())
        finally:
            self.tokens.pop()
        self._queued_token = token

    def draft(self) -> Draft:
        """Ask the drafter even if a pass is queued, so that it notices when a copy begins."""
        draft = super().draft()
        if self.queued and draft.tokens:
            return Draft(matched=draft.matched, reason="this pass was queued before the guess")
        return draft

    def verify(self, draft: Draft) -> Logits:
        self._was_queued = self.queued is not None
        logits = self.queued or super().verify(draft)
        self.queued = None
        self.current = draft, logits
        return logits

    def rewind(self, step: Step) -> None:
        # Queuing a pass waits for most of it. So the first pass of a queued run is timed too long,
        # and the last too short.
        self.hooks.is_mistimed = self._was_queued != (self._queued_token is not None)
        # Otherwise the cache was rewound before the next pass was queued.
        if self._queued_token is None:
            super().rewind(step)
        elif step.tokens != [self._queued_token.item()]:
            self.queued = None
        self._queued_token = None
