"""Decide whether two replies differ because rounding flipped a near-tie, or because of a bug."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from prompt_lookup.decoder import Step
from prompt_lookup.engine.request import Request

# How far rounding may move a logit, as a fraction of the row's largest logit. Each value is a few
# units in the last place of its type.
_ROUNDING = {"bfloat16": 2**-6, "float16": 2**-8, "float32": 2**-14}


def rounding(logits: np.ndarray) -> float:
    """Return the rounding tolerance for a row of logits.

    The logits were widened to float32. Their original type is inferred from the low bits, which are
    zero in every value of a narrower type.
    """
    bits = logits.view("uint32")
    if not (bits & 0xFFFF).any():
        return _ROUNDING["bfloat16"]
    return _ROUNDING["float32" if (bits & 0x1FFF).any() else "float16"]


def judge(request: Request, step: Step, picks: Sequence[int], i: int) -> dict[str, Any]:
    """Judge the first difference: plain decoding's `step` disagrees with the drafted `picks[i]`.

    The difference is a near-tie if an error as small as rounding makes the sampler pick the other
    token.
    """
    if i >= len(picks):
        return {"verdict": "bug", "position": i + 1}
    assert step.output
    logits = step.output.row(0)
    right = step.tokens[0]
    other = picks[i]
    nudged = logits.copy()
    nudge = rounding(logits) * abs(logits).max() / 2
    if request.grammar:  # the grammar may have forbidden every other token
        nudged[:] = -float("inf")
    nudged[right] = logits[right] - nudge
    nudged[other] = logits[other] + nudge
    flips = request.sampler(nudged, [*request.prompt_ids, *picks[:i]]) == other
    gap = float(logits[right] - logits[other])
    return {"verdict": "near-tie" if flips else "bug", "position": i + 1, "logit_gap": gap}
