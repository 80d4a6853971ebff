"""When two replies differ: did rounding flip a near-tie, or is it a bug?"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from prompt_lookup.decoder import Step
from prompt_lookup.engine.request import Request

# How far rounding may move a logit, as a share of the row's largest. Each is a few last places.
_ROUNDING = {"bfloat16": 2**-6, "float16": 2**-8, "float32": 2**-14}


def rounding(logits: np.ndarray) -> float:
    """For the type that the logits were widened from, told by the low bits that none uses."""
    bits = logits.view("uint32")
    if not (bits & 0xFFFF).any():
        return _ROUNDING["bfloat16"]
    return _ROUNDING["float32" if (bits & 0x1FFF).any() else "float16"]


def judge(request: Request, step: Step, picks: Sequence[int], i: int) -> dict[str, Any]:
    """Plain decoding's `step` did not give `picks[i]`, which a decoder with drafts picked.

    It is a near-tie if an error the size of rounding makes the sampler pick the other token.
    """
    if i >= len(picks):
        return {"verdict": "bug", "position": i + 1}
    assert step.output
    logits = step.output.row(0)
    right = step.tokens[0]
    other = picks[i]
    nudged = logits.copy()
    nudge = rounding(logits) * abs(logits).max() / 2
    if request.grammar:  # it may have forbidden any token but these two
        nudged[:] = -float("inf")
    nudged[right] = logits[right] - nudge
    nudged[other] = logits[other] + nudge
    flips = request.sampler(nudged, [*request.prompt_ids, *picks[:i]]) == other
    gap = float(logits[right] - logits[other])
    return {"verdict": "near-tie" if flips else "bug", "position": i + 1, "logit_gap": gap}
