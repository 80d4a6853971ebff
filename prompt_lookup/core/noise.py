"""The random numbers for sampling: one for each token of the vocabulary, at each position.

They depend on nothing but the seed and the position. So another thread can draw them while the
device works, and the numbers of a rejected row are reused in the next pass.
"""

from concurrent.futures import Future
from functools import cache
from queue import SimpleQueue
from threading import Lock, Thread

import numpy as np

_MOST_KEPT = 96  # cached positions; each takes 4 bytes per token of the vocabulary
_SMALL_VOCABULARY = 4096  # up to this size, drawing is faster than handing off to a thread
_Key = tuple[int, int, int]  # seed, position, size of the vocabulary

_lock = Lock()
_kept: dict[_Key, Future[np.ndarray]] = {}  # the oldest first


def _draw(seed: int, position: int, size: int) -> np.ndarray:
    waits = np.random.default_rng([seed, position]).standard_exponential(size).astype(np.float32)
    return np.negative(np.log(waits, out=waits), out=waits)  # the Gumbel distribution


def _keep(key: _Key, future: Future[np.ndarray]) -> None:
    with _lock:
        _kept[key] = future
        if len(_kept) > _MOST_KEPT:
            _kept.pop(next(iter(_kept))).cancel()


@cache
def _orders() -> SimpleQueue[tuple[_Key, Future[np.ndarray]]]:
    """Start the worker threads, and return their queue.

    They are plain daemon threads, because Ctrl-C during an executor's `submit` can hang the exit.
    """
    orders: SimpleQueue[tuple[_Key, Future[np.ndarray]]] = SimpleQueue()

    def work() -> None:
        while True:
            key, future = orders.get()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(_draw(*key))
                except Exception as error:
                    future.set_exception(error)

    for _ in range(2):
        Thread(target=work, name="noise", daemon=True).start()
    return orders


def draw_ahead(seed: int, positions: range, size: int) -> None:
    for position in positions[: _MOST_KEPT // 3] if size > _SMALL_VOCABULARY else ():
        if (key := (seed, position, size)) not in _kept:
            _keep(key, future := Future[np.ndarray]())
            _orders().put((key, future))


def at(seed: int, position: int, size: int) -> np.ndarray:
    """Return the noise for one position. The array is shared, so do not modify it."""
    future = _kept.get((seed, position, size))
    # No thread has started on it, so drawing it here is faster.
    if future is None or future.cancel():
        future = Future()
        future.set_result(_draw(seed, position, size))
        _keep((seed, position, size), future)
    return future.result()
