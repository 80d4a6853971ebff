"""Replace the model in a folder, so that the folder always ends up with a complete model, old or
new.

The new files are written to `new/` in a staging folder. Then the old ones move to `old/`, and the
new ones move in. Signals wait for those moves, and an error undoes them. Only a kill can stop them
halfway; the list of moves is on disk by then, and the next run undoes them from it.
"""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from prompt_lookup.core.errors import InputError
from prompt_lookup.loading.files import model_files
from prompt_lookup.system import signals
from prompt_lookup.system.files import locked, write_atomically

_INSIDE = ".convert.partial"
_MOVES = "moves.json"


def _staging_places(target: Path) -> tuple[Path, Path]:
    """Return the two staging folders: inside a target that exists, which may be a mount, or beside
    it.
    """
    return target / _INSIDE, target.parent / f".{target.name}.partial"


def _undo(staging: Path, target: Path) -> None:
    """Move the old files back, and clean up. This is safe to interrupt and to run again."""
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
    """Clean up after a run that was killed, if there was one."""
    for staging in _staging_places(target):
        if staging.is_dir() and not staging.is_symlink():
            with suppress(BlockingIOError, PermissionError), locked(staging):
                _undo(staging, target)


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield an empty folder to fill. If no error occurs, its files become the model in `target`."""
    exists = target.exists()
    staging = _staging_places(target)[0 if exists else 1]
    if staging.exists():
        raise InputError(f"another run is writing {target}; wait for it, or choose another folder")
    with ExitStack() as stack:
        with signals.held():
            (staging / "new").mkdir(parents=True)
            stack.enter_context(locked(staging))
            stack.callback(_undo, staging, target)
        yield staging / "new"
        # Sync the new files before the old ones are removed.
        for path in (staging / "new").iterdir():
            with path.open("rb") as file:
                os.fsync(file.fileno())
        with signals.held(), stack.pop_all():
            if exists:
                _swap(staging, target)
            else:
                (staging / "new").rename(target)


def _swap(staging: Path, target: Path) -> None:
    old = model_files(target)
    new = sorted(path.name for path in (staging / "new").iterdir())
    for path in (target / name for name in new):
        if path.exists() and path not in old:
            raise InputError(f"{path} is in the way of the model's file of that name; move it")
    (staging / "old").mkdir()
    write_atomically(staging / _MOVES, json.dumps(new).encode())
    for path in old:
        os.replace(path, staging / "old" / path.name)
    for name in new:
        os.replace(staging / "new" / name, target / name)
    (staging / _MOVES).unlink()  # this commits the new model
