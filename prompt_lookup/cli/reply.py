"""The record of one reply, and its statistics as a line or as JSON."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import prompt_lookup as pl
from prompt_lookup.cli.command import INTERRUPTED, note
from prompt_lookup.cli.settings import Settings

_NOT_IN_JSON = ("parts", "picks", "stop_string")


@dataclass
class Reply:
    prompt_ids: list[int]
    text: str = ""
    tokens: list[int] = field(default_factory=list)
    passes: int = 0
    drafted: int = 0
    accepted: int = 0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    finish_reason: str = "interrupted"  # until the last piece says otherwise
    compare: dict[str, Any] | None = None
    parts: list[str | int] = field(default_factory=list)  # as a chat's history takes the text
    picks: list[int] = field(default_factory=list)  # `tokens`, and the EOS if there was one
    stop_string: str | None = None  # the one that ended the reply

    def add(self, piece: pl.Piece) -> None:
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
        self.stop_string = piece.stop_string
        self.finish_reason = piece.finish_reason or self.finish_reason

    @property
    def interrupted(self) -> bool:
        return self.finish_reason == "interrupted"

    @property
    def speed(self) -> float:
        """Tokens in a second, after the prompt's pass and with the EOS."""
        return (self.passes + self.accepted) / self.decode_seconds

    def record(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in _NOT_IN_JSON}

    def print_json(self, args: Settings, **more: Any) -> None:
        from prompt_lookup.loading.hub import default_model
        from prompt_lookup.machine import hardware, versions

        record = self.record()
        record |= {"model": args.model or default_model(), "drafter": args.drafter}
        record |= {"seed": args.seed, "versions": versions(), "hardware": hardware()}
        print(json.dumps(record | more), flush=True)


Answer = Callable[[Settings, list[int]], Reply]  # main.py's `answer`, given its decoder


def print_results(
    args: Settings,
    reply: Reply,
    decoder: pl.PromptLookupDecoder,
    stream: Callable[..., Iterable[pl.Piece]],
) -> None:
    """All that follows a reply's text: the statistics, and what --compare and --json add."""
    from prompt_lookup.cli.compare import compare  # here, because it imports this file

    _print_statistics(args, reply)
    if args.compare:
        compare(reply, decoder, stream)
    if args.json and not args.edit:
        reply.print_json(args)


def _print_statistics(args: Settings, reply: Reply) -> None:
    if reply.interrupted and not args.chat:
        return
    if reply.interrupted:
        note("Stopped.")
    elif reply.finish_reason == "length" and len(reply.tokens) == args.token_limit:
        note(f"The reply was cut at the limit of {args.token_limit} tokens; raise --max-tokens.")
    elif reply.finish_reason == "length":
        note("The reply was cut because the model's context is full; use a shorter prompt.")
    if not reply.picks:
        return
    line = f"Prompt: {len(reply.prompt_ids):,} tokens in {reply.prefill_seconds:.1f} s. "
    line += f"Reply: {len(reply.tokens):,} tokens"
    if reply.passes:
        line += f" at {reply.speed:.1f} tokens/s"
    note(line + (f", seed {args.seed}." if args.temp else "."))
    if reply.drafted:
        note(
            f"Drafts: {reply.accepted:,} of {reply.drafted:,} guesses kept, "
            f"{reply.passes:,} passes, {1 + reply.accepted / reply.passes:.2f} tokens per pass."
        )


def exit_status(reply: Reply) -> int:
    verdict = reply.compare["verdict"] if reply.compare else None
    if reply.interrupted or verdict == "interrupted":
        return INTERRUPTED
    return 1 if verdict == "bug" else 0
