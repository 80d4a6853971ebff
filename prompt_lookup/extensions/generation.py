"""decoder.py's `Generation`, made safe for any drafter and any model, with an optional grammar."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from prompt_lookup.core.limits import Limits
from prompt_lookup.core.logits import Logits
from prompt_lookup.core.sampling import Constraint, GrammarState, Sampler, draw_ahead
from prompt_lookup.core.target import Cache, Target
from prompt_lookup.decoder import Draft, Drafter, Generation, Step
from prompt_lookup.extensions.hidden_states import HiddenStateDrafter, HiddenStateRecorder
from prompt_lookup.extensions.proposals import check_spelling, usable_draft


class OverlappingDrafter(Drafter):
    """A drafter that overlaps its work with the GPU's. These members are not public API."""

    n_likeliest = 0  # how many of each row's likeliest tokens the device should find for it
    is_resting = False  # no guess is expected next, so ahead.py may queue that pass early
    is_mistimed = False  # set by ahead.py: the last pass's time is not the cost of that pass

    def on_prefill(self, prompt: Sequence[int]) -> None:
        """Called while the device reads a chunk of this prompt."""

    def on_wait(self) -> None:
        """Called while the device verifies the last draft."""


class _GrammarSampler(Sampler):
    """Hides the tokens that a grammar forbids, and lets the reply's own sampler choose."""

    def __init__(self, sampler: Sampler, state: GrammarState, text: list[int]) -> None:
        self._sampler = sampler
        self._state = state
        self._text = text  # the generation's own list, which grows together with the state

    def __call__(self, logits: np.ndarray, history: Sequence[int]) -> int:
        kept_in_this_pass = history[len(self._text) :]
        return self._sampler(self._state.masked(logits, kept_in_this_pass), history)


class CheckedGeneration(Generation):
    """Validates drafts and logits, follows a grammar, and uses the time that the device is busy."""

    cache: Cache

    def __init__(
        self,
        model: Target,
        cache: Cache,
        prompt: Sequence[int],
        max_tokens: int,
        drafter: Drafter,
        sampler: Sampler,
        grammar: Constraint | None = None,
    ) -> None:
        check_spelling(type(drafter))
        self.recorder = None
        if isinstance(drafter, HiddenStateDrafter):
            self.recorder = HiddenStateRecorder(model, drafter)
            self.recorder.resume(drafter.recorder, cache, list(prompt))
            drafter.recorder = self.recorder
        super().__init__(self.recorder or model, cache, prompt, max_tokens, drafter, sampler)
        self.hooks = drafter if isinstance(drafter, OverlappingDrafter) else OverlappingDrafter()
        self._unconstrained_sampler = sampler
        self.grammar_state = grammar.start(model) if grammar else None
        if self.grammar_state:
            self.sampler = _GrammarSampler(sampler, self.grammar_state, self.tokens)

    def forward_prompt(self, chunk: list[int]) -> Any:
        last_row = super().forward_prompt(chunk)
        self.hooks.on_prefill(self.tokens)
        if self.recorder:
            self.recorder.keep(chunk, range(len(chunk)))
        return last_row

    def limits(self) -> Limits:
        limits = super().limits()
        return replace(
            limits,
            depth=limits.depth if self.model.takes_drafts else 0,
            trees=self.model.takes_trees,
            vocab_size=self.model.args.vocab_size,
            grammar_state=self.grammar_state,
            sampler=self._unconstrained_sampler,
        )

    def draft(self) -> Draft:
        """Leave out each guess that this pass cannot verify."""
        return usable_draft(super().draft(), self.drafter)

    def forward(self, tokens: list[int], positions: np.ndarray, mask: np.ndarray) -> Logits:
        logits = super().forward(tokens, positions, mask)
        logits.start_finding_likeliest(self.hooks.n_likeliest)
        self.overlap_host_work(len(tokens))
        return logits

    def overlap_host_work(self, n_rows: int) -> None:
        """While the device runs a pass of `n_rows`, do the work that does not need its logits."""
        self.hooks.on_wait()
        vocab_size = self.model.args.vocab_size
        draw_ahead(self._unconstrained_sampler, len(self.tokens), n_rows, vocab_size)

    def accept(self, draft: Draft, logits: Logits) -> Step:
        if draft.tokens and not logits.finite:  # a guess overflowed, which may affect other rows
            return self.accept(Draft(), self.verify(Draft()))
        step = super().accept(draft, logits)
        if self.grammar_state:
            self.grammar_state.advance(step.tokens)
        return step

    def report(self, step: Step, seconds: float) -> None:
        if self.recorder:
            self.recorder.keep(self.tokens[-len(step.rows) - 1 : -1], step.rows)
        super().report(step, seconds)

    def pick(self, logits: Logits, row: int, kept: list[int]) -> int:
        logits.require_finite()
        return super().pick(logits, row, kept)
