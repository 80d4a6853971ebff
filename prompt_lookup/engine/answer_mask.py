"""Which characters of a reply are its answer, and not a thought or the markers around one."""

from prompt_lookup.chat.replies.events import Call, Text
from prompt_lookup.chat.replies.reply_format import ReplyFormat
from prompt_lookup.chat.replies.splitter import Splitter

_BLANK = "\ud800"  # half a character, which no stop string has


class AnswerMask:
    """Gives a reply's text back with all else blanked out, so that a search finds only answers."""

    def __init__(self, reply_format: ReplyFormat) -> None:
        self._splitter = Splitter(reply_format)
        self._in_answer = False
        self._undecided = ""  # it may yet turn out to open a thought, or to begin the answer

    def add(self, text: str, final: bool) -> str:
        """One character comes back for each that goes in, but some come back only later."""
        masked = "".join(self._add(character, None) for character in text)
        return masked + self._add("", "length") if final else masked

    def _add(self, character: str, finish_reason: str | None) -> str:
        text = self._undecided + character
        events = self._splitter.add(character, finish_reason)
        answer = [event for event in events if isinstance(event, Text | Call)]
        start = 0  # of the answer in `text`
        if self._splitter.is_thinking:
            self._in_answer = False
            start = len(text)
        elif answer and not self._in_answer:
            self._in_answer = True
            start = text.rfind(answer[0].text) if isinstance(answer[0], Text) else len(text)
        elif finish_reason:
            start = len(text)
        elif not self._in_answer:
            self._undecided = text
            return ""
        self._undecided = ""
        return _BLANK * max(start, 0) + text[max(start, 0) :]
