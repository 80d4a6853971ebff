"""Handle Ctrl-C and the signals that end a command, without losing finished work.

Every signal raises KeyboardInterrupt. A chat continues after Ctrl-C, but not after the other
signals.
"""

import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

ALL = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT


class _State:
    ending: int | None = None  # the number of a received signal other than Ctrl-C
    pending = False  # a signal has been received, and waits for `check`
    may_wait: Callable[[], bool] | None = None
    is_held = False


_state = _State()


def _on_signal(number: int, frame: object) -> None:
    if number != signal.SIGINT:
        _state.ending = number
    may_wait = not _state.pending and _state.may_wait and _state.may_wait()
    if not (may_wait or _state.is_held):
        raise KeyboardInterrupt
    _state.pending = True


@contextmanager
def handled_by(handler: Callable[..., None] | signal.Handlers = _on_signal) -> Iterator[None]:
    """Install a handler for the signals.

    A signal that is ignored, as under nohup, stays ignored.
    """
    _state.ending = None
    with ExitStack() as stack:
        for number in ALL:
            if signal.getsignal(number) != signal.SIG_IGN:
                stack.callback(signal.signal, number, signal.signal(number, handler))
        yield


@contextmanager
def deferred(may_wait: Callable[[], bool] = lambda: True) -> Iterator[None]:
    """Within this block, a first signal takes effect only at `check`.

    A second takes effect at once.
    """
    outer = _state.may_wait
    _state.may_wait = may_wait
    try:
        yield
    finally:
        _state.may_wait = outer
        _state.pending = False


@contextmanager
def held() -> Iterator[None]:
    """Like `deferred`, but any number of signals wait, and take effect when the block ends."""
    _state.is_held = True
    try:
        with deferred():
            yield
            _state.is_held = False
            check()
    finally:
        _state.is_held = False


def check() -> None:
    if _state.pending or _state.ending:
        raise KeyboardInterrupt


def ending_status() -> int | None:
    """Return the shell's exit status for a received signal other than Ctrl-C, or None."""
    return _state.ending and 128 + _state.ending
