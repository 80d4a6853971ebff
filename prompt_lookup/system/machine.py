"""Describe this machine, for JSON output and for keeping different machines' timings apart."""

import os
import platform
import re
from pathlib import Path
from typing import Any

import mlx.core as mx

from prompt_lookup import __version__


def has_gpu() -> bool:
    return mx.default_device() == mx.gpu


def threads() -> int:
    """Return the number of CPU threads: the cores available, unless an environment variable sets
    it.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    asked = os.environ.get("NUMBA_NUM_THREADS") or os.environ.get("OMP_NUM_THREADS") or ""
    return int(asked) if asked.isdecimal() and int(asked) else cores or 1


def hardware() -> dict[str, Any]:
    cpu = platform.processor() or platform.machine()
    if (info := Path("/proc/cpuinfo")).exists():
        found = dict(re.findall(r"(?m)^(model name|cpu family|model)\s*: (.*)", info.read_text()))
        if len(found) == 3:  # a virtual machine's name often leaves out the generation
            cpu = "{model name} (family {cpu family}, model {model})".format_map(found)
    gpu = mx.device_info().get("device_name") if has_gpu() else None
    return {"system": platform.system(), "cpu": cpu, "threads": threads(), "gpu": gpu}


def details() -> dict[str, Any]:
    """Return the memory size and the OS release, without the kernel's full name, which may be
    private.
    """
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    release = platform.mac_ver()[0] or ".".join(re.findall(r"\d+", platform.release())[:2])
    return {"memory_gb": round(memory / 2**30, 1), "release": release}


def versions(*packages: str) -> dict[str, str]:
    """Return the versions of this project, of Python, and of the installed packages."""
    from importlib.metadata import PackageNotFoundError, version  # it is slow to import

    found = {"mlx-prompt-lookup": __version__, "python": platform.python_version()}
    for name in ("mlx", "numpy", "numba", *packages):
        try:
            found[name] = version(name)
        except PackageNotFoundError:
            continue
    return found
