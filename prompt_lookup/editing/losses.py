"""What an edit would lose: lines of code or text, comments, calls, modifiers, and parts of lines.

A line that was changed is not lost, and neither is one that was moved, split or joined. So we
compare words, and count a line as lost if most of its words are gone.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from keyword import iskeyword
from typing import NamedTuple

from prompt_lookup.editing.document import Document
from prompt_lookup.editing.lines import Alignment

_MODIFIERS = set(
    "abstract async await const constexpr export extern final inline mut mutating noexcept "  # noqa: SIM905
    "override private protected pub public readonly static synchronized throws unsafe virtual "
    "volatile".split()
)
_STRING = r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'"""
_CALL = re.compile(r"(\w+)!?\(")
_SETS_A_KEY = re.compile(r"\W*[\w.-]+\W?\s*[:=]")
_NOTHING = re.compile(r"(\.\.\.|…|todo!\(\)|unimplemented!\(\)|raise NotImplementedError.*);?")
_ALIKE = 0.7  # of their letters; then one word is the other, respelt
_PHRASE = 4  # words; a text may lose fewer in one place, as when its grammar is mended


class _Line(NamedTuple):
    number: int  # from 0
    words: tuple[str, ...]
    sets_a_key: bool  # as in `name = value`; such a line stays as long as its first word does


@dataclass
class Losses:
    lines: list[int] = field(default_factory=list)  # of code, or of a text
    comments: list[int] = field(default_factory=list)
    words: list[str] = field(default_factory=list)  # calls, modifiers, and parts of other lines


def losses(old: Document, new: Document, renames: Mapping[str, str]) -> Losses:
    def renamed(lines: Sequence[str]) -> list[str]:
        return [re.sub(r"\w+", lambda word: renames.get(word[0], word[0]), x) for x in lines]

    found = Losses()
    if old.is_prose:
        found.lines, found.words = _gone(
            _text(renamed(old.lines)), _text(renamed(new.lines)), is_text=True
        )
        return found
    # In a file that does not parse, we cannot tell code from comments.
    was, now = (renamed(x.lines if old.outline.errors else x.outline.code) for x in (old, new))
    found.lines, parts = _gone(_code(was), _code(now), is_text=False)
    comments = _comments(renamed(old.lines), was), _comments(renamed(new.lines), now)
    found.comments, phrases = _gone(*comments, is_text=True)
    vital = _calls_and_modifiers(was) - _calls_and_modifiers(now)
    found.words = [*(vital or parts), *phrases]
    return found


def _text(lines: Sequence[str]) -> list[_Line]:
    return [_Line(i, tuple(re.findall(r"\w+", x.lower())), False) for i, x in enumerate(lines)]


def _code(lines: Sequence[str]) -> list[_Line]:
    """A string counts as one word."""
    return [
        _Line(i, tuple(re.findall(rf"{_STRING}|\w+", line)), bool(_SETS_A_KEY.match(line)))
        for i, line in enumerate(lines)
    ]


def _comments(lines: Sequence[str], code: Sequence[str]) -> list[_Line]:
    """The words of each line that are not those of its code."""
    return [
        line._replace(words=tuple((Counter(line.words) - Counter(own.words)).elements()))
        for line, own in zip(_text(lines), _text(code), strict=True)
    ]


def _calls_and_modifiers(code: Sequence[str]) -> Counter[str]:
    calls = (name for line in code for name in _CALL.findall(line) if not iskeyword(name))
    words = (word for line in _code(code) for word in line.words)
    return Counter([*(f"{name}()" for name in calls), *filter(_MODIFIERS.__contains__, words)])


def _gone(was: list[_Line], now: list[_Line], is_text: bool) -> tuple[list[int], list[str]]:
    """The numbers of the lines that are lost, and the words that other lines have lost."""
    lost: list[int] = []
    dropped: list[str] = []
    for old_lines, new_lines in _changed_runs(was, now):
        old = [_kind_of(word) for line in old_lines for word in line.words]
        new = [_kind_of(word) for line in new_lines for word in line.words]
        stays: list[bool] = []
        fewer = Counter(old) - Counter(new)  # a word that has only changed its place is not here
        for kind, i, i_end, j, j_end in Alignment(old, new).get_opcodes():
            before = old[i:i_end]
            after = new[j:j_end]
            stays += [kind == "equal" or _is_respelt(word, after) for word in before]
            missing = [word for word in before if fewer[word] and word != "0"]
            is_a_phrase = len(missing) - len(after) >= _PHRASE
            if is_a_phrase if is_text else missing and not after:
                dropped.append(" ".join(missing[:_PHRASE]))
        for line in old_lines:
            if not _has_stayed(line, stays[: len(line.words)]):
                lost.append(line.number)
            del stays[: len(line.words)]
    return lost, dropped


def _changed_runs(was: list[_Line], now: list[_Line]) -> Iterator[tuple[list[_Line], list[_Line]]]:
    """Old lines, and the new ones that stand in their place. Those that have moved are left out."""
    was = [line for line in was if line.words]
    now = [line for line in now if line.words]
    old = [line.words for line in was]
    new = [line.words for line in now]
    missing = Counter(old) - Counter(new)
    gained = Counter(new) - Counter(old)
    for kind, i, i_end, j, j_end in Alignment(old, new).get_opcodes():
        if kind != "equal":
            yield (
                [line for line in was[i:i_end] if missing[line.words]],
                [line for line in now[j:j_end] if gained[line.words]],
            )


def _kind_of(word: str) -> str:
    """A number may become any other, and so may a string."""
    return "0" if word[0].isdigit() else "a string" if word[0] in "\"'" else word


def _is_respelt(word: str, others: Sequence[str]) -> bool:
    return any(sorted(word) == sorted(x) for x in others) or bool(
        get_close_matches(word, others, 1, _ALIKE)
    )


def _has_stayed(line: _Line, stays: list[bool]) -> bool:
    """Its names decide, unless it has only values."""
    pairs = zip(stays, line.words, strict=True)
    of_names = [x for x, word in pairs if word.isidentifier() and word not in ("self", "this")]
    votes = of_names or stays
    return 2 * sum(votes) >= len(votes) or (line.sets_a_key and stays[0])


def given_way(old: Document, new: Document, lost: Sequence[int]) -> list[int]:
    """Those of the lost lines in whose place there is only a placeholder or a remark."""
    if old.is_prose:
        return []
    old_lines, new_lines = ([line.strip() for line in each.lines] for each in (old, new))
    known = {"", *old_lines}
    found = []
    for _, i, i_end, j, j_end in Alignment(old_lines, new_lines).get_opcodes():
        fresh = [k for k in range(j, j_end) if new_lines[k] not in known]
        if fresh and all(_is_filler(new, k) for k in fresh):
            said = "\n".join(new_lines[k] for k in fresh)  # a line may have been commented out
            found += [k for k in lost if i <= k < i_end and old_lines[k] not in said]
    return found


def _is_filler(document: Document, line: int) -> bool:
    code = document.outline.code[line].strip()
    is_a_sentence = re.fullmatch(r"[^\W\da-z][^=:;(){}<>\[\]$]{9,}[.!?。]", code)
    return bool(
        not code or _NOTHING.fullmatch(code) or is_a_sentence and not document.outline.is_parsed
    )


def changes_a_comment(old: Document, new: Document) -> bool:
    was, now = (
        [x.words for x in _comments(y.lines, y.outline.code) if x.words] for y in (old, new)
    )
    return was != now
