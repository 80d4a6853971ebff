"""Split a reply into its thoughts, its answer and its tool calls, as it arrives.

A whole message is built from the same events as a streamed one, so streaming cannot change it.
"""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import replace

from prompt_lookup.chat.formats import CHANNEL, MESSAGE, TAGGED
from prompt_lookup.chat.messages import as_json, parsed
from prompt_lookup.chat.replies.arguments import JsonArguments, Reader, certain_part, reader_for
from prompt_lookup.chat.replies.events import Arguments, Call, End, Event, Text, Thought
from prompt_lookup.chat.replies.reply_format import ReplyFormat

_LONGEST_HEAD = 300  # characters after an opener; if no call has begun by then, it was prose
_RAW = ReplyFormat(TAGGED, in_answer=True)


def thought_and_answer(reply_format: ReplyFormat | None, text: str) -> tuple[str, str]:
    """Split a complete reply that was offered no tools into its thought and its answer."""
    events = list(Splitter(reply_format).add(text, "stop"))
    thought = "".join(event.text for event in events if isinstance(event, Thought))
    return thought, "".join(event.text for event in events if isinstance(event, Text))


class Splitter:
    """A state machine.

    Its state is one of the `_in_` methods, which reads text and picks the next state.
    """

    def __init__(self, reply_format: ReplyFormat | None, identity: object = None) -> None:
        """Without a format, everything is the answer.

        `identity` makes the call ids unique to this reply.
        """
        self._reply_format = reply_format = reply_format or _RAW
        self._format = format = reply_format.format
        self._identity = identity
        self._openers = format.openers if reply_format.tools else ()
        self._thought_end = reply_format.open_thought.end if reply_format.open_thought else ""
        self._state = self._in_text if reply_format.in_answer else self._in_start
        if self._thought_end:
            self._state = self._in_thought
        # Text that is not classified yet.
        self._held = format.header if self._state == self._in_start else ""
        self._trims = self._state == self._in_thought  # whitespace after a marker is dropped
        self._has_stopped = False  # the reply ended by itself, and not at a limit
        self._n_calls = 0
        self._call_text = ""
        self._arguments: Reader = JsonArguments()

    def add(
        self, text: str, finish_reason: str | None = None, stop_string: str | None = None
    ) -> Iterator[Event]:
        self._held += text
        self._call_text += text
        self._has_stopped = finish_reason == "stop"
        before = None
        while before != (self._state, len(self._held)):
            before = self._state, len(self._held)
            yield from self._state(finish_reason is not None)
        if finish_reason and self._state == self._in_arguments and not self._is_one_too_many:
            yield End("length", unfinished=self._call_text)
        elif finish_reason:
            called = self._n_calls and self._has_stopped
            yield End("tool_calls" if called else finish_reason, stop_string)

    @property
    def is_thinking(self) -> bool:
        return self._state in (self._in_thought, self._in_call_in_thought)

    @property
    def _is_one_too_many(self) -> bool:
        return self._reply_format.one_call and self._n_calls > 1

    def _in_start(self, final: bool) -> Iterator[Event]:
        """Look for a thought at the start.

        Later, its marker is plain text, except in formats with channels.
        """
        text = self._held.lstrip()
        may_open = any(thought.opening.startswith(text) for thought in self._format.thoughts)
        if not self._opens_thought() and (final or not may_open):
            self._state = self._in_text
        yield from ()

    def _opens_thought(self) -> bool:
        for opening, end in self._format.thoughts:
            if self._held.lstrip().startswith(opening):
                self._held = self._held.lstrip().removeprefix(opening)
                self._state = self._in_thought
                self._thought_end = end
                self._trims = True
                return True
        return False

    def _in_thought(self, final: bool) -> Iterator[Event]:
        text, marker = self._take_until((self._thought_end, *self._openers), final)
        if marker == self._thought_end:
            self._held = self._held.lstrip().removeprefix(marker)
            self._state = self._in_text
            self._trims = True
        elif marker:
            self._state = self._in_call_in_thought
        if text:
            yield Thought(text)

    def _in_call_in_thought(self, final: bool) -> Iterator[Event]:
        """Hold back a call inside a thought.

        If the thought is closed later, the call was only a draft.
        """
        text = self._held.lstrip()
        is_closed = self._thought_end in text
        may_be_a_call = len(text) <= _LONGEST_HEAD or re.match(self._format.head, text)
        if not is_closed and self._has_stopped and self._are_whole_calls(text):
            self._state = self._in_head
        elif is_closed or final or not may_be_a_call:
            yield Thought(self._skip_opener())
            self._state = self._in_thought

    def _are_whole_calls(self, text: str) -> bool:
        """Return True if the text is well-formed calls. No grammar has constrained them."""
        reply_format = replace(self._reply_format, open_thought=None, in_answer=True)
        *events, end = Splitter(reply_format).add(text, "stop")
        arguments: list[str] = []
        for event in events:
            if isinstance(event, Call) and event.name in reply_format.tools:
                arguments.append("")
            elif isinstance(event, Arguments) and arguments:
                arguments[-1] += event.text
            else:
                return False
        return end == End("tool_calls") and all(isinstance(parsed(x), dict) for x in arguments)

    def _in_text(self, final: bool) -> Iterator[Event]:
        format = self._format
        openings = [thought.opening for thought in format.thoughts if format.has_channels]
        text, marker = self._take_until((*self._openers, *openings, *format.silent), final)
        if marker in self._openers:
            self._state = self._in_head
        elif marker == CHANNEL:
            self._state = self._in_header
        elif marker and not self._opens_thought():
            self._held = self._held.lstrip().removeprefix(marker)
        if text:
            yield Text(text)

    def _in_header(self, final: bool) -> Iterator[Event]:
        """Read a channel header.

        One that addresses an unknown tool stays in the text, so the user sees it.
        """
        header, end, rest = self._held.partition(MESSAGE)
        if len(header) > _LONGEST_HEAD or "to=" in header:
            yield Text(self._skip_opener())
            self._state = self._in_text
        elif end and f"{CHANNEL}analysis" in header:
            self._held = self._format.thoughts[0].opening + rest
            self._opens_thought()
        elif end or final:
            self._held = rest
            self._state = self._in_text

    def _in_head(self, final: bool) -> Iterator[Event]:
        text = self._held.lstrip()
        if self._format.parser:
            self._state = self._in_borrowed
        elif found := re.match(self._format.head, text):
            self._call_text = text
            self._held = text[found.end() :]
            self._state = self._in_arguments
            self._arguments = reader_for(self._format, self._reply_format.tools.get(found[1]))
            yield from self._call(found[1])
        elif final or len(text) > _LONGEST_HEAD:
            yield Text(self._skip_opener())
            self._state = self._in_text

    def _in_arguments(self, final: bool) -> Iterator[Event]:
        text, self._held = self._arguments.read(self._held)
        self._state = self._in_tail if self._arguments.done else self._in_arguments
        if text and not self._is_one_too_many:
            yield Arguments(text)

    def _in_tail(self, final: bool) -> Iterator[Event]:
        if found := re.match(self._format.tail, self._held):
            self._held = self._held[found.end() :]
            goes_on = self._format.is_list and "]" not in found[0]
            self._state = self._in_head if goes_on else self._in_text
            self._trims = True
        # The model omitted the closer.
        elif not self._format.closer.startswith(self._held.lstrip("]} \n")):
            self._state = self._in_text
            self._trims = True
        yield from ()

    def _in_borrowed(self, final: bool) -> Iterator[Event]:
        """Pass everything between the markers to mlx-lm's parser.

        What it cannot parse stays as text.
        """
        format = self._format
        inside, closer, rest = self._held.lstrip().partition(format.closer)
        if not (closer or final):
            return
        assert format.parser
        tools = [
            {"type": "function", "function": {"name": name, "parameters": schema or {}}}
            for name, schema in self._reply_format.tools.items()
        ]
        try:
            found = format.parser(inside.removeprefix(format.openers[0]), tools) if closer else []
            calls = [
                (call["name"], as_json(dict(call["arguments"])))
                for call in (found if isinstance(found, list) else [found])
            ]
        except Exception:  # each parser raises its own kind of error
            calls = []
        self._held = rest
        self._state = self._in_text
        self._trims = bool(calls)
        if not calls:
            yield Text(inside + closer)
        for name, arguments in calls:
            yield from self._call(name)
            if not self._is_one_too_many:
                yield Arguments(arguments)

    def _call(self, name: str) -> Iterator[Event]:
        self._n_calls += 1
        if not self._is_one_too_many:
            facts = repr((self._identity, self._n_calls)).encode()
            # Mistral requires nine characters.
            yield Call(hashlib.sha256(facts).hexdigest()[:9], name)

    def _skip_opener(self) -> str:
        """Consume the start of an opener that turned out to be prose, so that it is not found
        again.
        """
        n = len(self._held) - len(self._held.lstrip()) + 1
        taken = self._held[:n]
        self._held = self._held[n:]
        self._trims = False
        return taken

    def _take_until(self, markers: tuple[str, ...], final: bool) -> tuple[str, str]:
        """Return the text that certainly precedes any marker, and the marker that follows it, if
        any.
        """
        text = self._held.lstrip() if self._trims else self._held
        self._trims &= not text
        end = len(text) if final else certain_part(text, *markers)
        # One marker may be a prefix of another, so the longest wins, and it may still be
        # incomplete.
        found = [(text.index(x), -len(x), x) for x in markers if x in text]
        start, _, marker = min(found, default=(end, 0, ""))
        if not final and any(x.startswith(text[start:]) and x != text[start:] for x in markers):
            marker = ""
        if marker or (markers and not final):  # whitespace before a marker is dropped too
            end = len(text[:start].rstrip())
        self._held = text[end:]
        return text[:end], marker
