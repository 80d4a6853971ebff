"""Measure how long the device waits for Python in each pass: python bench.py host

The models are random and narrow, since Python's work does not depend on the width. One has
Mistral-7B's 32 layers and head size in 4 bits, and one has Qwen's 248,320 ids. MLX computes on its
own thread, on the CPU as on Metal, so this thread's CPU time is Python's. The device is idle from
the end of a wait until the next call that gives it work. No GPU is needed.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import mlx.core as mx
from mlx_lm.generate import generate_step
from mlx_lm.utils import load_model

from benchmarks.random_mistral import NARROW, write_mistral
from prompt_lookup import AutoDrafter, Drafter, PromptLookup, PromptLookupDecoder, Sampler, load
from prompt_lookup.cli.command import Parser
from prompt_lookup.cli.tables import print_table, spread
from prompt_lookup.core.runner import Runner
from prompt_lookup.drafters.factory import DrafterFactory
from prompt_lookup.measuring.tasks import TASKS
from prompt_lookup.model import Mistral
from prompt_lookup.runners.mlx_lm.loading import wrap

_PASSES = 24
_ROUNDS = 5
_WIDE = 248_320


class Watch:
    def __init__(self) -> None:
        self.idle = 0.0
        self.waits = 0
        self._since = 0.0

    def around(self, submit: Callable[..., None], waits: bool) -> Callable[..., None]:
        def watched(*arrays: Any) -> None:
            self.idle += time.thread_time() - self._since if self._since else 0
            submit(*arrays)
            self.waits += waits
            self._since = time.thread_time() if waits else 0

        return watched

    def time(self, passes: Iterator[Any]) -> tuple[float, float, float]:
        """Return, per pass: Python's milliseconds, those with an idle device, and the number of
        waits.
        """
        list(islice(passes, 4))
        began = time.thread_time()
        self.idle = 0.0
        self.waits = 0
        n = len(list(islice(passes, _PASSES)))
        return 1000 * (time.thread_time() - began) / n, 1000 * self.idle / n, self.waits / n


def _measure(folder: Path) -> None:
    write_mistral(folder, NARROW)
    ours, tokenizer = load(folder, pure_mlx=True)
    ours.eos_ids = frozenset()
    adapted = wrap(load_model(folder)[0], frozenset(), {})
    theirs = load_model(folder)[0]
    sizes = replace(ours.args, vocab_size=_WIDE, hidden_size=16, windows=(None,) * 2)
    wide = Runner(Mistral(sizes), ours.traits)
    prompt = tokenizer.encode(TASKS["open chat"])
    plain = DrafterFactory(Drafter)
    lookup = DrafterFactory(PromptLookup, {"n_draft": 1})
    auto = DrafterFactory(AutoDrafter, {"n_draft": 7}, tokenizer=tokenizer)

    def reply(model: Runner, drafters: DrafterFactory, sampler: Sampler) -> Iterator[Any]:
        sampler = replace(sampler, seed=time.time_ns())  # a new seed, so that no noise is cached
        return PromptLookupDecoder(model, drafters.new(), sampler).steps(prompt, 1000)

    cases: dict[str, Callable[[], Iterator[Any]]] = {
        "mlx-lm itself": lambda: iter(generate_step(mx.array(prompt), theirs)),
        "plain": partial(reply, ours, plain, Sampler()),
        "`lookup`, 1 guess": partial(reply, ours, lookup, Sampler()),
        "`auto`, 7 guesses": partial(reply, ours, auto, Sampler()),
        "mlx-lm's model, plain": partial(reply, adapted, plain, Sampler()),
        "mlx-lm's model, `auto`": partial(reply, adapted, auto, Sampler()),
        "248,320 ids, greedy": partial(reply, wide, plain, Sampler()),
        "248,320 ids, `top_k` 20": partial(reply, wide, plain, Sampler(1.0, top_k=20)),
        "248,320 ids, `top_p` 0.95": partial(reply, wide, plain, Sampler(1.0, top_p=0.95)),
    }
    watch = Watch()
    with (
        patch.object(mx, "eval", watch.around(mx.eval, waits=True)),
        patch.object(mx, "async_eval", watch.around(mx.async_eval, waits=False)),
    ):
        rounds = [[watch.time(start()) for start in cases.values()] for _ in range(_ROUNDS)]
    table = [["For a pass", "Python, ms", "With nothing queued, ms", "Waits"]]
    for name, timings in zip(cases, zip(*rounds, strict=True), strict=True):
        python, idle, waits = zip(*timings, strict=True)
        table.append([name, spread(python, 1), spread(idle), f"{max(waits):.1f}"])
    print_table(table)


def main(parser: Parser, arguments: list[str]) -> None:
    parser.parse_args(arguments)
    with TemporaryDirectory() as temporary:
        _measure(Path(temporary))
