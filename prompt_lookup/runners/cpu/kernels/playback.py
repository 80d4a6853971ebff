"""Launch the kernels that ../tape.py has recorded, one after another."""

from typing import Any

from prompt_lookup.runners.cpu.formats import ARENA, CONSTANT, LAUNCH_WORDS, N_INPUTS
from prompt_lookup.runners.cpu.kernels.primitives import integers, stack
from prompt_lookup.runners.cpu.kernels.threads import share

_POOL, _N_LAUNCHES, _ROWS = range(ARENA + 1 + N_INPUTS, ARENA + 4 + N_INPUTS)
_FIRST_NUMBER = 8  # the index of the kernel's own numbers in a launch


def play(job: Any, item: int, thread: int) -> None:
    """Play a tape.

    The job holds the launches, the arena, the inputs and the numbers named above.
    """
    L = job[_ROWS]
    launched = integers(stack(LAUNCH_WORDS))
    for i in range(job[_N_LAUNCHES]):
        words = integers(job[1] + 8 * LAUNCH_WORDS * i)
        launched[0] = words[0]
        for array in range(3):
            source = words[2 + 2 * array]
            offset = words[3 + 2 * array]
            launched[1 + array] = offset if source == CONSTANT else job[source] + L * offset
        launched[4] = L
        for number in range(LAUNCH_WORDS - _FIRST_NUMBER):
            launched[5 + number] = words[_FIRST_NUMBER + number]
        share(job[_POOL], launched, -(-L // words[1]))
