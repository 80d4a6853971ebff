"""Broadcast messages from rank 0 with MLX's `all_sum`, to which the other ranks add zeros."""

import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from math import inf
from threading import RLock, Thread
from time import monotonic, sleep
from typing import Any, NoReturn

import mlx.core as mx
import numpy as np

from prompt_lookup.core.errors import InputError

PATIENCE = 20.0  # seconds of silence after which a rank is considered lost
_START = 120.0  # seconds to wait for the other ranks to start
_BLOCK = 2048  # bytes; a message of up to this size takes one exchange
_IDLE = 0.5  # after this many seconds with no message, rank 0 tells the others to sleep
_POLL_INTERVAL = 0.05


class Link:
    """The connection between the ranks.

    `on_lost(reason)` is called, on any thread, when the ranks cannot continue. It must not return.
    """

    def __init__(self, on_lost: Callable[[str], NoReturn]) -> None:
        self._on_lost = on_lost
        self._lock = RLock()
        self._deadline = monotonic() + _START
        self._last_used = monotonic()
        self._is_open = self._is_in_step = True
        Thread(target=self._watch, daemon=True).start()
        try:
            self.group = mx.distributed.init()
        except (RuntimeError, ValueError) as error:
            raise InputError(f"cannot reach the other ranks ({error}); check the hosts") from None
        finally:
            self._deadline = inf
        self.rank = self.group.rank()
        self.size = self.group.size()
        if self.size == 1:
            raise InputError("--distributed found no other rank; start main.py with mlx.launch")
        if self.rank == 0:
            Thread(target=self._send_heartbeats, daemon=True).start()

    def held(self) -> AbstractContextManager[Any]:
        """Return a context in which no other thread can send."""
        return self._lock

    @contextmanager
    def in_step(self, extra_seconds: float = 0.0) -> Iterator[None]:
        """Enclose work that all ranks do together.

        If one rank abandons it, the link is unusable.
        """
        with self._lock:
            if not self._is_in_step:
                self._on_lost("a pass was interrupted")
            outer = self._deadline
            self._deadline = monotonic() + PATIENCE + extra_seconds
            try:
                yield
            except BaseException as error:
                self._is_in_step = False
                if isinstance(error, Exception):
                    self._on_lost(str(error))
                raise
            finally:
                self._deadline = outer
                self._last_used = monotonic()

    def send(self, message: dict[str, Any]) -> None:
        with self.in_step():
            data = json.dumps(message, separators=(",", ":")).encode()
            data = len(data).to_bytes(4, "little") + data
            self._sum(data[:_BLOCK].ljust(_BLOCK))
            if len(data) > _BLOCK:
                self._sum(data[_BLOCK:])

    def receive(self) -> dict[str, Any]:
        while True:
            with self.in_step():
                data = self._sum(bytes(_BLOCK))
                end = 4 + int.from_bytes(data[:4], "little")
                if end > _BLOCK:
                    data += self._sum(bytes(end - _BLOCK))
            if message := json.loads(data[4:end]):
                return message
            sleep(_POLL_INTERVAL)

    def gather(self, text: str) -> list[str]:
        """Return the text of every rank. There is no timeout, since a rank may be downloading."""
        with self.in_step(inf):
            own = np.frombuffer(text.encode(errors="replace")[:_BLOCK].ljust(_BLOCK), np.uint8)
            every = mx.distributed.all_gather(mx.array(own)[None], group=self.group, stream=mx.cpu)
            mx.eval(every)
        return [row.tobytes().decode(errors="replace").rstrip() for row in np.array(every)]

    def close(self, status: int) -> None:
        """Tell the other ranks to exit with this status."""
        with self._lock:
            if self._is_open and self._is_in_step:
                self.send({"exit": status})
            self._is_open = False

    def _sum(self, data: bytes) -> bytes:
        own = mx.array(np.frombuffer(data, np.uint8))
        mx.eval(total := mx.distributed.all_sum(own, group=self.group, stream=mx.cpu))
        return np.array(total).tobytes()

    def _send_heartbeats(self) -> None:
        """Send empty messages while there is no work.

        MLX waits by spinning, so each idle rank would otherwise keep a core busy. The messages also
        reveal a rank that has died.
        """
        while True:
            sleep(_POLL_INTERVAL)
            with self._lock:
                if not (self._is_open and self._is_in_step):
                    return
                if monotonic() > (since := self._last_used) + _IDLE:
                    self.send({})
                    self._last_used = since

    def _watch(self) -> None:
        """Enforce the deadline: unlike a dead process, a lost connection closes no socket."""
        while monotonic() < self._deadline:
            sleep(0.5)
        self._on_lost("it did not answer in time")
