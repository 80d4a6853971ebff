"""One reply as it arrives: its text on stdout, and all else on stderr."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import prompt_lookup as pl
from prompt_lookup.cli import signals
from prompt_lookup.cli.command import harmless, note, release_notes, say, to_stderr
from prompt_lookup.cli.explain import LEGEND, explain, green
from prompt_lookup.cli.settings import Settings
from prompt_lookup.engine.reply import Reply
from prompt_lookup.trace.record import pass_record

_LONG_PROMPT = 500  # tokens


class Screen:
    """A signal ends the `with` block after the current pass, and keeps the reply so far."""

    def __init__(self, args: Settings, tokenizer: pl.Tokenizer, reply: Reply) -> None:
        self._args, self._tokenizer, self._reply = args, tokenizer, reply
        self._has_status = False
        self._before = reply.prompt_ids  # the text before the next piece that is explained
        self._passes = 0
        self._shown = 0  # tokens; a signal waits until all that were made have been shown
        self._withheld: list[Any] = []  # with --explain, the text is printed only at the end
        self._prints_text = not (args.json or args.edit)
        # Breaking off a pass spoils the cache. A chat needs it again, so there we end the pass.
        self._deferred = signals.deferred(lambda: args.chat or bool(reply.picks))
        reply.on_prefill = self._progress

    def __enter__(self) -> Screen:
        self._deferred.__enter__()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> bool:
        self._deferred.__exit__(None, None, None)
        self._status("")
        if self._reply.picks and self._prints_text:
            self._write(self._withheld)
            print(flush=True)
        return kind is KeyboardInterrupt

    def _progress(self, done: int, total: int) -> None:
        if total > _LONG_PROMPT:
            line = f"Reading the prompt: {done:,} of {total:,} tokens"
            self._status("" if done == total else line)
            if done % 512 == 0 and not sys.stderr.isatty():
                note(line)
        if done < total:
            signals.check()

    def show(self, piece: pl.Piece) -> None:
        """Show a piece, after it has been added to the reply."""
        args, reply = self._args, self._reply
        release_notes()
        if args.trace and piece.step:
            reply.trace.append(pass_record(piece))
        if args.explain and piece.step:
            if not self._passes:
                say(LEGEND)
            color = args.color and sys.stderr.isatty()
            for line in explain(self._passes, piece.step, self._before, self._tokenizer, color):
                to_stderr(line + "\n")
            self._before += piece.step.tokens
            self._passes += 1
        if args.explain:
            self._withheld += piece.spans
        elif self._prints_text:
            self._write(piece.spans)
        elif args.edit:
            self._status(f"Editing: line {reply.text.count(chr(10)) + 1:,}")
        self._shown += len(piece.tokens)
        if self._shown == len(reply.tokens) and not reply.is_over:
            signals.check()

    def _write(self, spans: Sequence[Any]) -> None:
        color = self._args.color
        for span in spans:
            shown = harmless(span.text) if color or sys.stdout.isatty() else span.text
            sys.stdout.write(green(shown, span.guessed and color))
        sys.stdout.flush()

    def _status(self, line: str) -> None:
        """A line that the next one overwrites."""
        if (line or self._has_status) and sys.stderr.isatty() and not self._args.quiet:
            to_stderr(f"\r\x1b[K{line}")
            self._has_status = bool(line)
