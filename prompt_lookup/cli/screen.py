"""One reply as it arrives: its text on stdout, and all else on stderr."""

from __future__ import annotations

import signal
import sys
from collections.abc import Sequence
from typing import Any

import prompt_lookup as pl
from prompt_lookup.cli.command import harmless, note, release_notes, say, to_stderr
from prompt_lookup.cli.explain import LEGEND, explain, green
from prompt_lookup.cli.reply import Reply
from prompt_lookup.cli.settings import Settings

_LONG_PROMPT = 500  # tokens


class Screen:
    """Ctrl-C ends the `with` block after the current pass, and keeps what there is of the reply."""

    def __init__(self, args: Settings, tokenizer: pl.Tokenizer, reply: Reply) -> None:
        self._args, self._tokenizer, self._reply = args, tokenizer, reply
        self._stopping = self._has_status = False
        self._shown = 0  # how many of the reply's picks have been shown
        self._withheld: list[Any] = []  # with --explain, the text is printed only at the end
        self._prints_text = not (args.json or args.edit)

    def __enter__(self) -> Screen:
        self._handler = signal.signal(signal.SIGINT, self._on_interrupt)
        return self

    def _on_interrupt(self, *_: object) -> None:
        # Breaking off a pass spoils the cache. A chat needs it again, so there we end the pass.
        if self._stopping or not (self._args.chat or self._reply.picks):
            raise KeyboardInterrupt
        self._stopping = True

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> bool:
        signal.signal(signal.SIGINT, self._handler)
        self._status("")
        if self._reply.picks and self._prints_text:
            self._write(self._withheld)
            print(flush=True)
        return kind is KeyboardInterrupt

    def progress(self, done: int, total: int) -> None:
        if total > _LONG_PROMPT:
            line = f"Reading the prompt: {done:,} of {total:,} tokens"
            self._status("" if done == total else line)
            if done % 512 == 0 and not sys.stderr.isatty():
                note(line)
        if self._stopping:
            raise KeyboardInterrupt

    def show(self, piece: pl.Piece) -> None:
        """Show a piece, after it has been added to the reply."""
        args, reply = self._args, self._reply
        release_notes()
        if args.explain and piece.step:
            if not self._shown:
                say(LEGEND)
            before = reply.prompt_ids + reply.picks[: self._shown]
            color = args.color and sys.stderr.isatty()
            for line in explain(reply.passes, piece.step, before, self._tokenizer, color):
                to_stderr(line + "\n")
        self._shown = len(reply.picks)
        if args.explain:
            self._withheld += piece.spans
        elif self._prints_text:
            self._write(piece.spans)
        elif args.edit:
            self._status(f"Editing: line {reply.text.count(chr(10)) + 1:,}")
        if self._stopping:
            raise KeyboardInterrupt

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
