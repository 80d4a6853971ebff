"""A file under `--edit`. The model sees plain lines, and all else about the file is kept."""

import os
import re
import shutil
from codecs import BOM_UTF8
from collections import Counter
from contextlib import suppress
from difflib import SequenceMatcher, diff_bytes, unified_diff
from io import BytesIO
from pathlib import Path
from tempfile import mkstemp

from prompt_lookup.cli.texts import as_text, read_bytes
from prompt_lookup.errors import InputError


class Document:
    def __init__(self, name: str, writable: bool) -> None:
        self.name, self.path = name, Path(os.path.realpath(name))  # a link stays a link
        if self.path.exists() and not self.path.is_file():
            raise InputError(f"{name} is not a regular file; give --edit a text file")
        self.data = read_bytes(name)
        as_text(self.data, name)
        if writable and not all(os.access(p, os.W_OK) for p in (self.path, self.path.parent)):
            raise InputError(f"{name} or its folder is read-only; mend that, or drop --write")
        self._mark = BOM_UTF8 if self.data.startswith(BOM_UTF8) else b""
        self._lines = self.data.removeprefix(BOM_UTF8).splitlines(keepends=True)
        self._bare = [line.rstrip(b"\r\n") for line in self._lines]
        # Models drop the blank lines at either end, so those are kept out of their hands.
        filled = [i for i, line in enumerate(self._bare) if line.strip()]
        self._start, self._end = (filled[0], filled[-1] + 1) if filled else (0, 0)
        self.text = b"\n".join(self._bare[self._start : self._end]).decode()

    def rewritten(self, text: str) -> bytes:
        """The file with `text` in place of `self.text`. Lines that stay keep their own ends."""
        body = text.encode().strip(b"\r\n").splitlines()
        bare = self._bare[: self._start] + body + self._bare[self._end :]
        old_ends = [line[len(b) :] for line, b in zip(self._lines, self._bare, strict=True)]
        usual = Counter(filter(None, old_ends)).most_common(1)
        ends = [usual[0][0] if usual else b"\n"] * len(bare)
        for kind, i, i_end, j, j_end in SequenceMatcher(None, self._bare, bare).get_opcodes():
            if kind in ("equal", "replace"):
                for old, new in zip(range(i, i_end), range(j, j_end), strict=False):
                    ends[new] = old_ends[old] or ends[new]
        if ends and old_ends and not old_ends[-1]:
            ends[-1] = b""
        return self._mark + b"".join(line + end for line, end in zip(bare, ends, strict=True))

    def diff(self, data: bytes) -> list[bytes]:
        """As `git apply` takes it, from the current folder."""
        here = Path.cwd()
        shown = self.path.relative_to(here if self.path.is_relative_to(here) else self.path.anchor)
        before, after = (_quoted(side + os.fsencode(shown)) for side in (b"a/", b"b/"))
        old, new = BytesIO(self.data).readlines(), BytesIO(data).readlines()
        return [
            line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"
            for line in diff_bytes(unified_diff, old, new, before, after)
        ]

    def write(self, data: bytes) -> None:
        """All of it or nothing."""
        self._check_unchanged()
        descriptor, partial = mkstemp(dir=self.path.parent, prefix=".edit-")
        try:
            with open(descriptor, "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(descriptor)
            with suppress(PermissionError):  # only root may give a file away
                os.chown(partial, (status := self.path.stat()).st_uid, status.st_gid)
            shutil.copymode(self.path, partial)
            self._check_unchanged()
            os.replace(partial, self.path)
        except OSError as error:
            raise InputError(
                f"cannot write {self.name} ({error.strerror}), so it is as it was; mend that"
            ) from error
        finally:
            Path(partial).unlink(missing_ok=True)

    def _check_unchanged(self) -> None:
        same_file = Path(os.path.realpath(self.name)) == self.path and self.path.is_file()
        if not same_file or self.path.read_bytes() != self.data:
            raise InputError(
                f"{self.name} changed meanwhile, so nothing is written; run this again"
            )


def _quoted(name: bytes) -> bytes:
    """In git's way: octal escapes in quotes, or a tab after a name with a space."""
    escaped = re.sub(rb'[\x00-\x1f"\\\x7f]', lambda m: b"\\%03o" % m[0][0], name)
    return b'"%s"' % escaped if escaped != name else name + b"\t" * (b" " in name)
