"""The valid ranges of numeric settings, shared by the flags, `Sampler` and model configs."""

import sys
from numbers import Integral, Real
from typing import Any, NamedTuple

from prompt_lookup.core.errors import InputError, SettingError


class Range(NamedTuple):
    kind: type  # int or float
    low: float
    high: float = sys.maxsize

    def __contains__(self, value: Any) -> bool:
        typed = isinstance(value, Integral if self.kind is int else Real)
        return typed and not isinstance(value, bool) and self.low <= value <= self.high

    def __str__(self) -> str:
        number = "a whole number" if self.kind is int else "a number"
        if self.high == sys.maxsize:
            return f"{number} of {self.low} or more"
        return f"{number} from {self.low} to {self.high}"

    def check(self, name: str, value: Any) -> None:
        if value not in self:
            raise SettingError(name, f"{name} cannot be {value!r:.40}; use {self}")


def check_ngram_sizes(ngram_max: int, ngram_min: int) -> None:
    if not 1 <= ngram_min <= ngram_max:
        raise InputError(
            f"n-grams cannot run from {ngram_min} up to {ngram_max}; set --ngram-min from 1 "
            "to --ngram-max"
        )


PENALTY = Range(float, -2, 2)
SAMPLING = {
    "temp": Range(float, 0, 100),
    "top_p": Range(float, 0, 1),
    "top_k": Range(int, 0),
    "min_p": Range(float, 0, 1),
    "repetition_penalty": Range(float, 0.01, 100),
    "seed": Range(int, 0),
    "frequency_penalty": PENALTY,
    "presence_penalty": PENALTY,
}
BIAS = Range(float, -100, 100)
LOGPROBS = Range(int, 0, 20)
PARALLEL = Range(int, 1, 64)
GROUP_SIZES = (32, 64, 128)  # the group sizes that quantization supports
MAX_TOKENS = 4096  # the default limit of a reply, in every front end
