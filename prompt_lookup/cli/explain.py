"""Draw one pass as text, for `--explain`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby

import prompt_lookup as pl
from prompt_lookup.cli.stderr import escape_controls

LEGEND = "✓ marks an accepted guess. A percentage is its estimated probability of being accepted."


def green(text: str, color: bool) -> str:
    return f"\x1b[32m{text}\x1b[0m" if color else text


def explain(
    number: int, step: pl.Step, before: Sequence[int], tokenizer: pl.Tokenizer, color: bool
) -> Iterator[str]:
    """Yield the lines that explain pass `number`, which continued the tokens in `before`."""
    draft = step.draft
    lead = tokenizer.encode("a", bos=False)  # keeps a leading space from being dropped

    def spell(ids: Sequence[int]) -> str:
        text = tokenizer.decode([*lead, *ids])[len(tokenizer.decode(lead)) :]
        # repr escapes control characters
        return repr(text) if text else " ".join(f"<{i}>" for i in ids)

    def quote(ids: Sequence[int]) -> str:
        """Return text in quotes, and control tokens by their names without quotes."""
        words = []
        for name, run in groupby(ids, tokenizer.control_name):
            words += [escape_controls(name) for _ in run] if name else [spell(list(run))]
        return " ".join(words)

    def guess(row: int) -> str:
        prob = f" {draft.probabilities[row - 1]:.0%}" if draft.probabilities else ""
        label = quote([draft.tokens[row - 1]]) + prob
        return green(f"✓{label}", color) if row in step.rows else label

    def children(row: int) -> list[int]:
        return [child for child, parent in enumerate(draft.parents, 1) if parent == row]

    def branches(row: int, indent: str) -> Iterator[str]:
        for child in (siblings := children(row)):
            run = [child]  # a chain of guesses is shown on one line
            while len(after := children(run[-1])) == 1:
                run += after
            fork, stem = ("└ ", "  ") if child == siblings[-1] else ("├ ", "│ ")
            for i in range(0, len(run), 5):
                yield indent + (stem if i else fork) + "  ".join(map(guess, run[i : i + 5]))
            yield from branches(run[-1], indent + stem)

    context = quote(before[-min(draft.matched or 4, 12) :])
    if draft.matched:
        yield f"pass {number}: a match of length {draft.matched}, ending in {context}"
    elif draft.tokens and not draft.reason:  # the drafter does not report what it matched
        yield f"pass {number}: after {context}"
    else:
        yield f"pass {number}: {'no match, after' if number else 'the prompt, ending in'} {context}"
    if draft.reason:
        yield f"  {'why' if draft.tokens else 'why no draft'}: {escape_controls(str(draft.reason))}"
    yield from branches(0, "  ")
    *kept, own = step.tokens
    verdict = "corrects to" if children(step.rows[-1]) else "adds"
    summary = f"accepted {len(kept)} of {len(draft.tokens)}" if draft.tokens else "no draft"
    yield f"  {summary}; the model {verdict} {quote([own])}"
