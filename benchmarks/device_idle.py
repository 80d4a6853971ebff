"""Python's share of a plain pass on the MLX path, beside mlx-lm's: python -m benchmarks.device_idle

The model has Mistral-7B's 32 layers and head size, in 4 bits, but is narrow, since Python's work
does not depend on the width. MLX computes on a thread of its own, on the CPU as on Metal, so this
thread's CPU time is Python's. The device has nothing queued from the end of a wait for all of its
work until the next call that gives it some. No GPU is needed.
"""

import time
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import mlx.core as mx
from mlx_lm.generate import generate_step
from mlx_lm.utils import load_model

from prompt_lookup import Drafter, PromptLookupDecoder, load
from prompt_lookup.cli.tables import print_table, spread
from scripts.random_mistral import NARROW, write_mistral

_PROMPT, _TOKENS, _ROUNDS = list(range(5, 37)), 40, 7


class _Watch:
    def __init__(self) -> None:
        self.idle, self._since = 0.0, 0.0

    def around(self, submit: Callable[..., None], waits: bool) -> Callable[..., None]:
        def watched(*arrays: Any) -> None:
            self.idle += time.thread_time() - self._since if self._since else 0
            submit(*arrays)
            self._since = time.thread_time() if waits else 0

        return watched

    def time(self, tokens: Iterator[Any]) -> tuple[float, float]:
        """Milliseconds for each token: all of Python's, and those with nothing queued."""
        list(islice(tokens, 4))
        began, self.idle = time.thread_time(), 0.0
        count = len(list(islice(tokens, _TOKENS)))
        return 1000 * (time.thread_time() - began) / count, 1000 * self.idle / count


def _measure(folder: Path) -> None:
    write_mistral(folder, NARROW)
    watch = _Watch()
    with (
        patch.object(mx, "eval", watch.around(mx.eval, waits=True)),
        patch.object(mx, "async_eval", watch.around(mx.async_eval, waits=False)),
    ):
        ours, theirs = load(folder, pure_mlx=True)[0], load_model(folder)[0]
        ours.eos_ids = frozenset()
        engines: dict[str, Callable[[], Iterator[Any]]] = {
            "ours": lambda: PromptLookupDecoder(ours, Drafter()).generate(_PROMPT),
            "mlx-lm": lambda: iter(generate_step(mx.array(_PROMPT), theirs)),
        }
        rounds = [[watch.time(start()) for start in engines.values()] for _ in range(_ROUNDS)]
    table = [["", "Python, ms for a token", "of that, with nothing queued"]]
    for name, timings in zip(engines, zip(*rounds, strict=True), strict=True):
        table.append([name, *map(spread, zip(*timings, strict=True))])
    print_table(table)


if __name__ == "__main__":
    with TemporaryDirectory() as temporary:
        _measure(Path(temporary))
