"""One layer's cache for one reply: keys and values, or a recurrent state.

As in model.py, a pass has no lasting effect until `keep` commits some of its rows.
"""

from collections.abc import Callable, Sequence
from copy import copy

import mlx.core as mx

_GROWTH = 256  # a full-attention buffer grows by this many rows
_MOST_SPARE = 48  # a layer with a wide sliding window can rewind this far without a checkpoint
State = list[mx.array | None]


class KeyLayer:
    """Keys and values, of the shape (1, H, rows, D). With a `window`, the oldest rows are dropped.

    The rows are stored in position order, starting at `_first`, because a ring buffer could not be
    rewound.
    """

    def __init__(self, window: int | None) -> None:
        self.window = window
        self.length = 0  # the number of committed tokens
        self.reserved = 0
        self.held: int | None = None  # the cache must stay able to rewind to this length
        self._first = 0
        self._buffers: list[mx.array] = []
        self._fresh: list[mx.array] = []  # the last pass's rows
        self._move: tuple[int, list[int], list[mx.array]] | None = None
        # The window before each checkpoint. It is copied out only when the buffers drop it.
        self._saved: dict[int, list[mx.array] | None] = {}

    def oldest_seen(self, length: int) -> int:
        """Return the first position that the token at position `length` attends to."""
        return max(length - self.window + 1, 0) if self.window else 0

    def update(self, keys: mx.array, values: mx.array) -> list[mx.array]:
        """Write a pass's rows, and return them together with the earlier rows that they may attend
        to.
        """
        self._close_gaps()
        end = self.length + keys.shape[2]
        self._fresh = [keys, values]
        if not self._buffers or end > self._first + self._buffers[0].shape[2]:
            self._move_to_new_buffers(end, like=self._fresh)
        for buffer, fresh in zip(self._buffers, self._fresh, strict=True):
            buffer[:, :, self.length - self._first : end - self._first] = fresh
        return self.rows(self.oldest_seen(self.length), end)

    def rows(self, start: int, end: int) -> list[mx.array]:
        self._close_gaps()
        return [x[:, :, start - self._first : end - self._first] for x in self._buffers]

    def _move_to_new_buffers(self, end: int, like: list[mx.array]) -> None:
        """Make room up to position `end`, and drop the rows that have left the window."""
        first = self._first
        if self.window:
            spare = max(self.window // 8, 8)
            back_to = self.length - min(spare, _MOST_SPARE)
            first = max(first, self.oldest_seen(min(back_to, self.held or back_to)))
            size = max(end, self.length + spare) - first
        else:
            size = (max(end, self.reserved) // _GROWTH + 1) * _GROWTH
        for place, saved in self._saved.items():
            if saved is None and self.oldest_seen(place) < first:
                self._saved[place] = [mx.contiguous(x) for x in self.checkpoint(place)]

        buffers = [mx.zeros((*x.shape[:2], size, x.shape[3]), x.dtype) for x in like]
        for new, old in zip(buffers, self.rows(first, self.length), strict=False):
            new[:, :, : self.length - first] = old
        self._buffers = buffers
        self._first = first

    def keep(self, rows: Sequence[int]) -> None:
        if rows[-1] != len(rows) - 1:  # a path through a tree has gaps
            self._move = self.length - self._first, list(rows), self._fresh
        self._fresh = []
        self.length += len(rows)

    def _close_gaps(self) -> None:
        """Move the kept rows of a tree together.

        This is deferred until the buffers are used, so that the next pass can start sooner.
        """
        if self._move:
            (start, rows, fresh) = self._move
            self._move = None
            for buffer, written in zip(self._buffers, fresh, strict=False):
                buffer[:, :, start : start + len(rows)] = mx.take(written, mx.array(rows), axis=2)

    def shrink(self) -> None:
        """Release the extra memory that a sliding-window layer used for a chunk of a prompt."""
        if self.window and self._buffers:
            self._move_to_new_buffers(self.length, like=self._buffers)

    def can_reach(self, length: int) -> bool:
        return length in self._saved or self.oldest_seen(length) >= self._first

    def go_back(self, length: int) -> None:
        if self.oldest_seen(length) < self._first:
            self.resume(length, self.checkpoint(length) if length else [])
        self.length = length

    def save(self, length: int) -> None:
        if self.window:
            self._saved.setdefault(length, None)

    def forget(self, length: int) -> None:
        self._saved.pop(length, None)

    def checkpoint(self, length: int) -> list[mx.array]:
        return self._saved.get(length) or self.rows(self.oldest_seen(length), length)

    def resume(self, length: int, checkpoint: list[mx.array]) -> None:
        self._move = None
        # new handles, since the buffers are assigned into
        self._buffers = [x[...] for x in checkpoint]
        self._first = self.oldest_seen(length)
        self.length = length

    def copy(self) -> "KeyLayer":
        """Return a copy that shares this layer's memory until `compact` or the next pass."""
        twin = copy(self)
        vars(twin).update(_buffers=[x[...] for x in self._buffers], _saved=dict(self._saved))
        return twin

    def compact(self) -> None:
        if self._buffers:
            self._move_to_new_buffers(self.length, like=self._buffers)

    @property
    def arrays(self) -> list[mx.array]:
        return self._buffers + [x for saved in self._saved.values() for x in saved or ()]


class StateLayer:
    """A recurrent state. It cannot be trimmed, so it is recomputed after a rejection.

    The replay starts from the state before the pass, and reads no weight matrix. See hooks.py.
    """

    def __init__(self, size: int, state: State | None = None) -> None:
        self.size = size
        self.length = 0
        self.held: int | None = None
        self._state: State = state or [None] * size
        self._owed: Callable[[], State] | None = None  # computes the state, if it is out of date
        self._saved: dict[int, State] = {}
        self._trail: dict[int, State] = {}  # the state after each pass, back to `held`
        # For the last pass: the saved states by number of rows, and a function that computes the
        # state after any other number of rows.
        self._after: dict[int, State] = {}
        self._replay: Callable[[int], State] | None = None

    @property
    def state(self) -> State:
        """The current state.

        A replay is deferred until here, so that it overlaps the device's work.
        """
        if self._owed:
            self._state = self._owed()
            self._owed = None
        return self._state

    def update(self, after: dict[int, State], replay: Callable[[int], State]) -> None:
        self._after = after
        self._replay = replay

    def after(self, n: int) -> State:
        """Return the state after the first `n` rows of a pass that has not been kept yet."""
        if n in self._after:
            return self._after[n]
        return self._replay(n) if n and self._replay else self.state

    def keep(self, rows: Sequence[int]) -> None:
        replay = self._replay
        n = len(rows)
        if self.held is not None:
            self._trail[self.length] = self.state
            self._trail |= {self.length + k: state for k, state in self._after.items() if k < n}
            needless = [length for length in self._trail if length <= self.held]
            needless = sorted(needless)[:-1]
            self._trail = {k: state for k, state in self._trail.items() if k not in needless}
        if n in self._after:
            self._state = self._after[n]
        elif replay:
            self._owed = lambda: replay(n)
        self._after = {self.length + k: state for k, state in self._after.items() if k < n}
        self._replay = None
        self.length += n

    def shrink(self) -> None:
        """Copy the state, which may be a slice that keeps a whole chunk's activations in memory."""
        self._after = {}
        self._state = _compact(self.state)

    def can_reach(self, length: int) -> bool:
        return length in (0, self.length) or length in self._saved or length in self._trail

    def places(self) -> list[int]:
        return list(self._trail)

    def go_back(self, length: int) -> None:
        if length != self.length:
            self._state = self._saved.get(length) or self._trail.get(length) or [None] * self.size
            self._owed = None
        self._trail = {k: state for k, state in self._trail.items() if k < length}
        self.length = length

    def save(self, length: int) -> None:
        """Save a checkpoint at the current length, or where the last pass was split."""
        self._saved[length] = _compact(self.state if length == self.length else self._after[length])

    def forget(self, length: int) -> None:
        self._saved.pop(length, None)

    def checkpoint(self, length: int) -> list[mx.array]:
        """Return a saved state as arrays.

        A part that the layer does not use becomes one boolean.
        """
        return [mx.array(False) if x is None else x for x in self._saved[length]]

    def resume(self, length: int, checkpoint: list[mx.array]) -> None:
        self._state = [None if x.dtype == mx.bool_ and not x.ndim else x for x in checkpoint]
        self.length = length

    def copy(self) -> "StateLayer":
        self._state = self.state
        twin = copy(self)
        vars(twin).update(_saved=dict(self._saved), _trail=dict(self._trail))
        return twin

    def compact(self) -> None:
        """Do nothing. A state is never changed in place, so a copy may keep sharing it."""

    @property
    def arrays(self) -> list[mx.array]:
        states = self._state, *self._saved.values(), *self._trail.values()
        return [x for state in states for x in state if x is not None]


def _compact(state: State) -> State:
    return [x if x is None else mx.contiguous(x) for x in state]
