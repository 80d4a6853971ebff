"""Remove a part's indentation before the model sees it, and restore exactly that afterwards.

Models drop the indentation anyway. If the prompt kept it, lookup would miss at the start of every
line.
"""

import os
from collections import Counter

from prompt_lookup.editing.lines import Alignment, indent_of
from prompt_lookup.editing.parsing import outline


class Margin:
    def __init__(
        self, language: str, lines: list[str], in_strings: set[int], is_whole: bool = False
    ) -> None:
        """`in_strings` are the indices of those `lines` that begin inside a string."""
        self._language = language
        self._lines = lines
        filled = [i for i, line in enumerate(lines) if line.strip()]
        # A comment or a directive at the left edge does not show how deep the code is.
        code = [i for i in filled if i not in in_strings and not lines[i].startswith(("#", "//"))]
        self.text = os.path.commonprefix([indent_of(lines[i]) for i in code])
        # If a string reaches into the margin, its layout matters, and no string is shifted.
        self._spares_strings = any(
            not lines[i].startswith(self.text) for i in in_strings & {*filled}
        )
        # A part that begins inside such a string cannot be parsed to find the strings in the reply.
        if is_whole or (self._spares_strings and 0 in in_strings):
            self.text = ""
        spared = in_strings if self._spares_strings else set()
        self.shown = [x if i in spared else x.removeprefix(self.text) for i, x in enumerate(lines)]

    def restored(self, body: list[str]) -> list[str] | None:
        """Return the reply with its indentation restored, or None if the right depth is unclear."""
        if not (body and self._lines):
            return body
        first = self.shown[0]
        margin = self.text
        if indent_of(first) and body[0] == first.lstrip():
            return None  # this may be intended, but models also drop indentation by mistake
        if not margin:
            return body
        spared = outline(self._language, body).in_strings if self._spares_strings else set()
        lacking = [
            i
            for i, x in enumerate(body)
            if x.strip() and i not in spared and not x.startswith(margin)
        ]
        if not lacking:  # the model may have put the margin back by itself
            as_shown = _n_copied(body, self.shown)
            as_in_file = _n_copied(body, self._lines)
            is_plain = not indent_of(first) and indent_of(body[0]) == margin
            if is_plain and (as_in_file > as_shown or len(self._lines) == 1):
                return body
            if as_in_file >= as_shown:
                return None
        elif lacking == [0] and self._has_margin_from_second_line(body):
            return [margin + body[0], *body[1:]]

        result = [x if i in spared or not x.strip() else margin + x for i, x in enumerate(body)]
        for kind, i, i_end, j, j_end in Alignment(self.shown, body).get_opcodes():
            if kind == "equal":
                result[j:j_end] = self._lines[i:i_end]
        return result

    def _has_margin_from_second_line(self, body: list[str]) -> bool:
        if len(body) < 2 or body[1:2] != self._lines[1:2] or body[1] == self.shown[1]:
            return False
        return body[0] == self.shown[0] and _n_copied(body[1:], self._lines) > _n_copied(
            body[1:], self.shown
        )


def _n_copied(body: list[str], lines: list[str]) -> int:
    return (Counter(filter(str.strip, body)) & Counter(lines)).total()
