"""A pool of threads that can share out a job of twenty microseconds.

A job is a list of integers: the address of a compiled function, and then its arguments. The job
is cut into items. Each thread gets a run of neighbouring items, so that it reads memory in order,
and helps with the other runs when its own is done. So a thread that is late holds nobody up. An
idle thread gives up its core to other programs.

Numba's own pools need OpenMP or TBB, or are too slow.
"""

import atexit
from functools import cache
from threading import Thread

import numpy as np
from numba import types

from prompt_lookup.runners.cpu.compiled import inner, kernel
from prompt_lookup.runners.cpu.primitives import (
    address,
    atomic_add,
    atomic_read,
    atomic_swap,
    hold,
    run_task,
)
from prompt_lookup.system.machine import threads

# The pool is a block of memory. These are byte offsets, far enough apart to share no cache line.
_LINE = 128
_SIZE, _BUSY, _JOB, _DONE, _SLEEPERS, _STOP, _SEMAPHORE, _RUNS = range(0, 8 * _LINE, _LINE)
_PATIENCE = 5000  # looks at the runs before a thread sleeps; enough to span the gap between passes

_yield = types.ExternalFunction("sched_yield", types.int32())
_sem_init = types.ExternalFunction("sem_init", types.int32(types.int64, types.int32, types.int32))
_sem_post = types.ExternalFunction("sem_post", types.int32(types.int64))
_sem_wait = types.ExternalFunction("sem_wait", types.int32(types.int64))


@inner
def pool_size(pool: int) -> int:
    return atomic_read(pool + _SIZE)


@inner
def _work(pool: int, me: int) -> int:
    """Do items until none is left. A run is one number: its end, above its next item."""
    size = pool_size(pool)
    done = 0
    for other in range(me, me + size):
        at = pool + _RUNS + _LINE * (other % size)
        run = atomic_read(at)
        while run & 0xFFFFFFFF < run >> 32:
            run = atomic_add(at, 1)
            if run & 0xFFFFFFFF < run >> 32:  # the job cannot end, or change, until we report
                run_task(atomic_read(pool + _JOB), run & 0xFFFFFFFF, me)
                done += 1
    if done:
        atomic_add(pool + _DONE, done)
    return done


@inner
def share(pool: int, job: np.ndarray, items: int) -> None:
    """Do a job. If another decoder has the pool just now, do it alone."""
    if items < 2 or atomic_swap(pool + _BUSY, 1):
        for item in range(items):
            run_task(address(job), item, 0)
    else:
        size = pool_size(pool)
        atomic_swap(pool + _JOB, address(job))
        atomic_swap(pool + _DONE, 0)
        for t in range(size):
            run = (items * (t + 1) // size) << 32 | items * t // size
            atomic_swap(pool + _RUNS + _LINE * t, run)
        for _ in range(atomic_swap(pool + _SLEEPERS, 0)):
            _sem_post(pool + _SEMAPHORE)
        _work(pool, 0)
        while atomic_read(pool + _DONE) < items:
            _yield()
        atomic_swap(pool + _BUSY, 0)
    hold(job)


@kernel("void(int64, int64)")
def _live(pool: int, me: int) -> None:
    """A worker's loop. With `me` as 0, it instead sets the pool up, or wakes it to stop."""
    if me == 0 and not atomic_read(pool + _STOP):
        _sem_init(pool + _SEMAPHORE, 0, 0)
    elif me == 0:
        for _ in range(pool_size(pool)):
            _sem_post(pool + _SEMAPHORE)
    idle = 0
    while me and not atomic_read(pool + _STOP):
        idle = 0 if _work(pool, me) else idle + 1
        _yield()
        if idle > _PATIENCE:
            atomic_add(pool + _SLEEPERS, 1)
            _sem_wait(pool + _SEMAPHORE)
            idle = 0


@cache
def start_pool(size: int | None = None) -> int:
    """The address of the process's pool."""
    size = size or threads()
    memory = np.zeros((_RUNS + _LINE * size) // 8, np.int64)
    pool = memory.ctypes.data
    memory[_SIZE // 8] = size
    _live(pool, 0)
    workers = [Thread(target=_live, args=(pool, me), daemon=True) for me in range(1, size)]
    for worker in workers:
        worker.start()

    @atexit.register
    def stop() -> None:  # before the code that they run is freed
        memory[_STOP // 8] = 1
        _live(pool, 0)
        for worker in workers:
            worker.join()

    return pool
