"""`--output`: a file of results that says by itself which lines are done, even after a kill."""

import fcntl
import hashlib
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from prompt_lookup.cli.command import at_end
from prompt_lookup.cli.settings import Settings
from prompt_lookup.errors import InputError, reading

_OPENING = b'{"line": '  # of every result


class Output:
    def __init__(self, settings: Settings, prompt: str, schema: Any) -> None:
        assert settings.output
        self._name = name = settings.output
        job = settings.model, settings.adapter_path, prompt, settings.system, settings.raw, schema
        self._job = repr((*job, settings.template_options, settings.prefill_response)).encode()
        self.done: dict[int, str] = {}  # each line's hash, by its number
        self.n_failed = 0
        with reading(name, "give --output another path"):
            self._file = at_end.enter_context(open(name, "a+b"))  # noqa: SIM115
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another batch is writing {name}; wait for it to end") from None
        self._file.seek(0)
        self._whole_bytes = sum(len(line) for line in self._file if self._is_whole(line))

    def _is_whole(self, line: bytes) -> bool:
        if not line.strip():
            return True
        if not line.endswith(b"\n") and _OPENING.startswith(line[: len(_OPENING)]):
            return False  # a kill has cut it short
        with suppress(ValueError, KeyError, TypeError, RecursionError):
            result = json.loads(line)
            self.done[int(result["line"])] = result["line_hash"]
            self.n_failed += "error" in result
            return True
        raise InputError(f"{self._name} holds other things than results; give --output a new path")

    def hash_of(self, line: bytes) -> str:
        """Of the line, and of the flags that say what is asked of it."""
        line = line.removeprefix(b"\xef\xbb\xbf").strip()
        return hashlib.sha256(self._job + line).hexdigest()[:16]

    def resume(self, lines: Iterable[bytes]) -> None:
        """Nothing is changed unless every result so far answers its line of this input."""
        same = (self.done.get(n) == self.hash_of(line) for n, line in enumerate(lines, 1))
        if sum(same) < len(self.done):
            raise InputError(
                f"{self._name} has the results of another input, model or prompt; give --output a "
                "new path, or run the earlier command"
            )
        self._file.truncate(self._whole_bytes)

    def write(self, result: dict[str, Any]) -> None:
        self._file.write(json.dumps({"line": result["line"]} | result).encode() + b"\n")
        self._file.flush()
        os.fsync(self._file.fileno())
