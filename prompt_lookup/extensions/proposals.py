"""Validate what a drafter proposes.

A guess that this pass cannot verify is left out. A malformed draft is a bug in the drafter, and
raises an error that describes it.
"""

from dataclasses import replace
from difflib import get_close_matches
from operator import index

from prompt_lookup.core.errors import InputError
from prompt_lookup.core.limits import Limits
from prompt_lookup.decoder import Draft, Drafter


def never_guesses(kind: type[Drafter]) -> bool:
    """Return True if this drafter class does not override `Drafter.propose`."""
    return kind.propose is Drafter.propose


def check_spelling(kind: type[Drafter]) -> None:
    """Refuse a drafter with a misspelled `propose`, which would silently never guess."""
    if never_guesses(kind):
        methods = {name for name in dir(kind) if callable(getattr(kind, name, None))}
        if near := get_close_matches("propose", methods - {"propose", *dir(object)}):
            raise InputError(f"{kind.__name__} defines {near[0]} but no propose; rename it")


def usable_draft(proposal: object, drafter: Drafter) -> Draft:
    """Return the part of the drafter's proposal that the pass will verify."""
    limits = drafter.pass_limits
    guesses = _checked(proposal, f"{type(drafter).__name__}.propose")
    if limits.grammar_state and not never_guesses(type(drafter)):
        _put_first(limits.grammar_state.forced(()), guesses)
    return usable_guesses(guesses, limits)


def _checked(proposal: object, author: str) -> Draft:
    """Return a copy of the proposal with a parent for each guess, or raise if it is malformed."""
    if not isinstance(proposal, Draft):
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
    is_scored = len(proposal.probabilities) >= len(tokens)
    return replace(
        proposal,
        tokens=tokens,
        parents=parents,
        probabilities=list(proposal.probabilities[: len(tokens)]) if is_scored else [],
        origins=[*proposal.origins, *[None] * len(tokens)][: len(tokens)],
    )


def _put_first(forced: list[int], draft: Draft) -> None:
    """Insert the tokens that a grammar forces before the guesses, as a separate branch."""
    is_scored = len(draft.probabilities) == len(draft.tokens)
    draft.probabilities = [1.0] * len(forced) + draft.probabilities if is_scored else []
    moved = [parent + len(forced) if parent else 0 for parent in draft.parents]
    draft.parents = [*range(len(forced)), *moved]
    draft.tokens = forced + draft.tokens
    draft.origins = [*["grammar"] * len(forced), *draft.origins]


def usable_guesses(guesses: Draft, limits: Limits) -> Draft:
    """Remove each guess that the pass cannot verify, with its descendants, and merge duplicates."""
    origins: list[object] = []
    draft = replace(guesses, tokens=[], parents=[], probabilities=[], origins=origins)
    paths: list[tuple[int, ...]] = [()]  # for each new row, the guesses that lead to it
    row_of: dict[tuple[int, int], int] = {}  # maps (parent, token) to a new row
    new_rows = {0: 0}  # maps each row of `guesses` to its new row

    for i, token in enumerate(guesses.tokens):
        parent = new_rows.get(guesses.parents[i])
        if parent is None:
            continue
        if (parent, token) not in row_of:
            path = (*paths[parent], token)
            fits = len(path) <= limits.depth and (limits.trees or parent == len(draft.tokens))
            if not (fits and 0 <= token < limits.vocab_size):
                continue
            if limits.grammar_state and not limits.grammar_state.allows(path):
                continue
            draft.tokens.append(token)
            draft.parents.append(parent)
            draft.probabilities += guesses.probabilities[i : i + 1]
            origins += guesses.origins[i : i + 1]
            row_of[parent, token] = len(paths)
            paths.append(path)
        new_rows[i + 1] = row_of[parent, token]
    return draft
