"""`--batch`: a file of requests in, and one line of JSON out for each."""

import json
import shutil
import sys
from collections.abc import Iterator
from io import BufferedIOBase
from select import select
from tempfile import TemporaryFile
from time import monotonic
from typing import Any

from prompt_lookup.batch.batch import Batch
from prompt_lookup.chat.tokenizer import Tokenizer
from prompt_lookup.cli import from_flags, texts
from prompt_lookup.cli.batch_output import Output
from prompt_lookup.cli.command import at_end, run_idle_hooks
from prompt_lookup.cli.inputs import Inputs
from prompt_lookup.cli.results import provenance
from prompt_lookup.cli.settings import Settings
from prompt_lookup.cli.stderr import note, release_notes, say, to_stderr
from prompt_lookup.core.errors import InputError, reading
from prompt_lookup.core.runner import Runner
from prompt_lookup.engine.fingerprint import fingerprint
from prompt_lookup.system import signals

_PAUSE = 10  # seconds between two lines of progress, where stderr is not a terminal
_IDLE = 0.1  # seconds to wait for a pipe, when there is nothing else to do


def run(args: Settings, given: Inputs, model: Runner, tokenizer: Tokenizer) -> int:
    assert given.requests
    defaults = args.of_a_request | {"system": args.system, "raw": args.raw}
    defaults |= {"instruction": given.prompt, "prefill_response": args.prefill_response}
    engine = from_flags.engine(args, given, model, tokenizer)
    batch = Batch(engine, defaults | {"json_schema": given.schema})
    requests = given.requests
    n_requests = None
    if given.output:
        settings = args.deciding() | {"prompt": given.prompt, "json_schema": given.schema}
        requests, n_requests = _resumed(requests, given.output, fingerprint(model, settings))
    printer = _Printer(args, given.output, n_requests)
    release_notes()
    # A signal takes effect between passes, so that no result is lost or cut short on its way out.
    with signals.deferred():
        try:
            _answer(requests, batch, printer)
        except (KeyboardInterrupt, SystemExit):
            for result in batch.finished():
                printer.show(result)
            rest = "the same command goes on" if args.output else "the other lines have no result"
            printer.sum_up(f" Stopped; {rest}.")
            raise
    if not printer.done:
        raise InputError(f'{args.batch} has no requests; give lines like {{"prompt": "..."}}')
    printer.sum_up("")
    return 1 if printer.failed else 0


def _resumed(
    requests: BufferedIOBase, output: Output, job: bytes
) -> tuple[BufferedIOBase, int | None]:
    """The requests from their start again, if the output fits them; and their number, if known."""
    if not (requests.seekable() or output.done):
        output.resume(job, ())
        return requests, None
    if not requests.seekable():
        piped = requests
        requests = at_end.enter_context(TemporaryFile())  # noqa: SIM115
        shutil.copyfileobj(piped, requests)
        requests.seek(0)
    start = requests.tell()

    def lines() -> Iterator[bytes]:
        yield from (line or b"" for line in texts.lines_as_they_come(requests))
        requests.seek(start)

    output.resume(job, lines())
    return requests, sum(bool(line.strip()) for line in lines())


def _answer(file: BufferedIOBase, batch: Batch, printer: "_Printer") -> None:
    output = printer.output

    def step() -> None:
        for result in batch.step(in_order=not output):
            printer.show(result)
        signals.check()
        printer.progress()
        run_idle_hooks()

    number = 0
    for data in texts.lines_as_they_come(file):
        if data is None:  # more may come, but the replies must not wait for it
            step()
            if not batch:
                select([file], [], [], _IDLE)
            continue
        number += 1
        if data.removeprefix(b"\xef\xbb\xbf").strip() and not (output and number in output.done):
            labels = {"line_hash": output.hash_of(data)} if output else {}
            batch.add(_request(data, number), line=number, **labels)
        while batch.is_full:
            step()
    while batch:
        step()


def _request(data: bytes, number: int) -> object:
    """The line's JSON, or the error that says why it has none."""
    try:
        if len(data) > texts.MAX_BYTES:
            raise InputError(f"line {number} is past the limit of {texts.LIMIT}; shorten it")
        with reading(f"line {number}", "write each request as one line of JSON"):
            request = json.loads(texts.as_text(data, f"line {number}"))
            json.dumps(request, allow_nan=False)  # its id is printed, and NaN is not JSON
        return request
    except InputError as error:
        return error


class _Printer:
    """Results go to stdout or to --output, and progress to stderr."""

    def __init__(self, args: Settings, output: Output | None, total: int | None) -> None:
        self.output = output
        self.done = len(output.done) if output else 0
        self.failed = 0
        self._n_cut = output.n_cut if output else 0
        self._tokens = self._reused = 0
        self._of_all = f" of {total:,}" if total else ""
        self._provenance = provenance(args)
        self._overwrites = sys.stderr.isatty() and not args.quiet
        self._overwrites &= bool(output) or not sys.stdout.isatty()
        self._began = self._noted = monotonic()

    def show(self, result: dict[str, Any]) -> None:
        result = result if "error" in result else result | self._provenance
        if self.output:
            self.output.write(result)
        else:
            print(json.dumps(result), flush=True)
        self._reused += result.get("cached_tokens", 0)
        self.done += 1
        self.failed += "error" in result
        self._n_cut += result.get("finish_reason") == "length"
        self._tokens += len(result.get("tokens", ()))

    def progress(self) -> None:
        if self._overwrites:
            to_stderr(f"\r\x1b[K{self._state()}")
        elif monotonic() > self._noted + _PAUSE:
            self._noted = monotonic()
            note(self._state())

    def sum_up(self, more: str) -> None:
        if self._overwrites:
            to_stderr("\r\x1b[K")
        saved = f" Stored prefixes saved {self._reused:,} tokens." if self._reused else ""
        note(f"{self._state()} The drafter was {self._provenance['drafter']}.{saved}{more}")
        if self._n_cut:
            note(f"{self._n_cut:,} of the replies were cut short; --max-tokens allows longer ones.")
        if self.failed:
            say(f'error: {self.failed:,} of the requests failed; see "error" in their results')

    def _state(self) -> str:
        speed = self._tokens / max(monotonic() - self._began, 1e-3)
        return (
            f"Requests done: {self.done:,}{self._of_all}, "
            f"with {self._tokens:,} tokens at {speed:.1f} tokens/s."
        )
