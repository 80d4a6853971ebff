"""Install hooks in a model only while one of our passes is built, and only for that thread.

Between passes the model is as its owner left it, so it can be trained, pickled or compiled.
"""

import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

Hook = Callable[..., Any]  # receives the original function, followed by its arguments

_one_at_a_time = threading.RLock()  # two models of a family share the functions of its file
_this_thread = threading.local()


def _run(hook: Hook, original: Callable[..., Any], *args: Any, **named: Any) -> Any:
    if vars(_this_thread).get("is_in_a_pass"):
        return hook(original, *args, **named)
    return original(*args, **named)


@cache
def _hooked(kind: type, hook: Hook) -> type:
    def call(self: nn.Module, *args: Any, **named: Any) -> Any:
        return _run(hook, partial(kind.__call__, self), *args, **named)

    return type(kind.__name__, (kind,), {"__call__": call, "__module__": kind.__module__})


def _no_dropout(call: Callable[..., Any], x: mx.array) -> mx.array:
    return x


class Swaps:
    """The hooks of one model. They hold only weak references to it."""

    def __init__(self, model: nn.Module) -> None:
        self._modules: list[tuple[weakref.ref[nn.Module], Hook]] = []
        self._functions: dict[tuple[str, Callable[..., Any]], Hook] = {}
        self._are_in_place = False
        for module in model.modules():
            if isinstance(module, nn.Dropout):  # in training mode, every pass would differ
                self.intercept(module, _no_dropout)

    def intercept(self, module: nn.Module, hook: Hook) -> None:
        if not any(known() is module and its is hook for known, its in self._modules):
            self._modules.append((weakref.ref(module), hook))

    def intercept_function(self, home: str, function: Callable[..., Any], hook: Hook) -> None:
        """Hook a function wherever the Python module named `home` has imported it."""
        self._functions[home, function] = hook

    @contextmanager
    def in_place(self) -> Iterator[None]:
        with _one_at_a_time, ExitStack() as undo:
            if not self._are_in_place:
                self._put_in(undo)
            yield

    def _put_in(self, undo: ExitStack) -> None:
        undo.callback(setattr, self, "_are_in_place", False)
        self._are_in_place = True
        undo.callback(setattr, _this_thread, "is_in_a_pass", False)
        _this_thread.is_in_a_pass = True
        for reference, hook in self._modules:
            if (module := reference()) is not None:
                kind: type = type(module)
                undo.callback(object.__setattr__, module, "__class__", kind)
                object.__setattr__(module, "__class__", _hooked(kind, hook))
        for (home, function), hook in self._functions.items():
            names = vars(sys.modules[home])
            if names.get(function.__name__) is function:
                undo.callback(names.update, {function.__name__: function})
                names[function.__name__] = partial(_run, hook, function)
