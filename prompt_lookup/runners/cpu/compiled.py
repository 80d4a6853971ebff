"""Compile the tasks in kernels/ once, store them in the user's cache folder, and run them.

Numba is slow to import, so it is used only to compile. The stored object code is loaded by LLVM.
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
# the engines own the loaded code, so they must stay alive
_engines: list[binding.ExecutionEngine] = []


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
    """Return the address of the task `name` in a file of kernels/, compiling it if needed.

    If there is a `variant`, the task is the function that `name(*variant)` returns.
    """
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
    """The PyMethodDef structure of Python's stable ABI."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


# `run(arrays, (pool, task, items, *numbers))` runs a job with the GIL released. The task finds the
# address of each array in the job, starting at job[1], followed by the numbers.
_run = _Method(b"run", task("calling", "run"), _FAST_CALL, None)
_built_in = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
run: Callable[[tuple[np.ndarray, ...], tuple[int, ...]], None]
run = _built_in(("PyCFunction_NewEx", ctypes.pythonapi))(ctypes.addressof(_run), None, None)


def aligned(size: int) -> np.ndarray:
    """Return zeroed bytes that start on a cache line, so that no vector load spans two lines."""
    block = np.zeros(size + 64, np.uint8)
    return block[-block.ctypes.data % 64 :][:size]
