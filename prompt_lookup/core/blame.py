"""Distinguish a system failure, which gets one line, from a bug, which keeps its traceback."""

import re
from traceback import walk_tb

from prompt_lookup.checkout import TOP_LEVEL

USER_CODE = "user_drafter"  # the module name under which a drafter's file runs
_READERS_MODULES = {USER_CODE, "__main__", *TOP_LEVEL, *(f"prompt_lookup.{x}" for x in TOP_LEVEL)}
_MLX_MESSAGE = re.compile(r"\[[\w:]+\]|std::bad_alloc")  # such as "[metal::malloc] ..."


def is_system_failure(error: BaseException) -> bool:
    """Return True if memory ran out, MLX failed, or one of the package's system calls failed."""
    if isinstance(error, OSError):
        return error.errno is not None and not _raised_in_readers_code(error)
    is_from_mlx = type(error) is RuntimeError and _MLX_MESSAGE.match(str(error))
    return bool(is_from_mlx) or isinstance(error, MemoryError)


def is_readers_mistake(error: BaseException) -> bool:
    """Return True if the error comes from a file that readers edit, such as decoder.py."""
    return _raised_in_readers_code(error) and not is_system_failure(error)


def _raised_in_readers_code(error: BaseException) -> bool:
    """Decide by the innermost frame that belongs to this project, ignoring libraries below it."""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__)]
    for module in reversed(modules):
        if module in _READERS_MODULES:
            return True
        if module.startswith(("prompt_lookup.", "benchmarks.")):
            return False
    return False
