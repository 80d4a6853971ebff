"""Check that a pass of many rows gives the same logits as feeding those rows one by one."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from prompt_lookup.core.caches import plan_checkpoints
from prompt_lookup.core.sampling import Sampler
from prompt_lookup.core.target import Target, common_prefix
from prompt_lookup.decoder import Draft, Drafter, Generation
from prompt_lookup.engine.request import Request
from prompt_lookup.extensions.decoder import ExtendedDecoder
from prompt_lookup.extensions.generation import CheckedGeneration
from prompt_lookup.extensions.last_cache import cut_back
from prompt_lookup.measuring.ties import judge, rounding

SIZES = (3, 7, 15, 31)  # draft sizes; MLX chooses different kernels as the rows grow
_SHAPES = {"chain": list(range(SIZES[-1])), "tree": [i // 2 for i in range(SIZES[-1])]}
# The worst of many thousands of logits may differ by more than the two logits of a near-tie, so the
# tolerance is multiplied by this factor.
_WORST_CASE = 4


class Probe:
    """A cache that can be moved to any text, and prefills only the part that it does not hold."""

    def __init__(self, model: Target) -> None:
        self._model = model
        self.cache = model.make_cache()
        self.tokens: list[int] = []  # what the cache holds, and the token that is fed next

    def before(self, text: list[int]) -> None:
        """Make the cache hold all of the text except its last token."""
        cache = cut_back(self.cache, self.tokens, text)
        cached = text[:-1]
        if cache.offset < len(cached):
            plan_checkpoints(cache, [len(cached)])
            list(CheckedGeneration(self._model, cache, cached, 1, Drafter(), Sampler()).run())
        self.tokens = text

    def logits(self, draft: Draft, kept: Sequence[int] = (0,), then: int = -1) -> np.ndarray:
        """Run one pass, keep the rows in `kept`, and return the logits.

        `then` is the token that follows the kept rows.
        """
        generation = Generation(self._model, self.cache, self.tokens, 1, Drafter(), Sampler())
        logits = np.asarray(generation.verify(draft))
        self.cache.keep(kept)
        self.tokens = [*self.tokens, *(draft.tokens[row - 1] for row in kept[1:]), then]
        return logits


def check_rows(
    model: Target, probe: Probe, text: list[int], is_bit_exact: bool
) -> Iterator[dict[str, Any]]:
    """Yield one result for chains and one for trees. The drafts are the last tokens of `text`."""
    prompt = text[: -SIZES[-1]]
    guesses = text[-SIZES[-1] :]
    shapes = ["chain"] * model.takes_drafts + ["tree"] * (model.takes_drafts and model.takes_trees)
    for shape in shapes:
        parents = _SHAPES[shape]
        paths = [[0]]  # for each row, the rows that lead to it
        for row, parent in enumerate(parents, 1):
            paths.append([*paths[parent], row])
        texts = [prompt + [guesses[row - 1] for row in path[1:]] for path in paths]
        by_row = {}
        # this order feeds one row per pass
        for row in sorted(range(len(paths)), key=paths.__getitem__):
            probe.before(texts[row])
            by_row[row] = probe.logits(Draft())[0]
        alone = np.array([by_row[row] for row in range(len(paths))])

        differences = []
        for n in SIZES:
            # Keep the path to the last row's parent, so that the next pass checks the cache too.
            probe.before(prompt)
            together = probe.logits(Draft(guesses[:n], parents[:n]), paths[n][:-1], texts[n][-1])
            after = probe.logits(Draft())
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
    """Compare a drafted reply with the plain one, and return the verdict.

    If they differ, plain decoding is run again to get the logits at the first difference.
    """
    same = {"verdict": "same", "position": None, "logit_gap": None}
    if plain == drafted:
        return same
    i = common_prefix(plain, drafted)
    decoder = ExtendedDecoder(model, Drafter())
    *_, step = decoder.steps(prompt, i + 1)
    return same | judge(Request(prompt), step, drafted, i)
