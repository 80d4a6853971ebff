"""The hooks that we put into an mlx-lm model. swapping.py removes them after each pass.

- A rotary embedding gets a separate position for each row, which a tree needs.
- Attention is computed separately for each reply, and for a long chunk only within its window.
- A recurrent layer runs on each reply's own state, and records the outputs of its linear layers.
  After a rejection it runs again on the kept rows with those outputs, so no weights are read twice.
- A layer starts the device on the graph that has been built so far.

No hook is specific to one family. known.py lists the families that the hooks are tested with.
"""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import base
from mlx_lm.models import cache as caches

from prompt_lookup.model import LAYERS_QUEUED
from prompt_lookup.runners.mlx_lm.layers import State
from prompt_lookup.runners.mlx_lm.rows import HookedPass, StateStandIn
from prompt_lookup.runners.mlx_lm.swapping import Swaps


class _ThisThread(threading.local):
    now: HookedPass | None = None
    on_linear: Callable[..., Any] | None = None  # set while a recurrent layer runs


_thread = _ThisThread()


@contextmanager
def during(now: HookedPass) -> Iterator[None]:
    before = _thread.now
    try:
        _thread.now = now
        with now.swaps.in_place():
            yield
    finally:
        _thread.now = before


@contextmanager
def _with_linears(on_linear: Callable[..., mx.array] | None) -> Iterator[None]:
    before = _thread.on_linear
    try:
        _thread.on_linear = on_linear
        yield
    finally:
        _thread.on_linear = before


def install(swaps: Swaps, model: Any, recurrent: list[nn.Module]) -> None:
    for module in model.modules():
        kind = type(module)
        if "rope" in kind.__name__.lower() or "Rotary" in kind.__name__:
            swaps.intercept(module, _rope)
        if kind.__module__.startswith("mlx_lm.models."):
            swaps.intercept_function(kind.__module__, base.scaled_dot_product_attention, _attention)
    for module in recurrent:
        swaps.intercept(module, _recurrent)
        for inner in module.modules():
            if "Linear" in type(inner).__name__:
                swaps.intercept(inner, _linear)
    for layer in model.layers[:-1:LAYERS_QUEUED]:
        swaps.intercept(layer, _starting)


def _starting(call: Callable[..., Any], *args: Any, **named: Any) -> Any:
    output = call(*args, **named)
    if _thread.now and not _thread.now.is_prefill:
        mx.async_eval(output[0] if isinstance(output, tuple) else output)
    return output


def _rope(call: Callable[..., Any], x: mx.array, *args: Any, **named: Any) -> mx.array:
    if not _thread.now or (positions := _thread.now.positions) is None:
        return call(x, *args, **named)
    # MLX takes one offset for each batch entry, so each row goes in as its own entry.
    named.pop("offset", None)
    return call(x.swapaxes(0, -2), positions, *args[1:], **named).swapaxes(0, -2)


def _attention(
    attend: Callable[..., mx.array],
    queries: Any,
    keys: Any,
    values: Any,
    cache: Any,
    scale: float,
    mask: Any,
    sinks: Any = None,
) -> mx.array:
    now = _thread.now
    if not (now and id(mask) in now.patches and now.pairs.get(id(keys), (0, 0))[1] is values):
        return attend(queries, keys, values, cache, scale, mask, sinks)
    outputs = []
    for patch in now.patches[id(mask)][1]:
        k, v = (x[:, :, patch.keys] for x in now.pairs[id(keys)][2][patch.part])
        outputs.append(attend(queries[:, :, patch.queries], k, v, None, scale, patch.mask, sinks))
    return mx.concatenate(outputs, axis=2)


# Recurrent layers.


def _linear(call: Callable[..., Any], *args: Any, **named: Any) -> Any:
    on_linear = _thread.on_linear
    if not on_linear or len(args) != 1 or named:
        return call(*args, **named)
    with _with_linears(None):  # a LoRA layer wraps another linear layer
        return on_linear(call, *args)


@dataclass
class _Stretch:
    """The input, output and intermediate products of a recurrent layer, for some rows of a pass."""

    x: mx.array
    output: Any = None
    state: State = field(default_factory=list)
    # (layer, input, output)
    products: list[tuple[Any, mx.array, mx.array]] = field(default_factory=list)


def _recurrent(call: Callable[..., Any], *args: Any, **named: Any) -> Any:
    given = [*args, *named.values()]
    stand_in = next((x for x in given if isinstance(x, StateStandIn)), None)
    if not (_thread.now and stand_in):
        return call(*args, **named)
    swaps = _thread.now.swaps  # a replay may come after the pass
    whole = given[0]
    of_whole: dict[int, mx.array] = {}  # outputs for the whole pass, by linear layer

    def run(x: mx.array, before: State, on_linear: Callable[..., Any]) -> tuple[Any, State]:
        state: Any = caches.ArraysCache(len(before))
        # the layer may assign into these arrays
        state.cache = [x if x is None else x[...] for x in before]
        mine = [x if arg is whole else state if arg is stand_in else arg for arg in given]
        with swaps.in_place(), _with_linears(on_linear):
            output = call(*mine[: len(args)], **dict(zip(named, mine[len(args) :], strict=True)))
        return output, state.cache

    def record(rows: slice, before: State) -> _Stretch:
        is_all = rows.stop - rows.start == whole.shape[1]
        done = _Stretch(whole if is_all else whole[:, rows])

        def on_linear(linear: Any, x: mx.array) -> mx.array:
            if x is done.x and not is_all:  # read the weights once for all rows of the pass
                if (key := id(linear.args[0])) not in of_whole:
                    of_whole[key] = linear(whole)
                y = of_whole[key][:, rows]
            else:
                y = linear(x)
            done.products.append((linear, x, y))
            return y

        done.output, done.state = run(done.x, before, on_linear)
        return done

    def replay(done: _Stretch, before: State, n: int) -> State:
        """Return the state after `n` rows.

        Nothing reads the output, so MLX computes only the state.
        """
        known = {id(linear.args[0]): y for linear, _, y in done.products}

        def on_linear(linear: Any, x: mx.array) -> mx.array:
            y = known[id(linear.args[0])]
            # some layers work row by row
            has_all_rows = x.ndim == 3 and y.shape[1] == done.x.shape[1]
            return y[:, :n] if has_all_rows else linear(x)

        return run(done.x[:, :n], before, on_linear)[1]

    runs = []
    for layer, part in zip(stand_in.layers, _thread.now.parts, strict=True):
        state = layer.state
        after = {}
        for start, end in pairwise([0, *part.splits, len(part.positions)]):
            runs.append(record(slice(part.rows.start + start, part.rows.start + end), state))
            state = after[end] = runs[-1].state
        layer.update(after, partial(replay, runs[-1], layer.state))
    return runs[0].output if len(runs) == 1 else _joined(runs)


def _joined(runs: list[_Stretch]) -> mx.array:
    """Concatenate the outputs. If they come from a linear layer, run it once for all of them."""
    if all(run.products and run.products[-1][2] is run.output for run in runs):
        return runs[0].products[-1][0](
            mx.concatenate([run.products[-1][1] for run in runs], axis=1)
        )
    return mx.concatenate([run.output for run in runs], axis=1)


class StateFinder(caches.ArraysCache):
    """Finds a recurrent layer: the innermost module that is running whenever its state is set."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.running: list[nn.Module] | None = None  # the innermost first

    def __setitem__(self, index: int, value: Any) -> None:
        super().__setitem__(index, value)
        frame = inspect.currentframe()
        modules = []
        while frame := frame and frame.f_back:
            owner = frame.f_locals.get("self") if frame.f_code.co_name == "__call__" else None
            if isinstance(owner, nn.Module):
                modules.append(owner)
        earlier = modules if self.running is None else self.running
        self.running = [x for x in modules if any(x is other for other in earlier)]
