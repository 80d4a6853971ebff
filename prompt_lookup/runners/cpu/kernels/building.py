"""Compile a task to object code that needs nothing of Numba's to run."""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import binding

_ARGUMENTS = "(CPointer(int64), int64, int64)"  # a job's numbers, the item, and the thread
_OPTIONS = {"error_model": "numpy"}  # no check for division by zero, which would stop vectorising

inner = numba.njit(**_OPTIONS)  # for what tasks call


def object_code(function: Callable[..., Any], name: str, machine: binding.TargetMachine) -> bytes:
    """In which the function has this `name`. It must not raise, or make an array."""
    result = "int64" if function.__annotations__["return"] is int else "void"
    compiled = numba.cfunc(result + _ARGUMENTS, **_OPTIONS)(function)
    module = binding.parse_assembly(compiled.inspect_llvm())
    module.get_function(compiled.native_name).name = name
    # Numba's wrapper calls its runtime to report an exception, and there never is one.
    wanted = [x.name for x in module.functions if x.is_declaration]
    of_numba = [x for x in wanted if x.startswith(("numba_", "NRT_"))]
    stubs = [f"define void @{x}() {{ unreachable }}" for x in of_numba]
    module.link_in(binding.parse_assembly("\n".join(stubs)))
    return machine.emit_object(module)
