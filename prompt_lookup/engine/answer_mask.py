"""Find which characters of a reply are its answer, as opposed to a thought or its markers."""

from prompt_lookup.chat.replies.events import Call, Text
from prompt_lookup.chat.replies.reply_format import ReplyFormat
from prompt_lookup.chat.replies.splitter import Splitter

_BLANK = "\ud800"  # a lone surrogate, which no stop string contains


class AnswerMask:
    """Blanks out everything in a reply's text but the answer, for finding stop strings."""

    def __init__(self, reply_format: ReplyFormat) -> None:
        self._splitter = Splitter(reply_format)
        self._in_answer = False
        # Text that may still turn out to open a thought, or to begin the answer.
        self._undecided = ""

    def add(self, text: str, final: bool) -> str:
        """Return the masked text.

        There is one output character per input character, possibly delayed.
        """
        masked = "".join(self._add(character, None) for character in text)
        return masked + self._add("", "length") if final else masked

    def _add(self, character: str, finish_reason: str | None) -> str:
        text = self._undecided + character
        events = self._splitter.add(character, finish_reason)
        answer = [event for event in events if isinstance(event, Text | Call)]
        start = 0  # where the answer starts in `text`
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
