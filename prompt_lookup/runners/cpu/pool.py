"""Start the threads of kernels/threads.py, and stop them at exit."""

import atexit
from functools import cache
from threading import Thread
from typing import NamedTuple

from prompt_lookup.runners.cpu.compiled import aligned, run, task
from prompt_lookup.system.machine import threads


class Pool(NamedTuple):
    address: int
    size: int


@cache
def start_pool(size: int | None = None) -> Pool:
    size = size or threads()
    memory = aligned(128 * (8 + size))  # two cache lines for each field, and for each thread
    pool = Pool(memory.ctypes.data, size)
    set_up, live, stop = (task("threads", name) for name in ("set_up", "live", "stop"))

    def do(function: int, number: int = 0) -> None:
        run((memory,), (pool.address, function, 1, number))

    do(set_up, size)
    workers = [Thread(target=do, args=(live, me), daemon=True) for me in range(1, size)]
    for worker in workers:
        worker.start()

    @atexit.register
    def end() -> None:  # the threads must stop before their code is freed
        do(stop)
        for worker in workers:
            worker.join()

    return pool
