"""One greedy or sampled reply, timed: ours, and mlx-lm's on the same weights."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from time import perf_counter
from typing import Any

import mlx.core as mx

from prompt_lookup.decoder import Generation, decode
from prompt_lookup.draft import Draft, Drafter, Step
from prompt_lookup.loading.checkpoint import eos_ids
from prompt_lookup.sampling import Sampler
from prompt_lookup.target import Logits, Target
from prompt_lookup.tokenizing.tokenizer import Tokenizer


@dataclass(frozen=True)
class Run:
    tokens: list[int]  # with the final EOS
    prefill_seconds: float  # to the first token
    decode_seconds: float
    passes: int | None = None  # after the prompt's
    host_seconds: float = 0.0  # of `decode_seconds`, between the end of a pass and the next


Engine = Callable[[list[int], int], Run]  # prompt ids, token limit


def speed(runs: Iterable[Run]) -> float:
    """Tokens in a second, after each run's first."""
    runs = list(runs)
    return sum(len(run.tokens) - 1 for run in runs) / sum(run.decode_seconds for run in runs)


def timed(tokens: Iterable[int], limit: int, stops: frozenset[int]) -> Run:
    found, times = [], [perf_counter()]
    for token in tokens:
        found.append(token)
        times.append(perf_counter())
        if token in stops or len(found) == limit:
            break
    return Run(found, times[1] - times[0], times[-1] - times[1])


class _Clocked(Generation):
    """Adds up the time from a pass's logits to the next pass, in which the model has no work."""

    host_seconds = _arrived = 0.0
    passes = 0

    def pick(self, logits: Logits, row: int, kept: list[int]) -> int:
        if row == 0 and self.passes:
            self._arrived = perf_counter()
        return super().pick(logits, row, kept)

    def inputs(self, draft: Draft) -> tuple[list[int], Any, Any, Any]:
        inputs = super().inputs(draft)
        if self._arrived:
            self.host_seconds += perf_counter() - self._arrived
        self.passes, self._arrived = self.passes + 1, 0.0
        return inputs


def run_ours(
    model: Target,
    drafter: Drafter,
    sampler: Sampler,
    prompt: list[int],
    limit: int,
    watch: Callable[[Step], None] = lambda _: None,
) -> Run:
    reply = _Clocked(model, prompt, limit, drafter, sampler)

    def tokens() -> Iterator[int]:
        for step in decode(model, reply, lambda *_: None):
            watch(step)
            yield from step.tokens

    run = timed(tokens(), limit, model.eos_ids)
    return replace(run, passes=reply.passes, host_seconds=reply.host_seconds)


def load_mlx_lm(folder: Path, dtype: str | None) -> Engine:
    """It has no prompt lookup, so this is plain decoding."""
    from mlx_lm.generate import generate_step
    from mlx_lm.utils import load_model

    model, stops = load_model(folder)[0], eos_ids(folder, Tokenizer(folder))
    if dtype:
        model.set_dtype(getattr(mx, dtype))

    def run(prompt: list[int], limit: int) -> Run:
        steps = generate_step(mx.array(prompt), model, max_tokens=limit)
        return timed((int(token) for token, _ in steps), limit, stops)

    return run
