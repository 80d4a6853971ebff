"""Replace the model in a folder, so that it always ends up with a whole one, old or new.

The new files are written to `new/` in a staging folder. Then the old ones move to `old/`, and the
new ones move in. Signals wait for those moves, and an error undoes them. Only a kill can stop them
halfway; the list of moves is on disk by then, and the next run undoes them from it.
"""

import fcntl
import json
import os
import shutil
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from prompt_lookup.core.errors import InputError
from prompt_lookup.loading.files import model_files

_INSIDE = ".convert.partial"
_MOVES = "moves.json"


def _staging_places(target: Path) -> tuple[Path, Path]:
    """Inside a folder that exists, which may be on a disk of its own; else beside it."""
    return target / _INSIDE, target.parent / f".{target.name}.partial"


@contextmanager
def _locked(staging: Path) -> Iterator[None]:
    """Raises BlockingIOError if a live run has it. A kill releases the lock."""
    descriptor = os.open(staging, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def _signals_deferred() -> Iterator[None]:
    with ExitStack() as stack:
        caught: list[int] = []
        stack.callback(lambda: list(map(signal.raise_signal, caught)))
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
            before = signal.signal(number, lambda number, _: caught.append(number))
            stack.callback(signal.signal, number, before)
        yield


def _undo(staging: Path, target: Path) -> None:
    """Put back whatever has moved, and clear up. It may itself be stopped and run again."""
    if (staging / _MOVES).exists():
        for name in json.loads((staging / _MOVES).read_text()):
            new = staging / "new" / Path(name).name
            if not new.exists() and (target / new.name).exists():
                os.replace(target / new.name, new)
        for old in list((staging / "old").iterdir()):
            os.replace(old, target / old.name)
        (staging / _MOVES).unlink()
    shutil.rmtree(staging, ignore_errors=True)


def recover(target: Path) -> None:
    """Clear up after a run that was killed, if there was one."""
    for staging in _staging_places(target):
        if staging.is_dir() and not staging.is_symlink():
            with suppress(BlockingIOError, PermissionError), _locked(staging):
                _undo(staging, target)


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Give an empty folder to fill. If all goes well, its files become the model in `target`."""
    exists = target.exists()
    staging = _staging_places(target)[0 if exists else 1]
    if staging.exists():
        raise InputError(f"another run is writing {target}; wait for it, or choose another folder")
    with ExitStack() as stack:
        with _signals_deferred():
            (staging / "new").mkdir(parents=True)
            stack.enter_context(_locked(staging))
            stack.callback(_undo, staging, target)
        yield staging / "new"
        for path in (staging / "new").iterdir():  # on the disk before the old model leaves it
            with path.open("rb") as file:
                os.fsync(file.fileno())
        with _signals_deferred(), stack.pop_all():
            if exists:
                _swap(staging, target)
            else:
                (staging / "new").rename(target)


def _swap(staging: Path, target: Path) -> None:
    old, new = model_files(target), sorted(path.name for path in (staging / "new").iterdir())
    for path in (target / name for name in new):
        if path.exists() and path not in old:
            raise InputError(f"{path} is in the way of the model's file of that name; move it")
    (staging / "old").mkdir()
    (staging / "list").write_text(json.dumps(new))
    os.replace(staging / "list", staging / _MOVES)
    for path in old:
        os.replace(path, staging / "old" / path.name)
    for name in new:
        os.replace(staging / "new" / name, target / name)
    (staging / _MOVES).unlink()  # from here on, the new model is the folder's
