"""Lines that an edit would lose, or put a placeholder in the place of."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from keyword import iskeyword

from prompt_lookup.editing.document import Document
from prompt_lookup.editing.lines import Alignment, tokens_of
from prompt_lookup.editing.outline import Definition

_LONG_RUN = 10  # this many lines may not vanish together unless the instruction names them
_ALIKE = 0.6  # of their tokens; then one line is the other, changed
_MOST_PAIRED = 10_000  # pairs of lines in one changed hunk
_NOTHING = re.compile(r"(\.\.\.|…|pass|todo!\(\)|unimplemented!\(\)|raise NotImplementedError.*);?")


@dataclass
class Findings:
    """Each is a clause about the file, such as "f would vanish"."""

    faults: list[str] = field(default_factory=list)  # only --force writes these
    doubts: list[str] = field(default_factory=list)  # or a yes at the terminal
    remarks: list[str] = field(default_factory=list)  # these are written, if nobody can be asked


def is_named(name: str, instruction: str, ending: str = "") -> bool:
    """Some scripts put no space around a name, so only letters like its own bound it."""
    letter = "[A-Za-z0-9_]" if name.isascii() else r"\w"
    return bool(re.search(rf"(?<!{letter}){re.escape(name)}{ending}(?!{letter})", instruction))


@dataclass
class _Hunk:
    """One run of changed lines."""

    lost: list[int]  # lines of code that no new line resembles
    added: list[str]  # new lines of code that resemble no old one
    has_filler: bool  # a new comment, or a statement that does nothing
    is_a_deletion: bool  # it has no new lines at all
    lost_comments: list[int]


def check_lines(
    old: Document,
    new: Document,
    instruction: str,
    spans: Sequence[range],
    renames: Mapping[str, str],
    dropped: Sequence[Definition],
    found: Findings,
) -> None:
    """`dropped` are the definitions that may go."""
    excused = {i for each in dropped for i in each.lines}
    keys = [each.name for each in dropped if not each.lines]
    hunks = list(_hunks(old, new, renames))
    only_deletes = not renames and all(hunk.is_a_deletion for hunk in hunks)
    outside = set(range(len(old.lines))).difference(*spans)
    left = Counter(tokens_of("\n".join(_code(new))))
    left -= Counter(tokens_of("\n".join(_code(old)[i] for i in outside)))

    def is_asked_for(lines: list[int]) -> bool:
        """Whether the instruction names something that goes with them, perhaps in the plural."""
        words = {word for i in lines for word in tokens_of(_code(old)[i])} - {*renames, *+left}
        names = (word for word in words if word.isidentifier() and not iskeyword(word))
        return any(is_named(x, instruction, "[a-z]{0,2}" * (len(x) > 3)) for x in names)

    for hunk in hunks:
        lost = [i for i in hunk.lost if i not in excused]
        if lost and any(key in old.lines[i] for key in keys for i in lost[:2]):
            excused.update(lost)
        elif lost and is_asked_for(lost):
            excused.update(lost)
            found.remarks += [f"{_numbered(lost)} will vanish"] * (not hunk.added)
        elif lost:
            _judge(old, hunk, lost, only_deletes, found)
        if comments := [i for i in hunk.lost_comments if i not in excused]:
            found.remarks.append(f"the comments on {_numbered(comments)} will vanish")

    before = [old.lines[i].strip() for span in spans for i in span if i not in excused]
    size = len("".join(before))
    after = size + sum(len(old.lines[i].strip()) for i in excused)
    after += sum(len(x.strip()) for x in new.lines) - sum(len(x.strip()) for x in old.lines)
    has_code = any(i not in excused for hunk in hunks for i in hunk.lost)
    is_rewritten = any(hunk.added for hunk in hunks) and len(before) < _LONG_RUN
    is_checked = old.outline.is_parsed and not new.outline.errors and len(spans[0]) < len(old.lines)
    is_shorter = 2 * after < size and len(new.lines) < len(old.lines)
    if has_code and is_shorter and not (is_rewritten and is_checked):
        found.doubts.insert(0, "most of it would vanish")


def _judge(
    old: Document, hunk: _Hunk, lost: list[int], only_deletes: bool, found: Findings
) -> None:
    lines, text = _numbered(lost), "".join(old.lines[i].strip() for i in lost)
    is_thin = 2 * len("".join(hunk.added)) < len(text)
    is_talk = hunk.added and all(map(_is_a_sentence, hunk.added))
    is_talk = is_talk and not (old.is_prose or old.outline.is_parsed or _is_a_sentence(text))
    if is_talk or (hunk.has_filler and not hunk.added):
        found.faults.append(f"{lines} would give way to a placeholder or a remark")
    elif is_thin and len(lost) - len(hunk.added) >= _LONG_RUN // (1 + hunk.has_filler):
        found.doubts.append(f"{lines} would vanish")
    elif hunk.added:
        return
    elif only_deletes or (old.is_prose and len(lost) < _LONG_RUN // 2):
        found.remarks.append(f"{lines} will vanish")
    else:
        found.doubts.append(f"{lines} would vanish, beside the other changes")


def _is_a_sentence(line: str) -> bool:
    return bool(re.fullmatch(r"[^\W\da-z][^=:;(){}<>\[\]$]{9,}[.!?。]", line.strip()))


def _numbered(lines: list[int]) -> str:
    return f"line {lines[0] + 1}" if len(lines) == 1 else f"lines {lines[0] + 1}-{lines[-1] + 1}"


def _code(document: Document) -> list[str]:
    return document.lines if document.is_prose else document.outline.code


def _hunks(old: Document, new: Document, renames: Mapping[str, str]) -> Iterator[_Hunk]:
    was = [tuple(renames.get(x, x) for x in tokens_of(line)) for line in _code(old)]
    now = [tuple(renames.get(x, x) for x in tokens_of(line)) for line in _code(new)]
    missing, gained = Counter(was) - Counter(now), Counter(now) - Counter(was)  # or it has moved
    old_lines, new_lines = ([line.strip() for line in each.lines] for each in (old, new))
    known, staying = set(old_lines), {"", *new_lines}
    for kind, i, i_end, j, j_end in Alignment(old_lines, new_lines).get_opcodes():
        if kind == "equal":
            continue
        fresh = [k for k in range(j, j_end) if new_lines[k] and new_lines[k] not in known]
        fillers = [k for k in fresh if not now[k] or _NOTHING.fullmatch(_code(new)[k].strip())]
        said = "\n".join(new_lines[k] for k in fillers)
        added = [k for k in range(j, j_end) if _has_a_word(now[k]) and gained[now[k]]]
        added = [k for k in added if k not in fillers]
        lost = [k for k in range(i, i_end) if _has_a_word(was[k]) and missing[was[k]]]
        lost = [k for k in lost if old_lines[k] not in said]  # else it was commented out
        taken_in = _pair_off(lost, added, was, now)
        yield _Hunk(
            [k for k in lost if was[k][0] not in taken_in],
            [new_lines[k] for k in added],
            bool(fillers),
            not fresh,
            [k for k in range(i, i_end) if not (fillers or was[k]) and old_lines[k] not in staying],
        )


def _has_a_word(tokens: tuple[str, ...]) -> bool:
    return any(token[0].isalnum() or token[0] == "_" for token in tokens)


def _pair_off(
    lost: list[int],
    added: list[int],
    was: Sequence[tuple[str, ...]],
    now: Sequence[tuple[str, ...]],
) -> set[str]:
    """Take the lines that were only changed off both lists. Returns the tokens that they gained."""
    pairs = [(a, b) for a in lost for b in added] if len(lost) * len(added) < _MOST_PAIRED else []
    likeness = {(a, b): SequenceMatcher(None, was[a], now[b]).ratio() for a, b in pairs}
    gained: set[str] = set()
    for a, b in sorted(pairs, key=lambda pair: -likeness[pair]):
        if likeness[a, b] >= _ALIKE and a in lost and b in added:
            lost.remove(a)
            added.remove(b)
            gained |= set(now[b]) - set(was[a])
    return gained
