"""Give a drafter the model's final hidden states, as methods such as Medusa need.

Only a generation whose drafter is a `HiddenStateDrafter` runs any of this code.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import mlx.core as mx
import numpy as np

from prompt_lookup.core.errors import InputError
from prompt_lookup.core.logits import to_numpy
from prompt_lookup.core.runner import Runner
from prompt_lookup.core.target import Cache, Target, common_prefix
from prompt_lookup.decoder import Drafter
from prompt_lookup.model import Mistral


class HiddenStateRecorder(Runner):
    """Runs a model as `Mistral.__call__` does, and keeps the hidden states."""

    target: Mistral

    def __init__(self, model: Target, drafter: "HiddenStateDrafter") -> None:
        runner = Runner.of(model)
        target = runner.target
        while isinstance(target, Runner):  # the benchmark wraps a model once more
            target = target.target
        if not isinstance(target, Mistral):
            raise InputError(
                f"{type(drafter).__name__} needs hidden states, which only model.py's models on "
                "one machine provide; use such a model, with main.py or bench.py run"
            )
        vars(self).update(vars(runner), target=target)
        # Running ahead is turned off, because `last_pass` holds only one pass.
        self.traits = replace(runner.traits, accepts_lazy_tokens=False)
        self.last_pass: Any = None
        self.tokens: list[int] = []  # one for each row of `buffer` that is in use
        self.buffer = np.empty((0, runner.args.hidden_size), np.float32)

    def __call__(self, tokens: Sequence[int], cache: Any, *rest: Any, **named: Any) -> Any:
        last_only = named.pop("last_only", False)
        self.last_pass = self.target.hidden_states(tokens, cache, *rest, **named)
        return self.target.logits(self.last_pass[-1:] if last_only else self.last_pass)

    @property
    def states(self) -> np.ndarray:
        return self.buffer[: len(self.tokens)]

    def resume(self, earlier: "HiddenStateRecorder | None", cache: Cache, text: list[int]) -> None:
        """Reuse an earlier reply's states. Cached tokens that have none must be fed again."""
        if earlier and earlier.target is self.target:
            n_shared = min(common_prefix(earlier.tokens, text), cache.offset)
            self.tokens = earlier.tokens[:n_shared]
            self.buffer = earlier.buffer[:n_shared].copy()
        cache.truncate(len(self.tokens))

    def keep(self, tokens: Sequence[int], rows: Sequence[int]) -> None:
        """Append the states of these rows of the last pass, which were fed these tokens."""
        start = len(self.tokens)
        self.tokens += tokens
        if len(self.tokens) > len(self.buffer):
            self.buffer = np.resize(self.buffer, (2 * len(self.tokens), self.buffer.shape[1]))
        self.buffer[start : len(self.tokens)] = to_numpy(self.last_pass)[list(rows)]

    def logits(self, states: np.ndarray) -> np.ndarray:
        x: Any = np.ascontiguousarray(states, np.float32)
        if isinstance(self.last_pass, mx.array):  # the CPU kernels take NumPy arrays
            x = mx.array(x, self.last_pass.dtype)
        return to_numpy(self.target.logits(x))


class HiddenStateDrafter(Drafter):
    """A drafter that can read hidden states, from `on_start` on. All arrays are float32."""

    recorder: HiddenStateRecorder | None = None  # the generation sets this; it is not public API

    @property
    def hidden_states(self) -> np.ndarray:
        """The state after each token but the last, which has not been fed yet: (tokens - 1, size).

        The model picked `tokens[i + 1]` from `hidden_states[i]`, if that token is in the reply.
        """
        assert self.recorder
        return self.recorder.states

    @property
    def pass_states(self) -> np.ndarray:
        """The state after each row of the last pass, including the rejected rows: (rows, size)."""
        assert self.recorder
        return to_numpy(self.recorder.last_pass)

    def logits_of(self, states: np.ndarray) -> np.ndarray:
        """Apply the model's output matrix to some states, (n, size), giving (n, vocabulary)."""
        assert self.recorder
        return self.recorder.logits(states)
