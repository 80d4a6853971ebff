"""A thread pool that is fast enough to split a job of twenty microseconds.

A job is a list of integers: the address of a compiled function, followed by its arguments. The job
is divided into items. Each thread gets a run of consecutive items, so that it reads memory in
order, and steals from the other runs when its own is done. A late thread therefore delays no other.
An idle thread yields its core to other programs.

Numba's own thread pools either need OpenMP or TBB, or are too slow.
"""

from typing import Any

from numba import types

from prompt_lookup.runners.cpu.kernels.building import inner
from prompt_lookup.runners.cpu.kernels.primitives import (
    address,
    atomic_add,
    atomic_read,
    atomic_swap,
    run_task,
)

# The pool is a block of memory. These are byte offsets, far enough apart to share no cache line.
_LINE = 128
_SIZE, _BUSY, _JOB, _DONE, _SLEEPERS, _STOP, _SEMAPHORE, _RUNS = range(0, 8 * _LINE, _LINE)
_PATIENCE = 5000  # polls before a thread sleeps; enough to span the gap between passes

_yield = types.ExternalFunction("sched_yield", types.int32())
_sem_init = types.ExternalFunction("sem_init", types.int32(types.int64, types.int32, types.int32))
_sem_post = types.ExternalFunction("sem_post", types.int32(types.int64))
_sem_wait = types.ExternalFunction("sem_wait", types.int32(types.int64))


@inner
def _size(pool: int) -> int:
    return atomic_read(pool + _SIZE)


@inner
def _work(pool: int, me: int) -> int:
    """Run items until none is left.

    A run is one integer, with its end in the high 32 bits and its next item in the low 32.
    """
    size = _size(pool)
    done = 0
    for other in range(me, me + size):
        at = pool + _RUNS + _LINE * (other % size)
        run = atomic_read(at)
        while run & 0xFFFFFFFF < run >> 32:
            run = atomic_add(at, 1)
            # the job cannot end or change until this thread reports
            if run & 0xFFFFFFFF < run >> 32:
                run_task(atomic_read(pool + _JOB), run & 0xFFFFFFFF, me)
                done += 1
    if done:
        atomic_add(pool + _DONE, done)
    return done


@inner
def share(pool: int, job: Any, items: int) -> None:
    """Run a job on the pool, or on this thread alone if another decoder is using the pool."""
    if items < 2 or atomic_swap(pool + _BUSY, 1):
        for item in range(items):
            run_task(address(job), item, 0)
    else:
        size = _size(pool)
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


def set_up(job: Any, item: int, thread: int) -> None:
    pool = job[1]
    atomic_swap(pool + _SIZE, job[2])
    _sem_init(pool + _SEMAPHORE, 0, 0)


def live(job: Any, item: int, thread: int) -> None:
    """Run a worker thread's loop until the pool stops."""
    pool = job[1]
    me = job[2]
    idle = _PATIENCE
    while not atomic_read(pool + _STOP):
        idle = 0 if _work(pool, me) else idle + 1
        _yield()
        if idle > _PATIENCE:
            atomic_add(pool + _SLEEPERS, 1)
            _sem_wait(pool + _SEMAPHORE)
            idle = 0


def stop(job: Any, item: int, thread: int) -> None:
    pool = job[1]
    atomic_swap(pool + _STOP, 1)
    for _ in range(_size(pool)):
        _sem_post(pool + _SEMAPHORE)
