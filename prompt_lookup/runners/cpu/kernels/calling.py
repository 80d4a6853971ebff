"""The entry point from Python into the kernels. It avoids the microseconds of a ctypes call."""

from typing import Any

from numba import types

from prompt_lookup.runners.cpu.kernels.primitives import address, integers, stack
from prompt_lookup.runners.cpu.kernels.threads import share

_VIEW = 80  # bytes in a Py_buffer, whose first field is the address of the data
_int = types.int64  # also used for pointers
# These are all in Python's stable ABI.
_length = types.ExternalFunction("PyTuple_Size", _int(_int))
_item = types.ExternalFunction("PyTuple_GetItem", _int(_int, _int))
_as_integer = types.ExternalFunction("PyLong_AsLongLong", _int(_int))
_get_view = types.ExternalFunction("PyObject_GetBuffer", types.int32(_int, _int, types.int32))
_release_view = types.ExternalFunction("PyBuffer_Release", types.void(_int))
_hold = types.ExternalFunction("Py_IncRef", types.void(_int))
_error = types.ExternalFunction("PyErr_Occurred", _int())
_release_lock = types.ExternalFunction("PyEval_SaveThread", _int())
_take_lock = types.ExternalFunction("PyEval_RestoreThread", types.void(_int))


def run(none: Any, arguments: int, _: int) -> int:
    """Implement compiled.py's `run` as a Python built-in.

    A non-contiguous array raises an error.
    """
    arrays = integers(arguments)[0]
    numbers = integers(arguments)[1]
    n_arrays = _length(arrays)
    n_numbers = _length(numbers)
    views = stack(n_arrays * _VIEW // 8)
    job = integers(stack(n_arrays + n_numbers))
    pool = _as_integer(_item(numbers, 0))
    job[0] = _as_integer(_item(numbers, 1))
    items = _as_integer(_item(numbers, 2))
    for i in range(3, n_numbers):
        job[n_arrays + i - 2] = _as_integer(_item(numbers, i))
    n_views = 0
    while n_views < n_arrays and not _get_view(_item(arrays, n_views), views + n_views * _VIEW, 0):
        job[1 + n_views] = integers(views + n_views * _VIEW)[0]
        n_views += 1
    if not _error():
        this_thread = _release_lock()
        share(pool, job, items)
        _take_lock(this_thread)
    for i in range(n_views):
        _release_view(views + i * _VIEW)
    if _error():
        return 0
    _hold(address(none))
    return address(none)
