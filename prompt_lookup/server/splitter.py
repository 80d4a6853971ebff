"""Sort a reply into its thoughts, its text and its tool calls, as it arrives.

A whole message is built from the same events as a streamed one, so streaming cannot change it.
"""

import hashlib
from collections.abc import Iterator

from prompt_lookup import Piece
from prompt_lookup.server import calls
from prompt_lookup.server.events import Arguments, Call, End, Event, Text, Thought
from prompt_lookup.server.planner import Plan

_LONGEST_HEAD = 300  # characters after an opener; with no call by then, it was only prose


class Splitter:
    def __init__(self, plan: Plan, choice: int) -> None:
        self._plan, self._choice, self._style = plan, choice, plan.call_style
        self._state = "thought" if plan.thinking else "text" if plan.request.continues else "start"
        self._held = ""  # what has arrived and is not sorted yet
        self._thought_end = "</think>"
        self._trims = plan.thinking  # white space after a marker is only layout
        self._n_calls, self._call_text = 0, ""
        self._arguments: calls.JsonArguments | calls.XmlArguments = calls.JsonArguments()

    def add(self, piece: Piece) -> Iterator[Event]:
        self._held += piece.text
        self._call_text += piece.text
        final, state = piece.finish_reason is not None, None
        while state != self._state:  # each state reads what it can, and may hand over to the next
            state = self._state
            yield from getattr(self, f"_in_{state}")(final)
        if piece.finish_reason and self._state == "arguments" and not self._is_one_too_many:
            yield End("length", unfinished=self._call_text)
        elif piece.finish_reason:
            called = self._n_calls and piece.finish_reason == "stop"
            yield End("tool_calls" if called else piece.finish_reason, piece.stop_string)

    @property
    def is_thinking(self) -> bool:
        return self._state == "thought"

    @property
    def _is_one_too_many(self) -> bool:
        return self._plan.one_call and self._n_calls > 1

    def _in_start(self, final: bool) -> Iterator[Event]:
        """A thought can only begin a reply. Later on, its marker is mere text."""
        text = self._held.lstrip()
        for opening, end in calls.THOUGHTS.items():
            if text.startswith(opening):
                self._held, self._thought_end = text.removeprefix(opening), end
                self._state, self._trims = "thought", True
                return iter(())
        if final or not any(opening.startswith(text) for opening in calls.THOUGHTS):
            self._state = "text"
        return iter(())

    def _in_thought(self, final: bool) -> Iterator[Event]:
        text, has_ended = self._take_until((self._thought_end,), final)
        if has_ended:
            self._held = self._held.lstrip().removeprefix(self._thought_end)
            self._state, self._trims = "text", True
        if text:
            yield Thought(text)

    def _in_text(self, final: bool) -> Iterator[Event]:
        text, has_ended = self._take_until(calls.openers(self._style) if self._style else (), final)
        self._state = "head" if has_ended else "text"
        if text:
            yield Text(text)

    def _in_head(self, final: bool) -> Iterator[Event]:
        text = self._held.lstrip()
        if found := calls.HEADS[self._style].match(text):
            self._call_text, self._held, self._state = text, text[found.end() :], "arguments"
            schema = self._plan.schemas.get(found[1]) or {}
            is_xml = self._style == "xml"
            self._arguments = calls.XmlArguments(schema) if is_xml else calls.JsonArguments()
            self._n_calls += 1
            if not self._is_one_too_many:
                yield Call(self._call_id(), found[1])
        elif final or len(text) > _LONGEST_HEAD:
            prose = len(self._held) - len(text) + 1  # enough that the opener is not found again
            yield Text(self._held[:prose])
            self._held, self._state = self._held[prose:], "text"

    def _in_arguments(self, final: bool) -> Iterator[Event]:
        text, self._held = self._arguments.read(self._held)
        self._state = "tail" if self._arguments.done else "arguments"
        if text and not self._is_one_too_many:
            yield Arguments(text)

    def _in_tail(self, final: bool) -> Iterator[Event]:
        if found := calls.TAILS[self._style].match(self._held):
            self._held = self._held[found.end() :]
            goes_on = self._style == "list" and not found[0].endswith("]")
            self._state, self._trims = "head" if goes_on else "text", True
        elif not "</tool_call>".startswith(self._held.lstrip("} \n")):  # the model left it out
            self._state, self._trims = "text", True
        return iter(())

    def _take_until(self, markers: tuple[str, ...], final: bool) -> tuple[str, bool]:
        """The text that surely comes before any marker, and whether a marker follows it."""
        text = self._held.lstrip() if self._trims else self._held
        self._trims &= not text
        found, end = [text.index(marker) for marker in markers if marker in text], len(text)
        if found or (markers and not final):  # the white space before a marker is layout too
            end = len(text[: min(found, default=calls.certain_part(text, *markers))].rstrip())
        self._held = text[end:]
        return text[:end], bool(found)

    def _call_id(self) -> str:
        """Mistral's templates want nine letters or digits."""
        facts = self._plan.request.prompt_ids, self._choice, self._n_calls
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:9]
