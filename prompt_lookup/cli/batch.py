"""`--batch`: read a file of requests or records, and write one result for each."""

import json
import sys
from dataclasses import replace
from functools import partial
from select import select
from time import monotonic
from typing import Any

from prompt_lookup.batch.batch import Batch
from prompt_lookup.cli import from_flags
from prompt_lookup.cli.batch_input import BatchInput
from prompt_lookup.cli.batch_output import Output
from prompt_lookup.cli.command import run_idle_hooks
from prompt_lookup.cli.csv_output import TableOutput, wants_table
from prompt_lookup.cli.inputs import Inputs, check_output, gather, load_model
from prompt_lookup.cli.progress import Progress
from prompt_lookup.cli.results import provenance
from prompt_lookup.cli.settings import BatchSettings
from prompt_lookup.cli.stderr import note, release_notes, say
from prompt_lookup.core.errors import InputError
from prompt_lookup.core.runner import Runner
from prompt_lookup.engine.fingerprint import fingerprint
from prompt_lookup.loading.hub import default_model
from prompt_lookup.system import signals

_IDLE = 0.1  # seconds to wait for a pipe, when there is nothing else to do


def run(args: BatchSettings) -> int:
    given = gather(args)
    requests = BatchInput(args.batch, given.prompt)
    output = _open_output(args, given, requests)
    model, tokenizer = load_model(args)
    engine = from_flags.engine(args, given, model, tokenizer)
    batch = Batch(engine, given.query, args.model or default_model())
    if output and output.done:
        requests.store()  # a pipe must be read to its end to check the results against it
    entries = filter(None, requests.entries()) if requests.is_stored else ()
    lines = ((entry.number, entry.data) for entry in entries)
    job = partial(_job, args, given, model)
    n_requests = output.resume(job, lines) if output else sum(1 for _ in lines)
    printer = _Printer(args, output, n_requests)
    release_notes()
    # Signals are handled between passes, so that no result is lost or partly written.
    with signals.deferred():
        try:
            _answer(requests, given.prompt, batch, printer)
        except (KeyboardInterrupt, SystemExit):
            for result in batch.finished():
                printer.show(result)
            rest = "run it again to resume" if args.output else "the other lines have no result"
            printer.sum_up(f" Stopped; {rest}.")
            raise
    if not printer.done:
        raise InputError(f'{args.batch} has no requests; give lines like {{"prompt": "..."}}')
    printer.sum_up("")
    return 1 if printer.failed else 0


def _open_output(args: BatchSettings, given: Inputs, requests: BatchInput) -> Output | None:
    if not args.output:
        return None
    check_output(args.output, "--output", args)
    if not args.json and wants_table(args.output):
        return TableOutput(args.output, args, given, requests)
    return Output(args.output, args, given)


def _job(args: BatchSettings, given: Inputs, model: Runner, max_tokens: int | None) -> bytes:
    """Return the fingerprint that this batch would have with the given --max-tokens."""
    schema = given.query.json_schema
    settings = replace(args, max_tokens=max_tokens).deciding()
    return fingerprint(model, settings | {"prompt": given.prompt, "json_schema": schema})


def _answer(requests: BatchInput, instruction: str, batch: Batch, printer: "_Printer") -> None:
    output = printer.output

    def step() -> None:
        for result in batch.step(in_order=not output):
            printer.show(result)
        signals.check()
        printer.progress()
        run_idle_hooks()

    for entry in requests.entries():
        if entry is None:  # more lines may come, but the running replies must not wait for them
            step()
            if not batch:
                select([requests.file], [], [], _IDLE)
        elif not (output and entry.number in output.done):
            labels: dict[str, Any] = {"line": entry.number}
            if output:
                labels["line_hash"] = output.hash_of(entry.data)
            if entry.record is None:
                batch.add(entry.request, instruction, **labels)
            else:
                batch.add(entry.request, id=entry.record.get("id"), record=entry.record, **labels)
        while batch.is_full:
            step()
    while batch:
        step()


class _Printer:
    """Writes results to stdout or --output, and progress to stderr."""

    def __init__(self, args: BatchSettings, output: Output | None, total: int) -> None:
        """`total` is the number of requests, or 0 if they come from a pipe."""
        self.output = output
        self.done = len(output.done) if output else 0
        self.failed = 0
        self._n_cut = output.n_cut if output else 0
        self._tokens = self._reused = 0
        self._total = total
        self._n_resumed = self.done
        self._provenance = provenance(args)
        self._progress = Progress(may_overwrite=bool(output) or not sys.stdout.isatty())
        self._began = monotonic()

    def show(self, result: dict[str, Any]) -> None:
        result = result if result.get("error") else result | self._provenance
        if self.output:
            self.output.write(result)
        else:
            print(json.dumps(result), flush=True)
        self._reused += result.get("cached_tokens", 0)
        self.done += 1
        self.failed += bool(result.get("error"))
        self._n_cut += result.get("finish_reason") == "length" and not result.get("error")
        self._tokens += len(result.get("tokens", ()))

    def progress(self) -> None:
        n_to_do = self._total - self._n_resumed
        share_done = (self.done - self._n_resumed) / n_to_do if n_to_do > 0 else 0
        self._progress.show(self._state(), share_done)

    def sum_up(self, more: str) -> None:
        self._progress.clear()
        saved = f" Stored prefixes saved {self._reused:,} tokens." if self._reused else ""
        note(f"{self._state()}. The drafter was {self._provenance['drafter']}.{saved}{more}")
        if self._n_cut:
            say(f"{self._n_cut:,} of the replies were cut short; --max-tokens allows longer ones.")
        if self.failed:
            say(f'error: {self.failed:,} of the requests failed; see "error" in their results')

    def _state(self) -> str:
        speed = self._tokens / max(monotonic() - self._began, 1e-3)
        of_all = f" of {self._total:,}" if self._total else ""
        return (
            f"Requests done: {self.done:,}{of_all}, "
            f"with {self._tokens:,} tokens at {speed:.1f} tokens/s"
        )
