"""`--output`: a file of results that records which lines are done, even after a kill.

Each result has its `line` number, and a `line_hash` of that line and of everything else that
determines its reply. In format version 1, the hash had no prefix and covered only the prompt.

The hash covers --max-tokens too, but a reply that ended by itself is valid under any limit that is
large enough. So each result records its `max_tokens`. For an older result without that key, the
limit is inferred from the length of a reply that was cut.
"""

import hashlib
import json
import os
import re
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from prompt_lookup.cli.command import at_end
from prompt_lookup.cli.inputs import Inputs
from prompt_lookup.cli.settings import BatchSettings
from prompt_lookup.cli.stderr import note_later
from prompt_lookup.core.errors import InputError, reading
from prompt_lookup.core.ranges import MAX_TOKENS
from prompt_lookup.system.files import locked, remove_leftovers_of, replacing, sync

_VERSION = "2-"  # the prefix of each hash
_OPENING = b'{"line": 0, "id": '  # how every result begins, apart from the line number
_MOST_LIMITS = 8  # how many lengths of cut replies are tried as the earlier --max-tokens
Result = dict[str, Any]


class _Answered(NamedTuple):
    line_hash: str
    max_tokens: int | None  # the value of --max-tokens, if that was given and recorded
    n_tokens: int
    is_cut: bool


class Output:
    def __init__(self, name: str, settings: BatchSettings, given: Inputs) -> None:
        """Read the file without changing it, and refuse one that does not hold our results."""
        self._name = name
        self._path = Path(os.path.realpath(name))
        job = settings.model, settings.adapter_path, given.prompt, settings.system, settings.raw
        # Format 1 hashed these variables as the flags gave them, so the query's cannot be used.
        off = {"enable_thinking": False, "thinking": False} if settings.no_thinking else {}
        variables = {**(settings.chat_template_config or {}), **off}
        options = given.query.json_schema, variables, settings.prefill_response
        self._job_of_version_1 = repr((*job, *options))
        self._job = b""
        self._max_tokens = settings.max_tokens
        self._cut_lengths = Counter[int]()
        self.done: dict[int, _Answered] = {}  # by line number
        self._is_tidy = True  # the file has only complete lines, and no failed results
        self._file = self._open_alone()
        for line, result in self._results():
            self._is_tidy &= line.endswith(b"\n") and not result.get("error")
            is_cut = result.get("finish_reason") == "length"
            n_tokens = len(result.get("tokens") or ())
            self._cut_lengths[n_tokens] += is_cut
            if not result.get("error"):
                answered = _Answered(
                    result["line_hash"], result.get("max_tokens"), n_tokens, is_cut
                )
                self.done[result["line"]] = answered

    @property
    def n_cut(self) -> int:
        return sum(answered.is_cut for answered in self.done.values())

    def _open_alone(self) -> BinaryIO:
        with reading(self._name, "give --output another path"):
            os.close(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600))
        try:
            at_end.enter_context(locked(self._path))
        except BlockingIOError:
            raise InputError(f"another batch is writing {self._name}; wait for it to end") from None
        return at_end.enter_context(open(self._path, "a+b"))  # noqa: SIM115

    def _results(self) -> Iterator[tuple[bytes, Result]]:
        """Yield each line with its result. A line that a kill has cut short counts as failed."""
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
                    f"{self._name} contains something other than results; give --output a new path"
                )
            yield line, result

    def hash_of(self, line: bytes) -> str:
        return _VERSION + _hash(self._job, line)

    def resume(self, job: Callable[[int | None], bytes], lines: Iterable[tuple[int, bytes]]) -> int:
        """Check the results against the numbered `lines`, and return how many lines there are.

        `job(max_tokens)` is the fingerprint of everything except the line. Results that failed, or
        that a lower limit cut, are removed, but only if all the other results match their lines.
        """
        job = cache(job)
        self._job = job(self._max_tokens)
        limit = self._max_tokens or MAX_TOKENS
        likely = [None, *(n for n, _ in (+self._cut_lengths).most_common(_MOST_LIMITS))]
        rehashed: dict[int, str] = {}
        redone: list[int] = []
        n_lines = n_same = n_old = 0
        for number, line in lines:
            n_lines += 1
            if not (stored := self.done.get(number)):
                continue
            n_same += stored.line_hash == self.hash_of(line)
            n_old += stored.line_hash == _hash(self._job_of_version_1.encode(), line)
            for earlier in {stored.max_tokens, *likely} - {self._max_tokens}:
                if stored.line_hash != _VERSION + _hash(job(earlier), line):
                    continue
                if stored.is_cut and (earlier or MAX_TOKENS) <= stored.n_tokens < limit:
                    redone.append(number)
                elif limit >= min(earlier or MAX_TOKENS, stored.n_tokens + 1):
                    rehashed[number] = self.hash_of(line)
        if n_same + n_old + len(rehashed) + len(redone) < len(self.done):
            raise InputError(
                f"{self._name} has the results of another input, model or setting; give --output a "
                "new path, or run the earlier command"
            )
        if n_old:
            note_later(
                f"An earlier version wrote {n_old:,} of these results, and did not record how they "
                "were sampled. They are kept."
            )
        for number in redone:
            del self.done[number]
        with suppress(PermissionError):  # the file belongs to another user
            os.fchmod(self._file.fileno(), 0o600)
        if rehashed or redone or not self._is_tidy:
            self._rewrite(rehashed)
        return n_lines

    def _rewrite(self, rehashed: dict[int, str]) -> None:
        """Keep only the finished results, and replace the hashes of those in `rehashed`."""
        remove_leftovers_of(self._path)
        with replacing(self._path, durable=True) as tidy:
            for line, result in self._results():
                if result.get("error") or result["line"] not in self.done:
                    continue
                if result["line"] in rehashed:
                    line = self._encoded(result | {"line_hash": rehashed[result["line"]]})
                tidy.write(line.removesuffix(b"\n") + b"\n")
        self._file = self._open_alone()

    def write(self, result: Result) -> None:
        self._file.write(self._encoded(result))
        sync(self._file)

    def _encoded(self, result: Result) -> bytes:
        result = {"line": result["line"]} | result | {"max_tokens": self._max_tokens}
        return json.dumps(result).encode() + b"\n"


def _hash(job: bytes, line: bytes) -> str:
    return hashlib.sha256(job + line.removeprefix(BOM_UTF8).strip()).hexdigest()[:16]
