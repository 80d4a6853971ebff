"""Time one greedy or sampled reply, with our decoder or with mlx-lm on the same weights."""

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
    tokens: list[int]  # including the final EOS
    prefill_seconds: float  # the time to the first token
    decode_seconds: float
    passes: int | None = None  # not counting the prefill
    host_seconds: float = 0.0  # the part of `decode_seconds` that is spent between passes


Contender = Callable[[list[int], int], Run]  # takes the prompt's ids and a token limit


def speed(runs: Iterable[Run]) -> float:
    """Return tokens per second, not counting the first token of each run."""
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
    """A runner that totals the time from each pass's logits until the device gets more work."""

    host_seconds = 0.0
    arrived_at: float | None = None  # when the last logits arrived

    def __call__(self, tokens: Sequence[int], cache: Cache, *rest: Any, **named: Any) -> Any:
        began = perf_counter()
        building = thread_time()
        values = self.target(tokens, cache, *rest, **named)
        if self.arrived_at and not isinstance(tokens[0], mx.array):  # a lazy token was queued ahead
            self.host_seconds += began - self.arrived_at
            if self.traits.is_async:  # the device starts once the first layer has been built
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
    """Time one reply with a new decoder, which reuses nothing from an earlier reply."""
    clocked = _Clocked(model, model.traits)
    tokens: list[int] = []
    times = [perf_counter()]
    for step in ExtendedDecoder(clocked, drafter, sampler).steps(prompt, limit):
        times.append(perf_counter())
        if tokens and step.output:  # the work that follows the prefill counts as prefill time
            clocked.arrived_at = step.output.arrived_at
        tokens += step.tokens
        watch(step)
    n_passes = len(times) - 2
    return Run(tokens, times[1] - times[0], times[-1] - times[1], n_passes, clocked.host_seconds)


def load_mlx_lm(folder: Path, dtype: str | None) -> Contender:
    """Return a contender that runs mlx-lm's plain decoding, since mlx-lm has no prompt lookup."""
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
