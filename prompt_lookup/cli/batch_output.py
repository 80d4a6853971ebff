"""`--output`: a file of results that says by itself which lines are done, even after a kill.

Each result has the number of its `line`, and a `line_hash` of that line and of all else that
decides its reply. In format version 1 the hash had no prefix, and covered only the prompt.
"""

import hashlib
import json
import os
import re
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from prompt_lookup.cli.command import at_end
from prompt_lookup.cli.settings import Settings
from prompt_lookup.cli.stderr import note_later
from prompt_lookup.core.errors import InputError, reading
from prompt_lookup.system.files import locked, remove_leftovers, replacing

_VERSION = "2-"  # begins each hash
_OPENING = b'{"line": 0, "id": '  # of every result, but for the number
Result = dict[str, Any]


class Output:
    def __init__(self, settings: Settings, prompt: str, schema: Any) -> None:
        """This only reads the file, and refuses one that is not ours."""
        assert settings.output
        self._name = settings.output
        self._path = Path(os.path.realpath(settings.output))
        job = settings.model, settings.adapter_path, prompt, settings.system, settings.raw, schema
        self._job_of_version_1 = repr((*job, settings.template_options, settings.prefill_response))
        self._job = b""
        self.done: dict[int, str] = {}  # each answered line's hash, by its number
        self.n_cut = 0  # of those replies, by the token limit
        self._is_tidy = True  # it has only whole lines, and none that failed
        self._file = self._open_alone()
        for line, result in self._results():
            self._is_tidy &= line.endswith(b"\n") and not result.get("error")
            if not result.get("error"):
                self.done[result["line"]] = result["line_hash"]
                self.n_cut += result.get("finish_reason") == "length"

    def _open_alone(self) -> BinaryIO:
        with reading(self._name, "give --output another path"):
            os.close(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600))
        try:
            at_end.enter_context(locked(self._path))
        except BlockingIOError:
            raise InputError(f"another batch is writing {self._name}; wait for it to end") from None
        return at_end.enter_context(open(self._path, "a+b"))  # noqa: SIM115

    def _results(self) -> Iterator[tuple[bytes, Result]]:
        """One that a kill has cut short counts as one that failed."""
        self._file.seek(0)
        for line in filter(bytes.strip, self._file):
            try:
                result = json.loads(line)
                is_ours = type(result["line"]) is int and type(result["line_hash"]) is str
            except (KeyError, TypeError, RecursionError):
                is_ours = False
            except ValueError:
                result = {"error": "it is not whole"}
                start = re.sub(rb"\d+", b"0", line, count=1)[: len(_OPENING)]
                is_ours = _OPENING.startswith(start) and not line.endswith(b"\n")
            if not is_ours:
                raise InputError(
                    f"{self._name} holds other things than results; give --output a new path"
                )
            yield line, result

    def hash_of(self, line: bytes) -> str:
        return _VERSION + _hash(self._job, line)

    def resume(self, job: bytes, lines: Iterable[tuple[int, bytes]]) -> int:
        """`job` is the fingerprint of all but the line, and `lines` come with their numbers.

        Results that failed are taken out, but only if every other answers its line of this input.
        Returns how many lines there are.
        """
        self._job = job
        n_lines = n_same = n_old = 0
        for number, line in lines:
            n_lines += 1
            if stored := self.done.get(number):
                n_same += stored == self.hash_of(line)
                n_old += stored == _hash(self._job_of_version_1.encode(), line)
        if n_same + n_old < len(self.done):
            raise InputError(
                f"{self._name} has the results of another input, model or setting; give --output a "
                "new path, or run the earlier command"
            )
        if n_old:
            note_later(
                f"An earlier version wrote {n_old:,} of these results, and did not record how they "
                "were sampled. They are kept."
            )
        with suppress(PermissionError):  # it is another user's
            os.fchmod(self._file.fileno(), 0o600)
        if not self._is_tidy:
            remove_leftovers(self._path.parent, re.escape(self._path.name), 0)
            with replacing(self._path, durable=True) as tidy:
                kept = (line for line, result in self._results() if not result.get("error"))
                tidy.writelines(line.removesuffix(b"\n") + b"\n" for line in kept)
            self._file = self._open_alone()
        return n_lines

    def write(self, result: Result) -> None:
        self._file.write(json.dumps({"line": result["line"]} | result).encode() + b"\n")
        self._file.flush()
        os.fsync(self._file.fileno())


def _hash(job: bytes, line: bytes) -> str:
    return hashlib.sha256(job + line.removeprefix(BOM_UTF8).strip()).hexdigest()[:16]
