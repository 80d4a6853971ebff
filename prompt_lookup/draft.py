"""What a drafter is given, and what it gives back."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from prompt_lookup.errors import InputError
from prompt_lookup.sampling import Rules, Sampler
from prompt_lookup.target import Likeliest, Target

BOUNDARY = -1  # ends each source of text; no model has this id, so no draft runs past it


@dataclass
class Draft:
    """A tree of guesses, rooted in the last token. Without `parents` it is a chain.

    Row 0 is the root and row i + 1 is `tokens[i]`, which follows the earlier row `parents[i]`.
    A token with no entry in `parents` follows the one before it. The other fields are only for
    display: `matched` is the length of the context found, and `reason` is a few words.
    """

    tokens: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)
    probabilities: list[float] = field(default_factory=list)
    matched: int = 0
    reason: str = field(default="", compare=False)

    def __post_init__(self) -> None:
        if self.parents is None or len(self.parents) == 0:
            self.parents = [row for row, _ in enumerate(self.tokens)]


def ngram_sizes(longest: int, shortest: int) -> range:
    """The sizes that a drafter looks up, the longest first."""
    if not 1 <= shortest <= longest:
        raise InputError(
            f"n-grams cannot run from {shortest} up to {longest}; set --ngram-min from 1 "
            "to --ngram-max"
        )
    return range(longest, shortest - 1, -1)


def tree_mask(draft: Draft) -> np.ndarray:
    """(rows, rows): each row sees itself and whatever its parent sees."""
    mask = np.eye(len(draft.tokens) + 1, dtype=bool)
    for row, parent in enumerate(draft.parents, 1):
        mask[row] |= mask[parent]
    return mask


@dataclass(frozen=True)
class Limits:
    """What the coming pass can check. Guesses outside these limits are left out."""

    depth: int = sys.maxsize  # guesses on any one path; it is the room left in the reply
    trees: bool = True  # if false, the guesses must form one chain
    vocab_size: int = sys.maxsize
    rules: Rules | None = None  # of the grammar, if there is one
    sampler: Sampler | None = None  # the reply's, which a draft model imitates

    @classmethod
    def of(cls, model: Target, room: int, rules: Rules | None, sampler: Sampler) -> "Limits":
        depth = room if model.takes_drafts else 0
        return cls(depth, model.takes_trees, model.args.vocab_size, rules, sampler)


class _ReadAsArray:
    """A field that becomes a NumPy array when it is read. Most logits never are."""

    def __set__(self, step: "Step", value: Any) -> None:
        vars(step)["logits"] = value

    def __get__(self, step: "Step | None", owner: type) -> Any:
        return self if step is None else np.asarray(vars(step)["logits"])


@dataclass(frozen=True)
class Step:
    """What one pass did. All of `tokens` but the last were guessed by the draft."""

    draft: Draft
    rows: list[int]  # the path that was kept; row 0 is the last token, and row i + 1 is guess i
    tokens: list[int]  # the model's pick at each of those rows
    logits: Any = field(default=_ReadAsArray(), repr=False)  # float32, (rows fed, V)
    seconds: float = field(default=0.0, compare=False)  # drafting included
    shared: bool = field(default=False, compare=False)  # other replies had rows in the pass too

    @property
    def likeliest(self) -> Likeliest | None:
        return getattr(vars(self)["logits"], "likeliest", None)

    def timed(self, seconds: float) -> "Step":
        """A copy with another time. Unlike `dataclasses.replace`, it does not read the logits."""
        return Step(self.draft, self.rows, self.tokens, vars(self)["logits"], seconds, self.shared)


class Drafter:
    """Guesses nothing, which is plain decoding. To guess, override `propose`.

    The decoder keeps `tokens` and `pass_limits` current, so no method here needs `super()`.
    """

    pass_limits = Limits()
    n_likeliest = 0  # how many tokens of each row `auto` wants to find in `Step.likeliest`

    def __init__(self, ngram_sizes: Sequence[int] = ()) -> None:
        """`ngram_sizes` has no effect. For an index, keep an `NgramIndex`."""

    @cached_property
    def tokens(self) -> list[int]:
        """The prompt and the reply so far. Read it, but do not change it."""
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
