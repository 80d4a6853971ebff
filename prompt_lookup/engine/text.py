"""Stream a reply as text, piece by piece, and end it at the first stop string."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from prompt_lookup.chat.replies.reply_format import ReplyFormat
from prompt_lookup.chat.tokenizer import Tokenizer, check_tokenizer
from prompt_lookup.core.sampling import Constraint, MayBeJson
from prompt_lookup.core.target import checked_prompt
from prompt_lookup.decoder import Generation, Step
from prompt_lookup.engine.answer_mask import AnswerMask
from prompt_lookup.engine.building import reply_format_after
from prompt_lookup.engine.logprobs import Scored
from prompt_lookup.engine.query import stop_strings
from prompt_lookup.extensions.decoder import ExtendedDecoder


class Span(NamedTuple):
    text: str
    guessed: bool  # the text came from accepted guesses
    control: int | None = None  # the id, if `text` is the name of a control token


@dataclass(frozen=True)
class Piece:
    """What one pass adds to a reply. Text may lag behind the tokens, until it is certain."""

    spans: list[Span]
    tokens: list[int]  # without an EOS
    finish_reason: str | None = None  # on the last piece: "stop" or "length"
    step: Step | None = field(default=None, repr=False)  # None for a final piece that has no pass
    ends_in_eos: bool = False
    stop_string: str | None = None  # the stop string that ended the reply
    logprobs: Sequence[Scored] = ()  # the scores of `tokens`, if they were requested

    @property
    def text(self) -> str:
        return "".join(span.text for span in self.spans)

    @property
    def parts(self) -> list[str | int]:
        """The text with each control token as its id, which `encode_chat` accepts as content."""
        return [span.text if span.control is None else span.control for span in self.spans]


def stream_text(
    decoder: ExtendedDecoder,
    tokenizer: Tokenizer,
    prompt_ids: Sequence[int],
    max_tokens: int = 256,
    stop: str | Sequence[str] = (),
    *,
    continues: bool = False,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Iterator[Piece]:
    """Yield a piece for each pass. No character is split, and no stop string is emitted.

    Some tokenizers drop the space that begins a text. `continues` keeps it, for a reply that
    continues its prompt's text.
    """
    check_tokenizer(tokenizer)
    reply_format = (
        reply_format_after(tokenizer, checked_prompt(prompt_ids, decoder.model)) if stop else None
    )
    text = TextOfReply(
        tokenizer, decoder.model.eos_ids, stop, continues, decoder.grammar, reply_format
    )

    def on_wait(generation: Generation) -> None:
        if generation.in_prefill:
            progress(*prefill_progress(generation))

    for step in decoder.steps(prompt_ids, max_tokens, on_wait):
        yield (piece := text.add(step))
        if piece.finish_reason:
            return
    yield text.finish()


def prefill_progress(generation: Generation) -> tuple[int, int]:
    """Return the number of prompt tokens prefilled so far, and the number to prefill in total."""
    return (
        generation.cache.offset - generation.cached_tokens,
        generation.prompt_length - generation.cached_tokens,
    )


class TextOfReply:
    """Turns each pass of one reply into a piece."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        eos_ids: Collection[int],
        stop: str | Sequence[str],
        continues: bool,
        grammar: Constraint | None,
        reply_format: ReplyFormat | None,
    ) -> None:
        self._stream = _TextStream(tokenizer, stop_strings(stop), continues, reply_format)
        self._eos_ids = eos_ids
        # JSON that a stop string has cut is not complete, so it must not be reported as finished.
        self._reason_at_stop = (
            "length" if isinstance(grammar, MayBeJson) and grammar.is_json else "stop"
        )

    def add(self, step: Step) -> Piece:
        spans: list[Span] = []
        for i, token in enumerate(step.tokens):
            if token in self._eos_ids:
                return self._last(spans + self._stream.finish(), step.tokens[:i], step, True)
            spans += self._stream.add(token, guessed=i < len(step.tokens) - 1)
            if self._stream.stopped:
                return self._last(spans, step.tokens[: i + 1], step, False)
        return Piece(spans, list(step.tokens), None, step)

    def finish(self) -> Piece:
        """Return the final piece of a reply that has reached its limit."""
        return self._last(self._stream.finish(), [], None, False)

    def _last(self, spans: list[Span], tokens: list[int], step: Step | None, eos: bool) -> Piece:
        found = self._stream.stopped
        reason = self._reason_at_stop if found else "stop" if eos else "length"
        return Piece(spans, tokens, reason, step, eos, found)


class _TextStream:
    """Takes ids one at a time, and emits text once it can no longer change.

    A stop string applies only to the answer, unless it names a control token or a thought's marker.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stops: Sequence[str],
        continues: bool,
        reply_format: ReplyFormat | None,
    ) -> None:
        self.stopped: str | None = None  # the stop string that has been found
        self._tokenizer = tokenizer
        self._stops = stops
        self._mask = AnswerMask(reply_format) if stops and reply_format else None
        self._answer = ""  # the held text, with everything but the answer masked
        markers = (
            [x for thought in reply_format.format.thoughts for x in thought] if reply_format else []
        )
        self._count_anywhere = {
            stop
            for stop in stops
            if tokenizer.control_name(tokenizer.vocabulary.get(stop.strip(), -1))
            or any(marker in stop for marker in markers)
        }
        # A token decoded alone would lose its leading space, so it is decoded after the previous
        # token.
        self._context = tokenizer.encode("a", bos=False) if continues else []
        self._waiting: list[int] = []  # tokens whose text ends in half a character
        self._held: list[Span] = []  # single characters and control tokens that may begin a stop

    def add(self, token: int, guessed: bool) -> list[Span]:
        if name := self._tokenizer.control_name(token):
            self._decode(guessed, final=True)
            self._hold([Span(name, guessed, token)])
        else:
            self._waiting.append(token)
            self._decode(guessed, final=False)
        return self._release(final=False)

    def finish(self) -> list[Span]:
        self._decode(False, final=True)
        self._hold([], final=True)
        return self._release(final=True)

    def _decode(self, guessed: bool, final: bool) -> None:
        decode = self._tokenizer.decode
        new = decode(self._context + self._waiting)[len(decode(self._context)) :]
        if self._waiting and (final or (new and not new.endswith("\ufffd"))):
            self._hold([Span(character, guessed) for character in new])
            self._context = self._waiting
            self._waiting = []

    def _hold(self, spans: list[Span], final: bool = False) -> None:
        self._held += spans
        text = "".join(span.text for span in spans)
        self._answer += self._mask.add(text, final) if self._mask else text

    def _release(self, final: bool) -> list[Span]:
        whole = "".join(span.text for span in self._held)
        texts = {x: whole if x in self._count_anywhere else self._answer for x in self._stops}
        found = {stop: text.index(stop) for stop, text in texts.items() if stop in text}
        self.stopped = min(found, key=found.__getitem__, default=None)
        room = min(found.values(), default=len(whole))
        if not found and not final:  # hold back what may turn out to begin a stop string
            starts = (i for i in range(room) for x in texts if x.startswith(texts[x][i:]))
            room = next(starts, room)
        ready = []
        while self._held and len(self._held[0].text) <= room:
            ready.append(self._held.pop(0))
            room -= len(ready[-1].text)
            self._answer = self._answer[len(ready[-1].text) :]
        if self.stopped and room:  # the stop string begins inside a control token's name
            ready.append(Span(self._held[0].text[:room], self._held[0].guessed))

        spans: list[Span] = []
        for (guessed, control), run in groupby(ready, lambda span: span[1:]):
            spans += [Span("".join(s.text for s in run), guessed)] if control is None else run
        return spans
