"""Back up the old text of every edit, to restore it after a failed check, a kill or `--undo`.

Each edit has a private folder in the user's state folder. It holds the old text of each file, and a
JSON list of entries: the file's `path`, the name of its `old` text, the SHA-256 of its `new` text,
and optionally its `mode`. The list is named `journal` while the edit may still be reverted
automatically, and `written` afterwards. This is format version 1, and later releases will read it.

A file is restored only while it holds exactly what we wrote there, or what a passing check, such as
a formatter, made of that.
"""

import hashlib
import json
import logging
import os
import shutil
import time
import unicodedata
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp

from platformdirs import user_state_path

from prompt_lookup.core.errors import InputError, reading
from prompt_lookup.editing import saving
from prompt_lookup.editing.document import Document
from prompt_lookup.system import files
from prompt_lookup.system.files import write_atomically

_MOST_DAYS = 30
_MOST_BYTES = 100_000_000
_BLOCK = 4096  # bytes that even the smallest file takes on a disk
_log = logging.getLogger(__name__)


def _state_folder(name: str) -> Path:
    return user_state_path("mlx-prompt-lookup") / name


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _key(path: Path) -> str:
    """Return one name for all the spellings of a path, since a Mac's disk ignores letter case."""
    return unicodedata.normalize("NFC", str(path)).casefold()


def _is_among(path: Path, others: Collection[Path]) -> bool:
    def is_same(other: Path) -> bool:
        return (
            _key(path) == _key(other) and path.exists() and other.exists() and path.samefile(other)
        )

    return path in others or any(map(is_same, others))


@contextmanager
def locked(paths: Collection[Path]) -> Iterator[None]:
    """Lock these files against other runs. The paths must be resolved, with no symbolic links."""
    with ExitStack() as locks:
        for key, path in sorted({_key(path): path for path in paths}.items()):
            lock = _state_folder("locks") / _hash(os.fsencode(key))
            try:
                lock.parent.mkdir(0o700, parents=True, exist_ok=True)
                lock.touch()
                locks.enter_context(files.locked(lock))
            except BlockingIOError:
                raise InputError(f"another run is editing {path}; wait for it to end") from None
            except OSError:
                continue  # no backup can be written either, so no file will be changed
        yield


@dataclass(frozen=True)
class OldFile:
    path: Path
    old_text: Path
    new_hash: str
    mode: int

    def now(self) -> bytes | None:
        return self.path.read_bytes() if self.path.is_file() else None

    @property
    def is_old(self) -> bool:
        return self.now() == self.old_text.read_bytes()

    @property
    def is_ours(self) -> bool:
        return (now := self.now()) is not None and _hash(now) == self.new_hash


class Backup:
    def __init__(self, listing: Path) -> None:
        self._listing = listing
        self._folder = folder = listing.parent
        with reading(listing, "copy out what you need, and delete its folder"):
            self.entries = [
                OldFile(Path(x["path"]), folder / x["old"], x["new"], x.get("mode", 0o600))
                for x in json.loads(listing.read_bytes())
            ]
        self.paths = [entry.path for entry in self.entries]

    def keep(self) -> None:
        """Commit the edit. From now on, only `--undo` reverts it."""
        os.utime(self._listing)
        self._listing = self._listing.rename(self._folder / "written")
        _remove_aged_out()

    def accept_changes(self) -> None:
        """Record the files as they are now, so that `--undo` works after a check has reformatted
        them.
        """
        records = json.loads(self._listing.read_bytes())
        for record, entry in zip(records, self.entries, strict=True):
            if (now := entry.now()) is not None:
                record["new"] = _hash(now)
        with suppress(OSError):  # `--undo` then names the old text, and leaves the file alone
            write_atomically(self._listing, json.dumps(records).encode(), durable=True)

    def changed_since(self) -> list[OldFile]:
        return [entry for entry in self.entries if not (entry.is_old or entry.is_ours)]

    def restore(self) -> list[OldFile]:
        """Restore the old texts.

        Return the files that someone else has changed since the edit: those are left alone, and the
        backup is kept.
        """
        versions = {}
        for entry in self.entries:
            if (now := entry.now()) is not None and _hash(now) == entry.new_hash:
                versions[Document(str(entry.path), now)] = entry.old_text.read_bytes()
        try:
            saving.save(versions)
        except InputError as error:
            raise InputError(f"{error}. The old text is in {self._folder}") from error
        if changed := self.changed_since():
            self.keep()
        else:
            self.discard()
        return changed

    def bring_back_missing_files(self) -> None:
        """Recreate any edited file that the user's check has deleted."""
        for entry in self.entries:
            with suppress(OSError):  # the file exists, or its folder does not
                descriptor = os.open(entry.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, entry.mode)
                with open(descriptor, "wb") as file:
                    file.write(entry.old_text.read_bytes())

    def discard(self) -> None:
        self._listing.unlink()
        shutil.rmtree(self._folder, ignore_errors=True)


def write(versions: Mapping[Document, bytes]) -> Backup:
    """Back the files up, and write them. The caller then calls `keep` or `restore`."""
    edits = _state_folder("edits")
    try:
        edits.mkdir(0o700, parents=True, exist_ok=True)
        # so that no other run removes the folder as a leftover
        with files.locked(edits, wait=True):
            folder = _back_up(versions, edits)
    except OSError as error:
        _remove_unlisted()
        cause = f"cannot keep the old text in {edits} ({error.strerror})"
        raise InputError(f"{cause}, so nothing is written; fix that and try again") from error
    backup = Backup(folder / "journal")
    try:
        saving.save(versions)
    except InputError:  # nothing was written
        backup.discard()
        raise
    return backup


def _back_up(versions: Mapping[Document, bytes], edits: Path) -> Path:
    folder = Path(mkdtemp(dir=edits))
    entries = []
    for i, (old, data) in enumerate(versions.items()):
        name = f"{i}{old.path.suffix[:20]}"
        write_atomically(folder / name, old.data, durable=True)
        mode = old.path.stat().st_mode & 0o777 if old.path.exists() else 0o600
        entries.append({"path": str(old.path), "old": name, "new": _hash(data), "mode": mode})
    write_atomically(folder / "journal", json.dumps(entries).encode(), durable=True)
    return folder


def _remove_unlisted() -> None:
    """Remove the backups that have no list. Their runs ended before they changed any file."""
    edits = _state_folder("edits")
    with suppress(OSError), files.locked(edits):
        for folder in edits.glob("tmp*"):
            if not ((folder / "journal").exists() or (folder / "written").exists()):
                shutil.rmtree(folder, ignore_errors=True)


def _newest_first(*names: str) -> list[Path]:
    """Return the entry lists with these names, newest first.

    Another run may remove one at any time.
    """
    times = {}
    for listing in (x for name in names for x in _state_folder("edits").glob(f"*/{name}")):
        with suppress(FileNotFoundError):
            times[listing] = listing.stat().st_mtime_ns
    return sorted(times, key=times.__getitem__, reverse=True)


def _remove_aged_out() -> None:
    """Remove the oldest backups once they are too old or too large in total. The newest is kept."""
    total = 0
    for i, listing in enumerate(_newest_first("written")):
        with suppress(FileNotFoundError):
            total += sum(_BLOCK + file.stat().st_size for file in listing.parent.iterdir())
            days = (time.time() - listing.stat().st_mtime) / 86400
            if i > 0 and (total > _MOST_BYTES or days > _MOST_DAYS):
                shutil.rmtree(listing.parent)


def recover(paths: Collection[Path], may_write: bool) -> None:
    """Revert what a killed run left in these files, and in the files that were edited with them.

    The caller has locked `paths`. In a preview, or for unrelated files, the user is only warned.
    """
    _remove_unlisted()
    for path in paths:
        files.remove_leftovers_of(path)
    held = set(map(_key, paths))
    for journal in _newest_first("journal"):
        with ExitStack() as locks:
            try:
                backup = Backup(journal)
                locks.enter_context(locked([x for x in backup.paths if _key(x) not in held]))
            except InputError:
                continue  # that run is still active, or has just ended
            if journal.exists():
                _recover(backup, may_write and any(_is_among(x, paths) for x in backup.paths))


def _recover(backup: Backup, may_restore: bool) -> None:
    """Restore all of the edit's files or none, because half an edit may be worse than either."""
    for path in backup.paths:
        files.remove_leftovers_of(path)
    unchecked = [entry for entry in backup.entries if not entry.is_old]
    left = unchecked
    if may_restore and backup.changed_since():
        backup.keep()
    elif may_restore or not unchecked:
        left = backup.restore()
    for entry in unchecked:
        where = f"in {entry.old_text}" if entry in left else "back"
        _log.error(f"A killed run left an unchecked edit in {entry.path}. Its old text is {where}.")


def undo(path: Path | None) -> list[Path]:
    """Revert the last edit of that file, or the last in the current folder. Return its files."""
    here = Path.cwd()

    def is_here(file: Path) -> bool:
        return any(_is_among(here, [folder]) for folder in file.parents)

    def is_wanted(backup: Backup) -> bool:
        return _is_among(path, backup.paths) if path else any(map(is_here, backup.paths))

    backup = next(filter(is_wanted, map(Backup, _newest_first("journal", "written"))), None)
    if backup is None:
        what = f"no edit of {path} to undo" if path else "no edit to undo in this folder"
        remedy = "" if path else "name the file, as in --undo PATH; "
        raise InputError(f"there is {what}; {remedy}an edit is kept for {_MOST_DAYS} days")
    if not path and (outside := [file for file in backup.paths if not is_here(file)]):
        raise InputError(
            f"the last edit here also changed {outside[0]}, which is outside this folder; to undo "
            "all of it, name one of its files, as in --undo PATH"
        )
    with locked(backup.paths):
        for file in backup.paths:
            files.remove_leftovers_of(file)
        if changed := backup.changed_since() or backup.restore():
            raise InputError(
                f"{changed[0].path} has changed since that edit, so it is left as it is; take what "
                f"you need from its old text, {changed[0].old_text}"
            )
    return backup.paths
