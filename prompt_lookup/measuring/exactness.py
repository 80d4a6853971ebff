"""Is a pass of many rows right here? Compare it with the same rows, fed one by one."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from prompt_lookup.decoder import Generation, PromptLookupDecoder, read_prompt
from prompt_lookup.draft import Draft, Drafter
from prompt_lookup.measuring.ties import judge, rounding
from prompt_lookup.sampling import Sampler
from prompt_lookup.target import Target, common_prefix, to_numpy

SIZES = (3, 7, 15, 31)  # guesses; MLX chooses other kernels as the rows grow
_SHAPES = {"chain": list(range(SIZES[-1])), "tree": [i // 2 for i in range(SIZES[-1])]}
# The worst of many thousand logits is off by more than the two that decide a near-tie.
_WORST_CASE = 4


class Bench:
    """A cache that can be moved to any text, and reads only what it lacks of it."""

    def __init__(self, model: Target) -> None:
        self._model = model
        self._reply: Generation | None = None

    def before(self, text: Sequence[int]) -> Generation:
        """A reply whose cache holds all of the text but its last token."""
        model = self._model
        reply = self._reply = Generation(model, text, 1, Drafter(), Sampler(), None, self._reply)
        while unread := len(text) - 1 - reply.cache.offset:
            read_prompt(model, reply, min(unread, model.prefill_step))
        return reply

    def logits(self, reply: Generation, draft: Draft, kept: Sequence[int] = (0,)) -> np.ndarray:
        """Run one pass, and keep these rows of it."""
        logits = to_numpy(self._model(*reply.inputs(draft)))
        reply.keep(kept)
        return logits


def check_rows(
    model: Target, bench: Bench, text: list[int], is_bit_exact: bool
) -> Iterator[dict[str, Any]]:
    """One result for chains and one for trees, which guess the last tokens of `text`."""
    prompt, guesses = text[: -SIZES[-1]], text[-SIZES[-1] :]
    shapes = ["chain"] * model.takes_drafts + ["tree"] * (model.takes_drafts and model.takes_trees)
    for shape in shapes:
        parents, paths = _SHAPES[shape], [[0]]  # for each row, the rows that lead to it
        for row, parent in enumerate(parents, 1):
            paths.append([*paths[parent], row])
        texts = [prompt + [guesses[row - 1] for row in path[1:]] for path in paths]
        by_row = {
            row: bench.logits(bench.before(texts[row]), Draft())[0]
            for row in sorted(range(len(paths)), key=paths.__getitem__)  # so each feeds one row
        }
        alone = np.array([by_row[row] for row in range(len(paths))])

        differences = []
        for n in SIZES:
            # Keep the path to the last row's parent, and then see whether the cache is right too.
            reply = bench.before(prompt)
            together = bench.logits(reply, Draft(guesses[:n], parents[:n]), paths[n][:-1])
            reply.tokens = texts[n]
            after = bench.logits(reply, Draft())
            differences += [np.abs(together - alone[: n + 1]), np.abs(after - alone[n])]
        worst = float(np.concatenate(differences).max())
        limit = 0.0 if is_bit_exact else _WORST_CASE * rounding(alone) * float(np.abs(alone).max())
        yield {
            "shape": shape,
            "context": len(prompt),
            "largest_difference": worst if np.isfinite(worst) else None,
            "limit": limit if np.isfinite(limit) else None,
            "passed": worst <= limit < np.inf,
        }


def check_reply(
    model: Target, prompt: list[int], plain: list[int], drafted: list[int]
) -> dict[str, Any]:
    """The verdict on a drafted reply. Where it differs, plain decoding is run again to there."""
    same = {"verdict": "same", "position": None, "logit_gap": None}
    if plain == drafted:
        return same
    i, decoder = common_prefix(plain, drafted), PromptLookupDecoder(model, Drafter())
    *_, step = decoder.steps(prompt, i + 1)
    return same | judge(decoder, step, prompt, drafted, i)
