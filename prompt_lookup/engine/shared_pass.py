"""Let a reply share a pass with others, while it runs decoder.py's loop unchanged.

The reply's `verify` only sets its rows aside. The loop yields right after that, so the engine can
collect the rows of all replies, and start one pass for them. Each reply then continues with its own
logits.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from prompt_lookup.core.logits import Logits
from prompt_lookup.core.target import Target
from prompt_lookup.decoder import Step
from prompt_lookup.extensions.generation import CheckedGeneration
from prompt_lookup.runners.shared_cache import Rows, run_together


class _PromisedLogits(Logits):
    """The logits of rows that wait for a shared pass.

    If it never starts, the rows run alone when read.
    """

    def __init__(self, run_alone: Callable[[], Any], n_likeliest: int) -> None:
        self._run_alone = run_alone
        self._n_likeliest = n_likeliest
        self.is_started = False

    def start(self, values: Any) -> None:
        super().__init__(values)
        self.start_finding_likeliest(self._n_likeliest)
        self.is_started = True

    def wait(self) -> None:
        if not self.is_started:
            self.start(self._run_alone())
        super().wait()


class SharingGeneration(CheckedGeneration):
    """The engine sets `clock` once, and `shares_next_pass` before each draft."""

    clock: Callable[[], float]
    shares_next_pass = False
    rows: Rows  # the rows of the next pass
    promised: _PromisedLogits
    share_of_seconds: float | None = None  # this reply's share of the last shared pass
    learning_seconds = 0.0  # the drafter's time in the last `on_step`

    def forward(self, tokens: list[int], positions: np.ndarray, mask: np.ndarray) -> Logits:
        self.rows = Rows(tokens, self.cache, positions, mask)
        self.share_of_seconds = None
        if not self.shares_next_pass:
            return super().forward(tokens, positions, mask)
        self.promised = _PromisedLogits(partial(self.model, *self.rows), self.hooks.n_likeliest)
        return self.promised

    def report(self, step: Step, seconds: float) -> None:
        began = self.clock()
        step.shared = self.share_of_seconds is not None
        super().report(step, seconds if self.share_of_seconds is None else self.share_of_seconds)
        # The drafter saw only its share, but the user waited for the whole pass.
        step.seconds = seconds
        self.learning_seconds = self.clock() - began


def start_together(model: Target, generations: Sequence[SharingGeneration]) -> None:
    all_values = run_together(model, [generation.rows for generation in generations])
    for generation, values in zip(generations, all_values, strict=True):
        generation.promised.start(values)
    for generation in generations:
        generation.overlap_host_work(len(generation.rows.tokens))


def give_up_sharing(generations: Sequence[SharingGeneration]) -> None:
    """Make each generation run its own rows when it reads its logits."""
    for generation in generations:
        generation.promised.is_started = False
