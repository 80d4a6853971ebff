"""The caller's view of one reply: its text so far, its statistics and any error."""

import json
from collections import deque
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from prompt_lookup.chat.replies.splitter import thought_and_answer
from prompt_lookup.chat.tokenizer import Tokenizer
from prompt_lookup.decoder import Step
from prompt_lookup.engine.logprobs import Scored, score
from prompt_lookup.engine.request import Request
from prompt_lookup.engine.text import Piece, TextOfReply

_IN_JSON = ("text", "tokens", "passes", "drafted", "accepted", "prefill_seconds", "decode_seconds")


@dataclass(eq=False)
class Reply:
    request: Request
    # This callback runs on the engine's thread. It also receives the error that ends a reply.
    on_piece: Callable[[Piece | Exception], None] = lambda piece: None

    is_queued: bool = True
    cancelled: bool = False  # any thread may set this
    error: Exception | None = None
    finish_reason: str = "interrupted"  # the last piece replaces this
    stop_string: str | None = None  # the stop string that ended the reply

    text: str = ""
    parts: list[str | int] = field(default_factory=list)  # the text in the form of a chat message
    tokens: list[int] = field(default_factory=list)
    picks: list[int] = field(default_factory=list)  # `tokens`, and the EOS if there was one
    logprobs: list[Scored] = field(default_factory=list)

    cached_tokens: int = 0  # prompt tokens that needed no prefill
    passes: int = 0  # not counting the prefill
    drafted: int = 0
    accepted: int = 0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    compare: dict[str, Any] | None = None  # what `--compare` found
    trace: list[dict[str, Any]] = field(default_factory=list)  # each pass, for `--trace`

    def add(self, piece: Piece) -> None:
        if step := piece.step:
            picks = step.tokens[: len(piece.tokens) + piece.ends_in_eos]
            if self.picks:
                self.passes += 1
                self.drafted += len(step.draft.tokens)
                self.accepted += len(picks) - 1
                self.decode_seconds += step.seconds
            else:
                self.prefill_seconds = step.seconds
            self.picks += picks
        self.text += piece.text
        self.parts += piece.parts
        self.tokens += piece.tokens
        self.logprobs += piece.logprobs
        self.stop_string = piece.stop_string
        self.finish_reason = piece.finish_reason or self.finish_reason
        self.on_piece(piece)

    def fail(self, error: Exception) -> None:
        self.error = error
        self.on_piece(error)

    @property
    def prompt_ids(self) -> list[int]:
        return list(self.request.prompt_ids)

    @property
    def interrupted(self) -> bool:
        return self.finish_reason == "interrupted"

    @property
    def is_over(self) -> bool:
        return bool(self.error) or not self.interrupted

    @property
    def speed(self) -> float:
        """Tokens per second after the prefill, counting the EOS."""
        return (self.passes + self.accepted) / self.decode_seconds

    @property
    def why_cut(self) -> str:
        """The cause and the remedy, for a reply whose `finish_reason` is "length"."""
        if self.stop_string:
            return "by a stop string; drop that"
        if len(self.tokens) == self.request.max_tokens:
            return f"at the limit of {len(self.tokens)} tokens; raise --max-tokens"
        return "because the model's context is full; use a shorter prompt"

    @property
    def flaw(self) -> str | None:
        """The error message for a reply whose JSON was cut, or None."""
        if not (self.request.has_schema and self.finish_reason == "length"):
            return None
        with suppress(ValueError, RecursionError):  # perhaps only the EOS was cut off
            if isinstance(json.loads(self.thought_and_answer()[1]), dict | list | str):
                return None
        return f"the JSON was cut {self.why_cut}"

    def thought_and_answer(self) -> tuple[str, str]:
        return thought_and_answer(self.request.reply_format, self.text)

    def as_message(self, prefix: str = "") -> dict[str, Any]:
        """Return the reply as a chat message.

        `prefix` is the part of the reply that was in the prompt.
        """
        thought, answer = self.thought_and_answer()
        if answer == self.text:
            return {"role": "assistant", "content": [prefix, *self.parts]}
        return {"role": "assistant", "content": prefix + answer, "reasoning_content": thought}

    def record(self) -> dict[str, Any]:
        """Return the reply's keys for `--json` and `--batch`."""
        keys = *_IN_JSON, "finish_reason", "compare"
        record = {"prompt_ids": self.prompt_ids} | {key: vars(self)[key] for key in keys}
        record["thought"], record["answer"] = self.thought_and_answer()
        if self.request.has_schema:  # programs parse this text as JSON
            record["text"] = record["answer"]
        record["cached_tokens"] = self.cached_tokens
        if self.request.logprobs is not None:
            record["logprobs"] = [token.record() for token in self.logprobs]
        if self.flaw:
            record["error"] = self.flaw
        return record


class Transcriber:
    """Turns the steps of one reply into pieces of text, and adds those to the reply.

    A step may wait here until `flush`, which is best called while the device runs the next pass.
    """

    def __init__(self, reply: Reply, tokenizer: Tokenizer, eos_ids: Collection[int]) -> None:
        request = reply.request
        self._reply = reply
        self._tokenizer = tokenizer
        self._text = TextOfReply(
            tokenizer,
            eos_ids,
            request.stop,
            request.continues,
            request.grammar,
            request.reply_format,
        )
        self._waiting: deque[Step] = deque()
        self._has_last_step = False

    def add(self, step: Step, is_last: bool) -> None:
        self._waiting.append(step)
        self._has_last_step = is_last

    @property
    def can_wait(self) -> bool:
        """True if flushing can wait.

        It cannot if the reply is over, or may have reached a stop string.
        """
        return not (self._has_last_step or self._reply.request.stop)

    def flush(self) -> None:
        reply = self._reply
        while self._waiting and not reply.is_over:
            step = self._waiting.popleft()
            piece = self._text.add(step)
            if (n_rivals := reply.request.logprobs) is not None:
                logprobs = score(step, piece.tokens, n_rivals, self._tokenizer)
                piece = replace(piece, logprobs=logprobs)
            reply.add(piece)
        if self._has_last_step and not reply.is_over:
            reply.add(self._text.finish())
