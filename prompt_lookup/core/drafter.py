"""What a drafter gives the decoder, and what it is told in return. decoder.py has an example."""

import sys
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from prompt_lookup.core.logits import Logits
from prompt_lookup.core.sampling import GrammarState, Sampler
from prompt_lookup.core.target import Target


class Found(NamedTuple):
    """A guess stood at `place` in the text, after the same `matched` tokens as it follows now."""

    place: int | None  # none if that was in a source
    matched: int
    times: int = 0  # how often it has followed those, for a drafter that counts


Origin = Found | int | str | None  # or only the place; a name such as "prior"; None if unknown


@dataclass
class Draft:
    """A tree of guesses. Row 0 is the last token, and row i + 1 is the guess `tokens[i]`."""

    tokens: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)  # the row that each guess follows
    # The rest is only for display, by --explain and --trace.
    _: KW_ONLY
    probabilities: list[float] = field(default_factory=list)  # that each is kept, if known
    matched: int = 0  # how many of the last tokens were found earlier
    reason: str = field(default="", compare=False)  # a few words
    origins: Sequence[Origin] = field(default=(), compare=False)  # of each guess
    sizing: Sequence[tuple[float, float]] = field(default=(), compare=False)  # (tokens, cost)

    def __post_init__(self) -> None:
        if len(self.parents) == 0:  # a chain: each guess follows the one before it
            self.parents = [row for row, _ in enumerate(self.tokens)]

    def child(self, row: int, token: int) -> int | None:
        """The row that guesses `token` after `row`, if there is one."""
        for i in range(row, len(self.tokens)):  # a guess always comes after its parent
            if self.parents[i] == row and self.tokens[i] == token:
                return i + 1
        return None


@dataclass
class Step:
    """What one pass did. All of `tokens` but the last were guessed by the draft."""

    draft: Draft
    rows: list[int]  # the path through the draft that was kept
    tokens: list[int]  # the model's pick after each of those rows
    output: Logits | None = field(default=None, repr=False, compare=False)  # a replay has none
    seconds: float = field(default=0.0, compare=False)  # drafting included
    shared: bool = field(default=False, compare=False)  # other replies had rows in the pass too

    @property
    def logits(self) -> np.ndarray:
        """Float32, (rows fed, vocabulary). They are converted only if someone asks."""
        return np.asarray(self.output)


@dataclass(frozen=True)
class Limits:
    """What the coming pass can check. Guesses outside these limits are left out."""

    depth: int = sys.maxsize  # guesses on any one path; it is the room left in the reply
    trees: bool = True  # if false, the guesses must form one chain
    vocab_size: int = sys.maxsize
    grammar_state: GrammarState | None = None  # of the grammar, if there is one
    sampler: Sampler = Sampler()  # the reply's, which a draft model imitates

    @classmethod
    def of(
        cls, model: Target, room: int, grammar_state: GrammarState | None, sampler: Sampler
    ) -> "Limits":
        depth = room if model.takes_drafts else 0
        return cls(depth, model.takes_trees, model.args.vocab_size, grammar_state, sampler)


class Drafter:
    """Guesses nothing, which is plain decoding. To guess, override `propose`.

    No method here needs `super()`.
    """

    pass_limits = Limits()  # what the coming pass can check
    n_likeliest = 0  # how many of each row's likeliest tokens the drafter wants to learn from
    is_resting = False  # it expects to guess nothing next, so ahead.py may queue that pass

    @cached_property
    def tokens(self) -> list[int]:
        """The prompt and the reply so far. The decoder keeps this current."""
        return []

    def propose(self) -> Draft:
        """Guess what follows `tokens`. A wrong guess costs time, and never changes the reply."""
        return Draft()

    def on_start(self, history: Sequence[int]) -> None:
        """A reply has begun. `history` is its prompt and its first token."""

    def on_step(self, step: Step) -> None:
        """A pass has checked the last draft. `tokens` already ends with `step.tokens`."""

    def add_source(self, tokens: Sequence[int]) -> None:
        """Offer text to copy from, which the model never sees."""

    # On a GPU, work that is done in these two hooks is free. They are no part of the public API.

    def on_prefill(self, prompt: Sequence[int]) -> None:
        """The device is busy with a chunk of this prompt."""

    def on_wait(self) -> None:
        """The device is busy with the last draft."""
