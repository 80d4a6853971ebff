"""The decoder's dealings with a drafter. Whatever it proposes is checked here, outside the loop.

A guess that merely cannot be used is left out. A draft that makes no sense is its author's
mistake, and is named.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from operator import index
from typing import Any, Protocol, TypeVar

from prompt_lookup.errors import InputError
from prompt_lookup.sampling import Rules, Sampler
from prompt_lookup.target import Target

BOUNDARY = -1  # ends each source of text; no model has this id, so no draft runs past it


class _Guesses(Protocol):
    """The fields of decoder.py's `Draft`. That file imports this one, so we cannot name it."""

    tokens: list[int]
    parents: list[int]
    probabilities: list[float]
    matched: int
    reason: str
    origins: list[Any]
    sizing: Any


_Draft = TypeVar("_Draft", bound=_Guesses)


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


def ngram_sizes(longest: int, shortest: int) -> range:
    """The sizes that a drafter looks up, the longest first."""
    if not 1 <= shortest <= longest:
        raise InputError(
            f"n-grams cannot run from {shortest} up to {longest}; set --ngram-min from 1 "
            "to --ngram-max"
        )
    return range(longest, shortest - 1, -1)


def never_guesses(kind: Any) -> bool:
    """Whether this class of drafter still has the `propose` of `Drafter` itself."""
    method = kind.propose
    return (method.__module__, method.__qualname__) == ("prompt_lookup.decoder", "Drafter.propose")


def check_spelling(kind: Any) -> None:
    """A drafter with a misspelt `propose` would decode plainly, and nobody would know why."""
    if never_guesses(kind):
        methods = {name for name in dir(kind) if callable(getattr(kind, name, None))}
        if near := get_close_matches("propose", methods - {"propose", *dir(object)}):
            raise InputError(f"{kind.__name__} defines {near[0]} but no propose; rename it")


def begin_reply(drafter: Any, history: Sequence[int]) -> None:
    """Show the drafter a new text."""
    check_spelling(type(drafter))
    drafter.tokens[:] = history  # a copy, so that no drafter can change the reply
    drafter.on_start(list(history))


def report_step(drafter: Any, step: Any) -> None:
    """Show the drafter what a pass has added to the text."""
    drafter.tokens.extend(step.tokens)
    drafter.on_step(step)


def use_the_wait(drafter: Any, text: list[int], is_prompt: bool) -> None:
    """Our own drafters put off some work until the device is busy. This is no public hook."""
    if is_prompt and hasattr(drafter, "index_prompt"):
        drafter.index_prompt(text)
    if hasattr(drafter, "catch_up"):
        drafter.catch_up()


def usable_draft(proposal: object, drafter: Any, draft_type: type[_Draft]) -> _Draft:
    """What the pass will check, given what the drafter has proposed."""
    limits = drafter.pass_limits
    guesses = _checked(proposal, f"{type(drafter).__name__}.propose", draft_type)
    if limits.rules and not never_guesses(type(drafter)):
        _put_first(limits.rules.forced(()), guesses)
    return usable_guesses(guesses, limits)


def _checked(proposal: object, author: str, draft_type: type[_Draft]) -> _Draft:
    """A copy of what `propose` returned, with a parent for each guess. Nonsense is refused."""
    if not isinstance(proposal, draft_type):
        kind = "None" if proposal is None else f"a {type(proposal).__name__}"
        raise InputError(f"{author} returned {kind}; return Draft(tokens), or Draft() for no guess")
    try:
        tokens = [*map(index, proposal.tokens)]
        parents = [*map(index, proposal.parents)]
    except TypeError as error:
        raise InputError(f"{author} must give lists of integers in its Draft ({error})") from None
    parents = [parents[i] if i < len(parents) else i for i in range(len(tokens))]
    for i, parent in enumerate(parents):
        if not 0 <= parent <= i:
            raise InputError(
                f"{author} gave guess {i} the parent {parent}; use an earlier row, from 0 to {i}"
            )
    probs = [] if proposal.probabilities is None else list(proposal.probabilities)
    draft = draft_type()
    draft.tokens, draft.parents = tokens, parents
    draft.probabilities = probs[: len(tokens)] if len(probs) >= len(tokens) else []
    draft.matched, draft.reason, draft.sizing = proposal.matched, proposal.reason, proposal.sizing
    draft.origins = [*proposal.origins, *[None] * len(tokens)][: len(tokens)]
    return draft


def _put_first(forced: list[int], draft: _Guesses) -> None:
    """Put the tokens that a grammar makes certain before the guesses, as a branch of their own."""
    is_scored = len(draft.probabilities) == len(draft.tokens)
    draft.probabilities = [1.0] * len(forced) + draft.probabilities if is_scored else []
    moved = [parent + len(forced) if parent else 0 for parent in draft.parents]
    draft.parents = [*range(len(forced)), *moved]
    draft.tokens = forced + draft.tokens
    draft.origins = ["grammar"] * len(forced) + draft.origins


def usable_guesses(guesses: _Draft, limits: Limits) -> _Draft:
    """Leave out each guess that the pass cannot check, with all that follow it. Merge repeats."""
    draft = type(guesses)()
    draft.matched, draft.reason, draft.sizing = guesses.matched, guesses.reason, guesses.sizing
    paths: list[tuple[int, ...]] = [()]  # for each new row, the guesses that lead to it
    row_of: dict[tuple[int, int], int] = {}  # by parent and token
    new_rows = {0: 0}  # where each row of `guesses` has gone

    for i, token in enumerate(guesses.tokens):
        parent = new_rows.get(guesses.parents[i])
        if parent is None:
            continue
        if (parent, token) not in row_of:
            path = (*paths[parent], token)
            fits = len(path) <= limits.depth and (limits.trees or parent == len(draft.tokens))
            if not (fits and 0 <= token < limits.vocab_size):
                continue
            if limits.rules and not limits.rules.allows(path):
                continue
            draft.tokens.append(token)
            draft.parents.append(parent)
            draft.probabilities += guesses.probabilities[i : i + 1]
            draft.origins += guesses.origins[i : i + 1]
            row_of[parent, token] = len(paths)
            paths.append(path)
        new_rows[i + 1] = row_of[parent, token]
    return draft
