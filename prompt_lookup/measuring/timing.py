"""One greedy or sampled reply, timed: ours, and mlx-lm's on the same weights."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter, thread_time
from typing import Any

import mlx.core as mx

from prompt_lookup.chat.tokenizer import Tokenizer
from prompt_lookup.core.runner import Runner
from prompt_lookup.core.sampling import Sampler
from prompt_lookup.core.target import Cache
from prompt_lookup.decoder import Drafter, Step
from prompt_lookup.extensions.decoder import ExtendedDecoder
from prompt_lookup.loading.checkpoint import eos_ids


@dataclass(frozen=True)
class Run:
    tokens: list[int]  # with the final EOS
    prefill_seconds: float  # to the first token
    decode_seconds: float
    passes: int | None = None  # after the prompt's
    host_seconds: float = 0.0  # of `decode_seconds`, between the end of a pass and the next


Contender = Callable[[list[int], int], Run]  # prompt ids, token limit


def speed(runs: Iterable[Run]) -> float:
    """Tokens in a second, after each run's first."""
    runs = list(runs)
    return sum(len(run.tokens) - 1 for run in runs) / sum(run.decode_seconds for run in runs)


def timed(tokens: Iterable[int], limit: int, stops: frozenset[int]) -> Run:
    found = []
    times = [perf_counter()]
    for token in tokens:
        found.append(token)
        times.append(perf_counter())
        if token in stops or len(found) == limit:
            break
    return Run(found, times[1] - times[0], times[-1] - times[1])


class _Clocked(Runner):
    """Adds up the time from a pass's logits until the device has its next work."""

    host_seconds = 0.0
    arrived_at: float | None = None  # when the last logits did

    def __call__(self, tokens: Sequence[int], cache: Cache, *rest: Any, **named: Any) -> Any:
        began = perf_counter()
        building = thread_time()
        values = self.target(tokens, cache, *rest, **named)
        if self.arrived_at and not isinstance(tokens[0], mx.array):  # or it is queued ahead
            self.host_seconds += began - self.arrived_at
            if self.traits.works_ahead:  # it starts once the first layer has been built
                self.host_seconds += (thread_time() - building) / self.traits.n_layers
        self.arrived_at = None
        return values


def run_ours(
    model: Runner,
    drafter: Drafter,
    sampler: Sampler,
    prompt: list[int],
    limit: int,
    watch: Callable[[Step], None] = lambda _: None,
) -> Run:
    """With a decoder of its own, so that it reuses nothing of an earlier reply."""
    clocked = _Clocked(model, model.traits)
    tokens: list[int] = []
    times = [perf_counter()]
    for step in ExtendedDecoder(clocked, drafter, sampler).steps(prompt, limit):
        times.append(perf_counter())
        if tokens and step.output:  # what follows the prompt's pass counts as the prompt's time
            clocked.arrived_at = step.output.arrived_at
        tokens += step.tokens
        watch(step)
    n_passes = len(times) - 2
    return Run(tokens, times[1] - times[0], times[-1] - times[1], n_passes, clocked.host_seconds)


def load_mlx_lm(folder: Path, dtype: str | None) -> Contender:
    """It has no prompt lookup, so this is plain decoding."""
    from mlx_lm.generate import generate_step
    from mlx_lm.utils import load_model

    model = load_model(folder)[0]
    stops = eos_ids(folder, Tokenizer(folder))
    if dtype:
        model.set_dtype(getattr(mx, dtype))

    def run(prompt: list[int], limit: int) -> Run:
        steps = generate_step(mx.array(prompt), model, max_tokens=limit)
        return timed((int(token) for token, _ in steps), limit, stops)

    return run
