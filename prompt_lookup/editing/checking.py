"""`--check`: write the new versions, run the user's command, and take them back unless it passes.

A kill cannot be caught. So the old text first goes into a journal, which the next run finds.
"""

import fcntl
import hashlib
import json
import logging
import os
import shutil
import signal
import subprocess
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile, mkdtemp

from platformdirs import user_state_path

from prompt_lookup.editing import saving
from prompt_lookup.editing.document import Document
from prompt_lookup.errors import InputError, reading
from prompt_lookup.system.cache_folder import write_atomically

_MOST_OUTPUT = 1500  # bytes from the end of what the command printed
_log = logging.getLogger(__name__)


def run_check(command: str, seconds: float) -> tuple[str, str] | None:
    """If the command fails: how, and the end of its output. It goes to the shell as it is."""
    with TemporaryFile() as output:
        child = subprocess.Popen(
            command,
            shell=True,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            status = child.wait(seconds)
            failure = f"ended with status {status}" if status else None
        except subprocess.TimeoutExpired:
            failure = f"took over {seconds:g} s (see --check-timeout)"
        finally:
            with suppress(ProcessLookupError, PermissionError):  # nothing of it may write later
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
        output.seek(max(output.seek(0, os.SEEK_END) - _MOST_OUTPUT, 0))
        return (failure, output.read().decode(errors="replace").strip()) if failure else None


def _journals() -> Path:
    return user_state_path("mlx-prompt-lookup") / "edits"


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """A run that is alive holds its journal's lock, and a kill releases that."""
    with open(folder / "lock", "wb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield


class Trial:
    """New versions that stand in the files' places, until `keep` or the end of the block."""

    def __init__(self) -> None:
        self.is_kept = False

    def keep(self) -> None:
        self.is_kept = True


@contextmanager
def on_trial(versions: Mapping[Document, bytes]) -> Iterator[Trial]:
    with reading(f"the folder for backups, {_journals()}", "make it writable"):
        _journals().mkdir(parents=True, exist_ok=True)
        folder = Path(mkdtemp(dir=_journals()))
    with _locked(folder):
        entries = []
        try:
            for i, (old, data) in enumerate(versions.items()):
                write_atomically(backup := folder / f"{i}{old.path.suffix}", old.data, durable=True)
                entries.append({"path": str(old.path), "old": backup.name, "new": _hash(data)})
            write_atomically(folder / "journal", json.dumps(entries).encode(), durable=True)
            saving.save(versions)
        except (OSError, InputError):  # nothing was written
            shutil.rmtree(folder)
            raise
        trial = Trial()
        try:
            yield trial
        finally:
            for old in () if trial.is_kept else versions:
                try:
                    saving.put_back(old.path, old.data)
                except OSError as error:
                    cause = f"cannot put {old.name} back ({error.strerror})"
                    raise InputError(f"{cause}; copy its old text from {folder}") from error
            (folder / "journal").unlink()
            shutil.rmtree(folder)


def recover(paths: Collection[Path]) -> None:
    """Undo what a killed check left in these files, and in those that were edited with them."""
    for journal in sorted(_journals().glob("*/journal")):
        folder = journal.parent
        try:
            with _locked(folder):
                entries = json.loads(journal.read_bytes())
                is_ours = any(Path(entry["path"]) in paths for entry in entries)
                if all([_settle(entry, folder, is_ours) for entry in entries]):  # noqa: C419
                    shutil.rmtree(folder)
                elif is_ours:  # the old text stays, and is not spoken of again
                    journal.unlink()
        except (BlockingIOError, FileNotFoundError):
            continue  # that run is still at work, or has just ended


def _settle(entry: Mapping[str, str], folder: Path, may_restore: bool) -> bool:
    """Whether the file has its old text now."""
    path, backup = Path(entry["path"]), folder / entry["old"]
    old, now = backup.read_bytes(), path.read_bytes() if path.is_file() else None
    if now == old or (now is None and not path.parent.exists()):
        return True
    if may_restore and now is not None and _hash(now) == entry["new"]:
        saving.put_back(path, old)
        _log.error(f"A killed run had left an unchecked edit in {path}. Its old text is back.")
        return True
    _log.error(f"A killed run left an unchecked edit in {path}. Its old text is in {backup}.")
    return False
