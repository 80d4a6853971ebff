"""Write the new versions of some files atomically: all of them completely, or none."""

import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

from prompt_lookup.core.errors import InputError
from prompt_lookup.editing.document import Document
from prompt_lookup.system.files import partial_file, sync


def is_writable(document: Document) -> bool:
    return all(os.access(path, os.W_OK) for path in (document.path, document.path.parent))


def save(versions: Mapping[Document, bytes]) -> None:
    """Write each version beside its file, and replace the files only when all have been written."""
    _check_unchanged(*versions)
    with ExitStack() as cleanup:
        try:
            new = {}
            old = {}
            for document, data in versions.items():
                new[document] = _beside(document.path, data, cleanup)
                if len(versions) > 1:  # keep the old versions, in case a later file fails
                    old[document] = _beside(document.path, document.data, cleanup)
            _check_unchanged(*versions)
            try:
                for document, path in new.items():
                    os.replace(path, document.path)
            except BaseException:
                for done in (done for done in old if not new[done].exists()):
                    os.replace(old[done], done.path)
                raise
        except (OSError, subprocess.CalledProcessError) as error:
            cause = getattr(error, "strerror", error)
            raise InputError(
                f"cannot write {document.name} ({cause}), so no file was changed; fix that first"
            ) from error


def _beside(original: Path, data: bytes, cleanup: ExitStack) -> Path:
    """Write a new file in the same folder, with the original's owner, permissions, ACL and
    attributes.
    """
    name = cleanup.enter_context(partial_file(original))
    if sys.platform == "darwin":  # there, Python's library cannot copy ACLs or attributes
        subprocess.run(["/bin/cp", "-p", original, name], check=True, capture_output=True)
    with open(name, "wb") as file:
        file.write(data)
        sync(file)
    status = original.stat()
    for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
        with suppress(PermissionError):  # only root may change a file's owner
            os.chown(name, owner, group)
    if sys.platform == "linux":
        with suppress(OSError):  # the new file may have inherited an ACL from its folder
            os.removexattr(name, "system.posix_acl_access")
    shutil.copystat(original, name)
    os.utime(name)  # otherwise `make` would not see the change
    now = os.stat(name).st_mtime
    if now - 1 < int(status.st_mtime) < now + 60:  # Python's .pyc counts only whole seconds
        os.utime(name, (now, int(status.st_mtime) + 1))
    return name


def _check_unchanged(*documents: Document) -> None:
    for document in documents:
        same_file = Path(os.path.realpath(document.name)) == document.path
        if not (same_file and document.path.is_file()) or (
            document.path.read_bytes() != document.data
        ):
            raise InputError(
                f"{document.name} changed during the edit, so nothing was written; try again"
            )
