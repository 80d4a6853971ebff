"""The model's own log probabilities, before any penalty, bias, temperature or schema."""

from typing import Any, NamedTuple

import numpy as np

from prompt_lookup.chat.tokenizer import Tokenizer
from prompt_lookup.decoder import Step

_LEAST = -9999.0  # JSON has no infinity


class Scored(NamedTuple):
    spelling: bytes
    logprob: float
    rivals: tuple["Scored", ...] = ()  # the likeliest tokens at this position, best first

    @property
    def name(self) -> str:
        return self.spelling.decode(errors="backslashreplace")

    def record(self) -> dict[str, Any]:
        """Return the scores in OpenAI's format."""

        def alone(token: Scored) -> dict[str, Any]:
            return {"token": token.name, "logprob": token.logprob, "bytes": list(token.spelling)}

        return alone(self) | {"top_logprobs": [*map(alone, self.rivals)]}


def score(step: Step, tokens: list[int], n_rivals: int, tokenizer: Tokenizer) -> list[Scored]:
    """Score `tokens`, which are a prefix of the step's tokens."""
    assert step.output
    found = []
    for token, kept in zip(tokens, step.rows, strict=False):
        row = np.maximum(step.output.logprobs(kept), _LEAST)
        top = np.argpartition(-row, min(n_rivals, len(row) - 1))[:n_rivals].tolist()
        top.sort(key=lambda i: (-row[i], i))
        rivals = tuple(Scored(tokenizer.spelling(i), float(row[i])) for i in top)
        found.append(Scored(tokenizer.spelling(token), float(row[token]), rivals))
    return found
