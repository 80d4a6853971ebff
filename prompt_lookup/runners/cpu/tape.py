"""Launch a kernel on some rows, or record the launch on a tape so that it can be played later.

In a small model, Python takes about as long to launch a layer's kernels as they take to run. So
each layer is called once with placeholders for its rows. Playing the tape then launches the same
kernels on the same numbers, for any number of rows, without returning to Python between them.
"""

from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

import numpy as np

from prompt_lookup.runners.cpu.compiled import run, task
from prompt_lookup.runners.cpu.formats import ARENA, CONSTANT, LAUNCH_WORDS
from prompt_lookup.runners.cpu.pool import Pool

_ROWS_IN_AN_ITEM = 16  # fewer rows are not worth another thread
_PLAY = task("playback", "play")


class Kernel(NamedTuple):
    """A task whose job holds x, an operand, the output, the number of rows, and `numbers`."""

    pool: int
    task: int
    rows_in_an_item: int
    numbers: tuple[int, ...]


def row_kernel(pool: Pool, name: str, shape: tuple[int, ...]) -> Kernel:
    """Return a kernel from kernels/rows.py, for an input of the shape (L, D) or (L, H, D)."""
    numbers = prod(shape[1:-1]), shape[-1], _ROWS_IN_AN_ITEM
    return Kernel(pool.address, task("rows", name), _ROWS_IN_AN_ITEM, numbers)


@dataclass(frozen=True)
class Placeholder:
    """Represents a float32 array while a tape is recorded. Its shape is that of one row."""

    tape: "Tape"
    source: int  # ARENA, or the position of an input of the tape
    offset: int  # in the arena, in values for each row
    shape: tuple[int, ...]
    dtype = np.dtype(np.float32)

    def astype(self, dtype: np.dtype) -> "Placeholder":
        """Do nothing.

        A LoRA layer casts its output to its input's type, and all rows are float32.
        """
        return self

    def __len__(self) -> int:
        return 1

    def reshape(self, shape: tuple[int, ...]) -> "Placeholder":
        return replace(self, shape=np.empty(self.shape).reshape(shape).shape)

    def __add__(self, other: "Placeholder | np.ndarray") -> "Placeholder":
        name = "add" if isinstance(other, Placeholder) else "add_bias"
        return launch(row_kernel(self.tape.pool, name, self.shape), self, other, self.shape[1:])

    def within(self, arena: np.ndarray, L: int) -> np.ndarray:
        """Return this placeholder's real array, after the tape has been played on `L` rows."""
        return np.ndarray((L, *self.shape[1:]), np.float32, arena, 4 * L * self.offset)


def empty_rows(like: Any, shape: tuple[int, ...]) -> Any:
    """Allocate rows of this shape, one for each row of the array or placeholder `like`."""
    if isinstance(like, Placeholder):
        return like.tape.allocate(shape)
    return np.empty((len(like), *shape), np.float32)


def launch(kernel: Kernel, x: Any, operand: Any, shape: tuple[int, ...]) -> Any:
    """Run or record the kernel, and return its output, whose rows have this shape."""
    y = empty_rows(x, shape)
    if isinstance(x, Placeholder):
        x.tape.record(kernel, x, operand, y)
    else:
        items = -(-len(x) // kernel.rows_in_an_item)
        run((x, operand, y), (kernel.pool, kernel.task, items, len(x), *kernel.numbers))
    return y


class Tape:
    """Recorded kernel launches. Their outputs all lie in one arena, which the caller provides."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.width = 0  # the arena's size, in values for each row
        self._launches: list[list[int]] = []
        # kept alive, since launches hold only their addresses
        self._constants: list[np.ndarray] = []

    def input(self, position: int, shape: tuple[int, ...]) -> Placeholder:
        """Return a placeholder for one of the arrays that `play` is given, counted from 0."""
        return Placeholder(self, ARENA + 1 + position, 0, (1, *shape))

    def allocate(self, shape: tuple[int, ...]) -> Placeholder:
        offset = self.width
        self.width += -(-prod(shape) // 16) * 16  # whole cache lines
        return Placeholder(self, ARENA, offset, (1, *shape))

    def record(self, kernel: Kernel, *arrays: Placeholder | np.ndarray) -> None:
        words = [kernel.task, kernel.rows_in_an_item]
        for array in arrays:
            if isinstance(array, Placeholder):
                words += array.source, 4 * array.offset
            else:
                words += CONSTANT, array.ctypes.data
                self._constants.append(array)
        words += kernel.numbers
        self._launches.append(words + [0] * (LAUNCH_WORDS - len(words)))

    def cut(self) -> np.ndarray:
        """Return what has been recorded since the last cut, for `play`."""
        launches = np.array(self._launches, np.int64)
        self._launches = []
        return launches

    def play(self, launches: np.ndarray, arena: np.ndarray, inputs: tuple[Any, ...]) -> None:
        """Play the launches.

        `inputs` must hold `N_INPUTS` arrays, and the length of the first gives the number of rows.
        """
        pool = self.pool.address
        run((launches, arena, *inputs), (pool, _PLAY, 1, pool, len(launches), len(inputs[0])))
