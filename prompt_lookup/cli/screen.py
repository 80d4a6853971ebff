"""Print one reply as it arrives: its text on stdout, and everything else on stderr."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby, zip_longest
from time import perf_counter

import prompt_lookup as pl
from prompt_lookup.chat.replies.events import Text, Thought
from prompt_lookup.chat.replies.splitter import Splitter
from prompt_lookup.cli.explain import LEGEND, explain, green
from prompt_lookup.cli.progress import Progress
from prompt_lookup.cli.settings import ReplySettings
from prompt_lookup.cli.stderr import escape_controls, note, release_notes, say, to_stderr
from prompt_lookup.core.runner import Runner
from prompt_lookup.decoder import Generation
from prompt_lookup.engine.reply import Reply, Transcriber
from prompt_lookup.engine.request import Request
from prompt_lookup.engine.text import Span, prefill_progress
from prompt_lookup.measuring.costs import warm_up
from prompt_lookup.system import signals
from prompt_lookup.trace.record import pass_record

_LONG_PROMPT = 500  # tokens


class Screen:
    """Prints one reply.

    A signal ends the `with` block after the current pass, and the reply so far is kept.
    """

    def __init__(
        self, args: ReplySettings, model: Runner, tokenizer: pl.Tokenizer, request: Request
    ) -> None:
        self.reply = reply = Reply(request, self._show_piece)
        self._args = args
        self._tokenizer = tokenizer
        self._transcriber = Transcriber(reply, tokenizer, model.eos_ids)
        self._works_ahead = model.traits.is_async
        self._generation: Generation | None = None
        if request.reply_format is None and not vars(args).get("raw"):
            note("The model has no chat template, so it continues the text, as with --raw.")
        if args.compare:
            warm_up(model, request.prompt_ids)
        self._began = perf_counter()
        self._progress = Progress()
        self._before = reply.prompt_ids  # the text before the next piece that is explained
        self._passes = 0
        self._withheld: list[Span] = []  # with --explain, the text is printed only at the end
        self._prints_text = not args.json and args.mode != "edit"
        # In a chat or under a schema, stdout gets only the answer. The model's thinking goes to
        # stderr.
        is_chat = args.mode == "chat"
        is_sorted = is_chat or reply.request.has_schema
        self._splitter = Splitter(reply.request.reply_format if is_sorted else None)
        self._unsorted = ""  # text that the splitter has received and not yet returned
        self._guessed: list[bool] = []  # for each character of `_unsorted`
        self._in_thought = False
        # Interrupting a pass corrupts the cache. A chat needs the cache again, so it finishes the
        # pass.
        self._deferred = signals.deferred(lambda: is_chat or bool(reply.picks))

    def __enter__(self) -> Screen:
        self._deferred.__enter__()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> bool:
        self._deferred.__exit__(None, None, None)
        self._transcriber.flush()
        self._generation = None  # otherwise keeping the reply would keep its cache in memory
        self._progress.clear()
        if self.reply.picks and self._prints_text:
            self._write(self._withheld, "stop")
            print(flush=True)
        return kind is KeyboardInterrupt

    def show(self, step: pl.Step) -> None:
        """Print a pass's text. On an asynchronous device, the next pass is started first."""
        assert self._generation
        is_first = not self.reply.picks
        if is_first:  # restoring a stored prefix takes time too
            step.seconds = perf_counter() - self._began
        self._transcriber.add(step, self._generation.finished)
        if is_first or not (self._works_ahead and self._transcriber.can_wait):
            self._transcriber.flush()
        if not self.reply.is_over:
            signals.check()

    def on_wait(self, generation: Generation) -> None:
        """Use the time after a chunk of the prompt, or while the device is busy with a pass."""
        self._generation = generation
        if generation.in_prefill:
            self.reply.cached_tokens = generation.cached_tokens
            self._show_prefill(*prefill_progress(generation))
        else:
            self._transcriber.flush()

    def _show_prefill(self, done: int, total: int) -> None:
        if done == total:
            self._progress.clear()
        elif total > _LONG_PROMPT:
            self._progress.show(f"Reading the prompt: {done:,} of {total:,} tokens", done / total)
        if done < total:
            signals.check()

    def _show_piece(self, piece: pl.Piece | Exception) -> None:
        """Print a piece that has already been added to the reply."""
        assert not isinstance(piece, Exception)  # only the engine delivers errors this way
        args = self._args
        reply = self.reply
        release_notes()
        if args.trace and piece.step:
            reply.trace.append(pass_record(piece))
        if args.explain and piece.step:
            if not self._passes:
                say(LEGEND)
            color = args.color and sys.stderr.isatty()
            n_used = len(piece.tokens) + piece.ends_in_eos  # a stop string may end the pass early
            step = replace(
                piece.step, rows=piece.step.rows[:n_used], tokens=piece.step.tokens[:n_used]
            )
            for line in explain(self._passes, step, self._before, self._tokenizer, color):
                to_stderr(line + "\n")
            self._before += piece.step.tokens
            self._passes += 1
        if args.explain:
            self._withheld += piece.spans
        elif self._prints_text:
            self._write(piece.spans)
        elif args.mode == "edit":
            self._progress.show(f"Editing: line {reply.text.count(chr(10)) + 1:,}")

    def _write(self, spans: Sequence[Span], finish_reason: str | None = None) -> None:
        text = "".join(span.text for span in spans)
        self._unsorted += text
        self._guessed += [span.guessed for span in spans for _ in span.text]
        for event in self._splitter.add(text, finish_reason):
            if self._in_thought and not isinstance(event, Thought):
                to_stderr("\n\n")
            self._in_thought = isinstance(event, Thought) and not self._args.quiet
            if isinstance(event, Text | Thought):
                end = self._unsorted.find(event.text) + len(event.text)
                guessed = self._guessed[end - len(event.text) : end]
                self._unsorted = self._unsorted[end:]
                self._guessed = self._guessed[end:]
                if isinstance(event, Text):
                    self._print(event.text, guessed)
                elif self._in_thought:
                    to_stderr(escape_controls(event.text))

    def _print(self, text: str, guessed: Sequence[bool]) -> None:
        color = self._args.color
        for is_guess, run in groupby(zip_longest(text, guessed), lambda pair: pair[1]):
            shown = "".join(character for character, _ in run)
            shown = escape_controls(shown) if color or sys.stdout.isatty() else shown
            sys.stdout.write(green(shown, bool(is_guess and color)))
        sys.stdout.flush()
