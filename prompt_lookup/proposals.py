"""The decoder's dealings with a drafter. Whatever it proposes is checked here, outside the loop.

A guess that merely cannot be used is left out. A draft that makes no sense is its author's
mistake, and is named.
"""

from collections.abc import Sequence
from difflib import get_close_matches
from operator import index

from prompt_lookup.draft import Draft, Drafter, Limits, Step
from prompt_lookup.errors import InputError
from prompt_lookup.sampling import Rules


def check_spelling(kind: type[Drafter]) -> None:
    """A drafter with a misspelt `propose` would decode plainly, and nobody would know why."""
    if kind.propose is Drafter.propose:
        methods = [name for name in dir(kind) if callable(getattr(kind, name, None))]
        if near := get_close_matches("propose", set(methods) - set(dir(Drafter))):
            raise InputError(f"{kind.__name__} defines {near[0]} but no propose; rename it")


def begin_reply(drafter: Drafter, history: Sequence[int]) -> None:
    """Show the drafter a new text."""
    check_spelling(type(drafter))
    drafter.tokens[:] = history  # a copy, so that no drafter can change the reply
    drafter.on_start(list(history))


def report_step(drafter: Drafter, step: Step) -> None:
    """Show the drafter what a pass has added to the text."""
    drafter.tokens.extend(step.tokens)
    drafter.on_step(step)


def checked_draft(proposal: object, drafter: Drafter) -> Draft:
    """A copy of what `propose` returned, with a parent for each guess. Nonsense is refused."""
    author = f"{type(drafter).__name__}.propose"
    if not isinstance(proposal, Draft):
        kind = "None" if proposal is None else f"a {type(proposal).__name__}"
        raise InputError(f"{author} returned {kind}; return Draft(tokens), or Draft() for no guess")
    try:
        tokens, parents = [*map(index, proposal.tokens)], [*map(index, proposal.parents)]
    except TypeError as error:
        raise InputError(f"{author} must give lists of integers in its Draft ({error})") from None
    parents = [parents[i] if i < len(parents) else i for i in range(len(tokens))]
    for i, parent in enumerate(parents):
        if not 0 <= parent <= i:
            raise InputError(
                f"{author} gave guess {i} the parent {parent}; use an earlier row, from 0 to {i}"
            )
    chances = [] if proposal.probabilities is None else list(proposal.probabilities)
    chances = chances[: len(tokens)] if len(chances) >= len(tokens) else []
    return Draft(tokens, parents, chances, proposal.matched, proposal.reason)


def with_forced_tokens(draft: Draft, drafter: Drafter, rules: Rules | None) -> Draft:
    """Put the tokens that a grammar makes certain before the guesses, unless decoding is plain."""
    if not rules or type(drafter).propose is Drafter.propose:
        return draft
    forced = rules.forced(())
    moved = [parent + len(forced) if parent else 0 for parent in draft.parents]
    is_scored = len(draft.probabilities) == len(draft.tokens)
    chances = [1.0] * len(forced) + draft.probabilities if is_scored else []
    parents = [*range(len(forced)), *moved]
    return Draft(forced + draft.tokens, parents, chances, draft.matched, draft.reason)


def usable_guesses(guesses: Draft, limits: Limits) -> Draft:
    """Leave out each guess that the pass cannot check, with all that follow it. Merge repeats."""
    draft = Draft(matched=guesses.matched, reason=guesses.reason)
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
            row_of[parent, token] = len(paths)
            paths.append(path)
        new_rows[i + 1] = row_of[parent, token]
    return draft
