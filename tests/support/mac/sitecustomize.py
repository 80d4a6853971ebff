"""Make a Linux machine look like a Mac to this project: `make simulated-mac`.

Python imports this file at start-up when its folder is on PYTHONPATH, so the simulation also
reaches the commands that the tests start. Other libraries still see Linux and a CPU, because they
would look for macOS's system libraries and for Metal. No Metal kernel runs here.
"""

import fcntl
import mmap
import os
import sys
from importlib.abc import MetaPathFinder
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType

ROOT = Path(__file__).parents[3]
PRODUCT = ("prompt_lookup", "benchmarks")


def caller(frame):
    """Return the top-level package of the code in this frame, or "tests" for any test file."""
    if frame.f_code.co_filename.startswith(str(ROOT / "tests")):
        return "tests"
    return frame.f_globals.get("__name__", "").partition(".")[0]


class MacSys(ModuleType):
    def __new__(cls, name):  # Python creates each later module with `type(sys)(name)`
        return ModuleType(name)

    @property
    def platform(self):
        sees_a_mac = caller(sys._getframe(1)) in (*PRODUCT, "tests", "platformdirs")
        return "darwin" if sees_a_mac else "linux"

    @platform.setter
    def platform(self, value):
        """Ignore a test that simulates macOS by itself."""


class GpuFinder(MetaPathFinder):
    """Patches MLX when it is imported, since some tests check that a command never imports it."""

    def find_spec(self, name, path, target=None):
        if name != "mlx.core":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_patch(mx):
            execute(mx)
            mx.default_device = pretend(mx.default_device, mx.gpu)
            mx.metal.is_available = pretend(mx.metal.is_available, True)

        spec.loader.exec_module = execute_and_patch
        return spec


def pretend(function, result):
    return lambda: result if caller(sys._getframe(1)) in PRODUCT else function()


def link_the_temporary_folder():
    """On macOS, TMPDIR is under /var, which is a link to /private/var."""
    folder = Path(os.environ.get("TMPDIR", "/tmp"))
    if not folder.is_symlink():
        link = folder / f"linked-tmp-{os.getuid()}"
        if not link.is_symlink():
            link.symlink_to(folder)
        os.environ["TMPDIR"] = str(link)


sys.__class__ = MacSys
sys.meta_path.insert(0, GpuFinder())
sys.modules["numba"] = sys.modules["llvmlite"] = None  # importing either now fails
link_the_temporary_folder()
del os.sched_getaffinity, os.removexattr, mmap.MADV_HUGEPAGE
fcntl.F_FULLFSYNC = fcntl.F_GETFD  # a command that does nothing
