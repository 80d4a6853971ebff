"""What this runs on, for JSON output and for telling one machine's timings from another's."""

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
    """For the CPU path: the cores that this process may use, or fewer if the user says so."""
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
    """The memory and the system's release. A Linux kernel's full name may hold its builder's."""
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    release = platform.mac_ver()[0] or ".".join(re.findall(r"\d+", platform.release())[:2])
    return {"memory_gb": round(memory / 2**30, 1), "release": release}


def versions(*packages: str) -> dict[str, str]:
    """Ours, Python's, and those of the packages that are installed."""
    from importlib.metadata import PackageNotFoundError, version  # it is slow to import

    found = {"mlx-prompt-lookup": __version__, "python": platform.python_version()}
    for name in ("mlx", "numpy", "numba", *packages):
        try:
            found[name] = version(name)
        except PackageNotFoundError:
            continue
    return found
