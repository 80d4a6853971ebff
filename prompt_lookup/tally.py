"""One reply's pieces added up: its text, its tokens and what they cost."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from prompt_lookup.text import Piece

_NOT_IN_JSON = ("parts", "picks", "stop_string")


@dataclass
class Tally:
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
