"""Run the tasks of kernels/. Each is compiled once, and kept in the user's cache folder.

Numba is slow to import, so it only compiles. What is kept is object code, which LLVM loads.
"""

import ctypes
import logging
from collections.abc import Callable
from functools import cache
from importlib import import_module
from pathlib import Path

import llvmlite
import numpy as np
from llvmlite import binding

from prompt_lookup.runners.cpu.formats import ARM, CPU
from prompt_lookup.system.cache_folder import cache_path, code_in, fetch, store

KERNELS = cache_path("kernels", llvmlite.__version__, CPU, *code_in(Path(__file__).parent))
_SYMBOL = "task"
_FAST_CALL = 0x80  # METH_FASTCALL
_engines: list[binding.ExecutionEngine] = []  # they own the code


def _machine() -> binding.TargetMachine:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine(*CPU, opt=3, reloc="default" if ARM else "static", jit=True)


@cache
def _announce() -> None:
    logging.getLogger(__name__).info("Compiling the CPU kernels, which is done only once.")


@cache
def task(file: str, name: str, *variant: object) -> int:
    """The address of the function `name` in that file of kernels/, or of `name(*variant)`."""
    path = KERNELS / "-".join([file, name, *map(str, variant)])
    if not (code := fetch(path)):
        _announce()
        from prompt_lookup.runners.cpu.kernels.building import object_code

        function = getattr(import_module(f"{__package__}.kernels.{file}"), name)
        code = object_code(function(*variant) if variant else function, _SYMBOL, _machine())
        store(path, code)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _machine())
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    _engines.append(engine)
    return engine.get_function_address(_SYMBOL)


class _Method(ctypes.Structure):
    """A PyMethodDef, of Python's stable ABI."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


# run(arrays, (pool, task, items, *numbers)) does a job, without the interpreter's lock. The task
# finds in it the address of each array, from job[1] on, and then the numbers.
_run = _Method(b"run", task("calling", "run"), _FAST_CALL, None)
_built_in = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
run: Callable[[tuple[np.ndarray, ...], tuple[int, ...]], None]
run = _built_in(("PyCFunction_NewEx", ctypes.pythonapi))(ctypes.addressof(_run), None, None)


def aligned(size: int) -> np.ndarray:
    """Zeroed bytes that begin a cache line, so that no load straddles two."""
    block = np.zeros(size + 64, np.uint8)
    return block[-block.ctypes.data % 64 :][:size]
