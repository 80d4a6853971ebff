"""One greedy or sampled reply, timed: ours, and mlx-lm's on the same weights."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter, thread_time
from typing import Any

import mlx.core as mx

from prompt_lookup.chat.tokenizer import Tokenizer
from prompt_lookup.decoder import Pass, Step
from prompt_lookup.engine.drafting import Drafting
from prompt_lookup.engine.engine import Engine
from prompt_lookup.engine.reply import Reply
from prompt_lookup.engine.request import Request
from prompt_lookup.loading.checkpoint import eos_ids
from prompt_lookup.logits import Logits
from prompt_lookup.runners.runner import Runner
from prompt_lookup.target import Target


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
    found, times = [], [perf_counter()]
    for token in tokens:
        found.append(token)
        times.append(perf_counter())
        if token in stops or len(found) == limit:
            break
    return Run(found, times[1] - times[0], times[-1] - times[1])


class _Clocked(Runner):
    """Adds up the time from a pass's logits until the device has its next work."""

    host_seconds = 0.0
    _last: Logits | None = None

    def start(self, passes: Sequence[Pass]) -> list[Logits]:
        began, building = perf_counter(), thread_time()
        results = super().start(passes)
        if self._last and passes[0].draft:
            self.host_seconds += began - self._last.arrived_at
            if self.traits.works_ahead:  # it starts once the first layer has been built
                self.host_seconds += (thread_time() - building) / max(len(self._layers()), 1)
        self._last = results[0] if passes[0].draft else None
        return results

    def _layers(self) -> Sequence[Any]:
        return getattr(getattr(self, "inner", self), "layers", ())


def run_ours(
    model: Target,
    tokenizer: Tokenizer,
    drafting: Drafting,
    request: Request,
    watch: Callable[[Step], None] = lambda _: None,
) -> Run:
    """With an engine of its own, so that it reuses nothing of an earlier reply."""
    clocked, reply = _Clocked(model), Reply(request)

    times = [perf_counter()]
    for piece in Engine(clocked, tokenizer, drafting).stream(reply):
        if piece.step:
            times.append(perf_counter())
            watch(piece.step)
    return Run(
        reply.picks, times[1] - times[0], times[-1] - times[1], reply.passes, clocked.host_seconds
    )


def load_mlx_lm(folder: Path, dtype: str | None) -> Contender:
    """It has no prompt lookup, so this is plain decoding."""
    from mlx_lm.generate import generate_step
    from mlx_lm.utils import load_model

    model, stops = load_model(folder)[0], eos_ids(folder, Tokenizer(folder).eos_id)
    if dtype:
        model.set_dtype(getattr(mx, dtype))

    def run(prompt: list[int], limit: int) -> Run:
        steps = generate_step(mx.array(prompt), model, max_tokens=limit)
        return timed((int(token) for token, _ in steps), limit, stops)

    return run
