"""A line of progress on stderr, with an estimate of the time remaining."""

import sys
from time import monotonic

from prompt_lookup.cli.stderr import is_quiet, note, to_stderr

_LOG_INTERVAL = 10  # seconds between lines, when they cannot overwrite each other
_ESTIMATE_AFTER = 2  # seconds; an earlier estimate would be mostly noise


class Progress:
    """Shows progress and the time remaining. Create it when the work begins."""

    def __init__(self, may_overwrite: bool = True) -> None:
        self._overwrites = may_overwrite and sys.stderr.isatty() and not is_quiet()
        self._began = self._logged = monotonic()
        self._is_shown = False

    def show(self, line: str, share_done: float = 0.0) -> None:
        """`share_done` runs from 0 to 1. Leave it out if it is unknown."""
        now = monotonic()
        elapsed = now - self._began
        if 0 < share_done < 1 and elapsed >= _ESTIMATE_AFTER:
            line += f", about {_duration(elapsed * (1 - share_done) / share_done)} left"
        if self._overwrites:
            to_stderr(f"\r\x1b[K{line}")
            self._is_shown = True
        elif now >= self._logged + _LOG_INTERVAL:
            self._logged = now
            note(line)

    def clear(self) -> None:
        if self._is_shown:
            to_stderr("\r\x1b[K")
            self._is_shown = False


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
