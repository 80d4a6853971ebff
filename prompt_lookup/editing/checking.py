"""`--check`: run the user's command, and make sure that none of its processes outlives it."""

import os
import signal
import subprocess
from collections.abc import Callable
from contextlib import suppress
from tempfile import TemporaryFile
from time import monotonic
from typing import NamedTuple

from prompt_lookup.core.errors import InputError

_MOST_OUTPUT = 1500  # bytes from the end of what the command printed
_CANNOT_RUN = (126, 127)  # the shell's statuses for "not executable" and "not found"
_POLL_INTERVAL = 0.05  # seconds
# A watchdog runs beside the command, and reads a pipe from this process. When the pipe closes, the
# watchdog kills the whole process group. So the check ends with this process, even after a kill.
_WITH_A_WATCHDOG = 'exec 3<&0 </dev/null; ( (read _ <&3; kill -9 0) & ); exec /bin/sh -c "$0" 3<&-'


class FailedCheck(NamedTuple):
    how: str
    output: str  # the end of what the command printed
    could_run: bool = True


def check_syntax(command: str) -> None:
    """Have the shell parse the command without running it, and refuse one that it cannot parse."""
    parsed = subprocess.run(["/bin/sh", "-n", "-c", command], capture_output=True)
    if parsed.returncode:
        cause = parsed.stderr.decode(errors="replace").strip()
        raise InputError(f"the shell cannot parse --check ({cause}); correct the command")


def run_check(command: str, seconds: float, poll: Callable[[], None]) -> FailedCheck | None:
    """Run the command in the shell, and return its failure, or None if it passes.

    `poll` is called frequently, and may raise an exception to stop the command.
    """
    deadline = monotonic() + seconds
    with (
        TemporaryFile() as output,
        subprocess.Popen(
            ["/bin/sh", "-c", _WITH_A_WATCHDOG, command],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            start_new_session=True,
        ) as child,
    ):
        status = None
        try:
            while status is None and monotonic() < deadline:
                with suppress(subprocess.TimeoutExpired):
                    status = child.wait(_POLL_INTERVAL)
                poll()
        finally:
            # no child process may write to the files later
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)
        if status == 0:
            return None
        too_slow = f"took over {seconds:g} s (see --check-timeout)"
        how = f"ended with status {status}" if status else too_slow
        output.seek(max(output.seek(0, os.SEEK_END) - _MOST_OUTPUT, 0))
        printed = output.read().decode(errors="replace").strip()
        return FailedCheck(how, printed, could_run=status not in _CANNOT_RUN)
