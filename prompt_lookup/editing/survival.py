"""The rule for edits that need no permission: every token of the old text survives, in order.

Tokens are words, numbers and punctuation, inside strings and comments too. There are two
exceptions: a replacement that the instruction spells out, and a corrected spelling in prose.
"""

import re
from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate, chain
from typing import NamedTuple

from prompt_lookup.editing.instruction import Instruction, Tokens
from prompt_lookup.editing.lines import TOKEN, Alignment
from prompt_lookup.editing.spelling import is_correction

_VALUE = re.compile(r"\d[\d.]*|[Tt]rue|[Ff]alse")


class Change(NamedTuple):
    """Some tokens that replace others. Either side may be empty."""

    old: Tokens
    new: Tokens
    start: int  # the position of `old` among the old text's tokens
    new_start: int


class _Tokenized:
    """The tokens of some lines."""

    def __init__(self, lines: Sequence[str]) -> None:
        self.lines = [line.strip() for line in lines]
        by_line = list(map(TOKEN.findall, self.lines))
        self.tokens = tuple(chain.from_iterable(by_line))
        self.starts = [0, *accumulate(map(len, by_line))]  # the position of each line's tokens

    def lines_of(self, start: int, n_tokens: int) -> range:
        """Return the lines that hold these tokens, or the line at `start` if there are none."""
        last = start + max(n_tokens - 1, 0)
        return range(bisect_right(self.starts, start) - 1, bisect_right(self.starts, last))


class Comparison:
    """The changes between two texts. Lines are aligned first, and then the tokens within them."""

    def __init__(self, old_lines: Sequence[str], new_lines: Sequence[str]) -> None:
        self.old = old = _Tokenized(old_lines)
        self.new = new = _Tokenized(new_lines)
        self.changes: list[Change] = []
        for kind, i, i_end, j, j_end in Alignment(old.lines, new.lines).get_opcodes():
            if kind != "equal":
                was = old.tokens[old.starts[i] : old.starts[i_end]]
                now = new.tokens[new.starts[j] : new.starts[j_end]]
                self.changes += (
                    Change(was[a:a_end], now[b:b_end], old.starts[i] + a, new.starts[j] + b)
                    for kind, a, a_end, b, b_end in Alignment(was, now).get_opcodes()
                    if kind != "equal"
                )

    def losses(
        self, instruction: Instruction, is_prose: Callable[[str, int], bool]
    ) -> list[Change]:
        """Return the changes that break the rule. `is_prose` takes an old word and its line."""
        suspects = [change for change in self.changes if change.old]
        asked = {change for change in suspects if self._is_asked(change, instruction, is_prose)}
        # A replacement that is spelled out in one place also holds beside an insertion in another.
        swaps = {(*change.old, *change.new) for change in asked if len(change.new) == 1}

        def matches(old: str, new: str) -> bool:
            return old == new or (old, new) in swaps

        def is_permitted(change: Change) -> bool:
            line = self.old.lines_of(change.start, 1).start
            return change in asked or _survives(
                change.old,
                change.new,
                lambda a, b: matches(a, b) or (is_prose(a, line) and is_correction(a, b)),
            )

        lost = []
        expected: list[str] = []  # the old text with the permitted changes made
        done = 0
        for change in suspects:
            if is_permitted(change):
                expected += self.old.tokens[done : change.start] + change.new
                done = change.start + len(change.old)
            else:
                lost.append(change)
        expected += self.old.tokens[done:]
        # The alignment is fast but not always optimal, so the rule is also checked on the whole
        # text.
        return [] if not lost or _survives(expected, self.new.tokens, matches) else lost

    def _is_asked(
        self, change: Change, instruction: Instruction, is_prose: Callable[[str, int], bool]
    ) -> bool:
        if len(self.changes) == 1 and _is_value(change.old) and _is_value(change.new):
            return instruction.names("".join(change.new))  # as in "Change the port to 587"
        if change.new:
            if not instruction.may_name(change.old[0]):
                return False
            in_prose = is_prose(change.old[0], self.old.lines_of(change.start, 1).start)
            return instruction.replaces(change.old, change.new, ignore_case=in_prose)
        # A deletion is spelled out only together with both its neighbours: "f(a, b) becomes f(a)".
        around = self.old.tokens[max(change.start - 1, 0) : change.start + len(change.old) + 1]
        is_inside = len(around) == len(change.old) + 2
        return is_inside and instruction.replaces(around, (around[0], around[-1]))


def _is_value(tokens: Tokens) -> bool:
    return bool(_VALUE.fullmatch("".join(tokens)))


def _survives(old: Sequence[str], new: Sequence[str], matches: Callable[[str, str], bool]) -> bool:
    """Return True if each old token matches a new one, in order."""
    found = 0
    for token in new:
        if found < len(old) and matches(old[found], token):
            found += 1
    return found == len(old)
