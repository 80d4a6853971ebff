"""Compile a task to object code that runs without Numba's runtime."""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import binding

_ARGUMENTS = "(CPointer(int64), int64, int64)"  # a job's numbers, the item, and the thread
_OPTIONS = {"error_model": "numpy"}  # checks for division by zero would prevent vectorization

inner = numba.njit(**_OPTIONS)  # the decorator for functions that tasks call


def object_code(function: Callable[..., Any], name: str, machine: binding.TargetMachine) -> bytes:
    """Return object code that exports the function as `name`.

    The function must not raise an exception or allocate an array.
    """
    result = "int64" if function.__annotations__["return"] is int else "void"
    compiled = numba.cfunc(result + _ARGUMENTS, **_OPTIONS)(function)
    module = binding.parse_assembly(compiled.inspect_llvm())
    module.get_function(compiled.native_name).name = name
    # Numba's wrapper calls its runtime only to report an exception, which never happens.
    wanted = [x.name for x in module.functions if x.is_declaration]
    of_numba = [x for x in wanted if x.startswith(("numba_", "NRT_"))]
    stubs = [f"define void @{x}() {{ unreachable }}" for x in of_numba]
    module.link_in(binding.parse_assembly("\n".join(stubs)))
    return machine.emit_object(module)
